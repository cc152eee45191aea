"""The files that users copy, run as they stand."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.service.artifacts import X, npz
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


def test_make(project, build, scaler):
    shutil.copy(RECIPES / "Makefile", project)
    assert build("make").returncode == 0
    assert build("make", "--question").returncode == 0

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


def test_the_genrules_command(project, build, scaler):
    """Bazel cannot start without downloading its own rules, so the command is expanded here as Bazel would."""
    rules = []
    exec((RECIPES / "BUILD.bazel").read_text(), {"genrule": lambda **rule: rules.append(rule)})
    [rule] = rules
    command = rule["cmd"].replace("$<", *rule["srcs"])
    for output in rule["outs"]:
        command = command.replace(f"$(location {output})", f"bazel-out/{output}")
    assert build("bash", "-ec", command).returncode == 0
    assert sorted(os.listdir(project / "bazel-out")) == sorted(rule["outs"])
    scaler.check((project / "bazel-out/model.tflite").read_bytes())
