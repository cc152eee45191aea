"""The files that users copy, run as they stand."""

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


@pytest.fixture
def declared(project, trained):
    (project / "models").mkdir()
    (project / "model.jaxexport").rename(project / "models/model.jaxexport")
    (project / "models/weights.safetensors").write_bytes(checkpoint(1))
    files = 'artifacts = "models/model.jaxexport"\nweights = "models/weights.safetensors"\n'
    (project / "jax2tflite.toml").write_text(f'[models.model]\nparity = "off"\n{files}')
    return trained


def test_make(project, build, declared):
    shutil.copy(RECIPES / "Makefile", project)
    assert (result := build("make")).returncode == 0, result.stderr
    declared("build/model.tflite", 1)
    assert "1 unchanged" in build("make").stderr


def test_the_workflows_steps(project, build, declared):
    workflow = RECIPES / "github-workflow.yml"
    steps = {
        step.get("name"): step.get("run") for step in yaml.safe_load(workflow.read_text())["jobs"]["build"]["steps"]
    }
    script = f"GITHUB_STEP_SUMMARY=shown.md; {steps['Build']}; {steps['Summarize']}"
    assert (result := build("bash", "-ec", script)).returncode == 0, result.stderr
    declared("build/model.tflite", 1)
    assert "| model | built |" in (project / "shown.md").read_text()
    subprocess.run([tool("servers/bin/actionlint"), workflow], check=True)


def test_the_script_never_leaves_an_error_as_the_model(project, build, scaler):
    def convert(*more):
        return build("sh", RECIPES / "convert.sh", "model.jaxexport", "model.tflite", *more)

    assert convert("parity=off").returncode == 0
    over = convert("parity=off&max_size=1").stderr.splitlines()[-1]
    assert over.startswith("convert.sh: gate_failed: The model has ") and len(over) < 130
    (project / "model.jaxexport").write_bytes(b"spoiled")
    result = convert()
    assert (result.returncode, "convert.sh: invalid_artifact: " in result.stderr) == (1, True)
    scaler.check((project / "model.tflite").read_bytes())
    assert sorted(os.listdir(project)) == ["model.jaxexport", "model.tflite"]


def test_the_genrules_command(project, build, declared):
    """Bazel cannot start without downloading its own rules, so the command is expanded here as Bazel would."""
    rules = []
    functions = {"genrule": lambda **rule: rules.append(rule), "glob": lambda patterns: []}
    exec((RECIPES / "BUILD.bazel").read_text(), functions)
    [rule] = rules
    command = rule["cmd"].replace("$(location jax2tflite.toml)", "jax2tflite.toml").replace("$(RULEDIR)", "bazel-out")
    assert (result := build("bash", "-ec", command)).returncode == 0, result.stderr
    [model] = rule["outs"]
    declared(f"bazel-out/{model}", 1)
