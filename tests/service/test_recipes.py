"""The files that users copy, run as they stand."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml

from tests.service.artifacts import X, affine, npz, run
from tests.service.harness import COMMAND, ROOT, environment, tool

RECIPES = ROOT / "examples/recipes"


@pytest.fixture
def project(tmp_path, scaler):
    (tmp_path / "model.jaxexport").write_bytes(scaler.artifact)
    return tmp_path


@pytest.fixture
def build(project, service):
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    settings = environment(server=service.url, PATH=path, MAKEFLAGS="")
    return lambda *command: subprocess.run(command, cwd=project, env=settings, capture_output=True, text=True)


@pytest.fixture
def trained(project):
    """The artifact takes its weights as an argument. This gives a check of a model, by the shift that it adds."""
    (project / "model.jaxexport").write_bytes(affine()[0])
    return lambda name, shift: np.testing.assert_array_equal(run((project / name).read_bytes(), x=X)["y"], X + shift)


def checkpoint(shift):
    return safetensors.numpy.save({"scale": np.ones(3, np.float32), "shift": np.full(3, shift, np.float32)})


def test_make_binds_weights_and_follows_them_and_the_options(project, build, trained):
    shutil.copy(RECIPES / "Makefile", project)
    (weights := project / "model.weights.safetensors").write_bytes(checkpoint(1))
    options = """OPTIONS=--parity off --metadata '{"labels": "a,b 100%"}'"""
    assert (result := build("make", options)).returncode == 0, result.stderr
    trained("model.tflite", 1)
    assert [build("make", "--question", each).returncode for each in (options, "OPTIONS=")] == [0, 1]

    weights.write_bytes(checkpoint(2))
    assert build("make", options).returncode == 0
    trained("model.tflite", 2)

    weights.unlink()
    (weights := project / "params.safetensors").write_bytes(checkpoint(3))
    os.utime(weights, (1e9, 1e9))
    assert build("make", options).returncode == 0
    trained("model.tflite", 3)
    assert build("make", "--question", options).returncode == 0

    (project / "ema.safetensors").write_bytes(checkpoint(4))
    assert "several checkpoints: ema.safetensors, params.safetensors" in build("make", options).stderr
    assert not (project / "model.report.json").exists()
    named = "OPTIONS=--parity off --weights ema.safetensors"
    assert build("make", named).returncode == 0
    trained("model.tflite", 4)
    (project / "ema.safetensors").touch()
    assert build("make", "--question", named).returncode == 1


def test_the_script_sends_weights_and_samples(project, build, trained):
    def convert(*more):
        return build("sh", RECIPES / "convert.sh", "model.jaxexport", "out.tflite", *more)

    (project / (odd := 'my "best", a;b\\.safetensors')).write_bytes(checkpoint(1))
    assert odd in convert().stderr
    assert not (project / "out.tflite").exists()
    assert (result := convert("parity=off", "--weights", odd)).returncode == 0, result.stderr
    trained("out.tflite", 1)

    (project / "out.tflite").chmod(0o640)
    (project / "model.weights.SAFETENSORS").write_bytes(checkpoint(2))
    (project / "model.samples.npz").write_bytes(npz(x=X, expected_y=X))
    assert "parity_failed" in convert().stderr
    trained("out.tflite", 1)
    (project / "right.npz").write_bytes(npz(x=X, expected_y=X + 2))
    assert convert("--samples", "right.npz").returncode == 0
    trained("out.tflite", 2)
    assert (project / "out.tflite").stat().st_mode & 0o777 == 0o640
    assert "one of the inputs" in convert("--weights", "./out.tflite").stderr


def test_make(project, build, scaler):
    shutil.copy(RECIPES / "Makefile", project)
    (project / "failing_inputs.npz").write_bytes(npz(x=X))
    assert build("make").returncode == 0
    assert build("make", "--question").returncode == 0
    (project / "held.npz").write_bytes(npz(x=X))
    assert build("make", "OPTIONS=--samples held.npz --parity off").returncode == 0
    (project / "held.npz").unlink()

    (project / "model.samples.npz").write_bytes(npz(x=X, expected_y=X))
    assert "parity_failed" in build("make").stderr
    assert build("make", "--question").returncode == 1
    scaler.check((project / "model.tflite").read_bytes())


def test_the_workflows_step_never_leaves_an_error_as_the_model(project, build, scaler):
    workflow = RECIPES / "github-workflow.yml"
    [step] = [step["run"] for step in yaml.safe_load(workflow.read_text())["jobs"]["convert"]["steps"] if "run" in step]
    (project / "tools").mkdir()
    shutil.copy(RECIPES / "convert.sh", project / "tools")
    assert build("bash", "-ec", step).returncode == 0

    (project / "model.jaxexport").write_bytes(b"spoiled")
    result = build("bash", "-ec", step)
    assert (result.returncode, "invalid_artifact" in result.stderr) == (1, True)
    scaler.check((project / "model.tflite").read_bytes())
    assert sorted(os.listdir(project)) == ["model.jaxexport", "model.tflite", "tools"]
    subprocess.run([tool("servers/bin/actionlint"), workflow], check=True)


def test_the_genrules_command(project, build, trained):
    """Bazel cannot start without downloading its own rules, so the command is expanded here as Bazel would."""

    def glob(include, allow_empty, exclude=()):
        wanted, unwanted = (
            {file.name for x in patterns for file in project.glob(x)} for patterns in (include, exclude)
        )
        return sorted(wanted - unwanted)

    (project / "params.safetensors").write_bytes(checkpoint(1))
    (project / "model.samples.npz").write_bytes(npz(x=X))
    rules = []
    exec((RECIPES / "BUILD.bazel").read_text(), {"genrule": lambda **rule: rules.append(rule), "glob": glob})
    [rule] = rules
    assert sorted(rule["srcs"]) == sorted(os.listdir(project))
    command = rule["cmd"].replace("$$", "$")
    for folder, files in ("", rule["srcs"]), ("bazel-out/", rule["outs"]):
        for file in files:
            command = command.replace(f"$(location {file})", folder + file)
    assert (result := build("bash", "-ec", command)).returncode == 0, result.stderr
    assert sorted(os.listdir(project / "bazel-out")) == sorted(rule["outs"])
    trained("bazel-out/model.tflite", 1)
    checks = json.loads((project / "bazel-out/model.report.json").read_text())["checks"]
    assert "user" in [check["origin"] for check in checks]
