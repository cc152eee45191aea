"""`jax2tflite build` and `compare`, as a team runs them week after week."""

import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy

from jax2tflite.cli import main
from jax2tflite.execution import dispatch
from tests import support
from tests.service.artifacts import X, affine, npz, run
from tests.service.harness import cli

PROJECT = """\
backend = "direct"
parity = "off"

[models.m]
artifacts = "m.jaxexport"
weights = "weights.safetensors"
samples = "samples/*.npz"
baseline = "released"
max_drift = 0.01

[models.m.variants.cpu]
max_size = "1 MB"

[models.m.variants.micro]
target = "micro"
format = "c_header"
output = "firmware/model.h"
"""


def train(shift):
    safetensors.numpy.save_file(
        {"scale": np.ones(3, np.float32), "shift": np.full(3, shift, np.float32)}, "weights.safetensors"
    )


@pytest.fixture
def command(capsys, monkeypatch):
    """In this process, so that its fork server serves every call."""
    monkeypatch.delenv("JAX2TFLITE_SERVER", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project/samples").mkdir(parents=True)
    monkeypatch.chdir(folder := folder.parent)
    (folder / "jax2tflite.toml").write_text(PROJECT)
    (folder / "m.jaxexport").write_bytes(affine()[0])
    (folder / "samples/a.npz").write_bytes(npz(arr_0=X))
    train(1)
    return folder


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def failures(project):
    tests = ElementTree.parse(project / "build/junit.xml").iter("testcase")
    return [f"{x.get('classname')} {x.get('name')}" for x in tests if x.find("failure") is not None]


@pytest.mark.parametrize("where", ["here", "on a server"])
def test_the_weekly_release(project, command, where, request, monkeypatch):
    if where == "on a server":
        monkeypatch.setenv("JAX2TFLITE_SERVER", request.getfixturevalue("service").url)
    status, log = command("build")
    assert status == 1 and "jax2tflite.toml:8: models.m.baseline:" in log and "--no-baseline" in log
    status, log = command("build --no-baseline")
    assert status == 0 and "2 built" in log, log
    stages = [line.split()[-1] for line in log.splitlines() if line.startswith("m/cpu:")]
    assert stages == ["read", "import", "optimize", "emit", "gate"] or (where != "here" and "uploading" in stages)
    (project / "released").mkdir()
    for file in ("build/m-cpu.tflite", "firmware/model.h"):
        shutil.copy(file, "released")

    train(1.001)
    assert "2 built" in command("build")[1] and "2 unchanged" in command("build")[1]
    summary = (project / "build/summary.md").read_text()
    assert "| m/cpu | unchanged |" in summary and "drifts by 0.0257%" in summary and failures(project) == []
    assert "The gate passes" in (project / "build/m-cpu.report.html").read_text()

    passed = (project / "build/m-cpu.tflite").read_bytes()
    np.testing.assert_allclose(run(passed, x=X)["y"], X + 1.001, 1e-6)
    weights = safetensors.numpy.load_file("weights.safetensors")
    renamed = support.export(lambda params, image: {"y": image * params["scale"] + params["shift"]}, weights, X)
    (project / "m.jaxexport").write_bytes(renamed)
    edit(project / "jax2tflite.toml", "1 MB", "100")
    for _ in range(2):  # What failed is never skipped.
        status, log = command("build -q")
        assert status == 1 and "m/cpu: gate_failed: " in log and max(map(len, log.splitlines())) < 140
    assert failures(project) == ["m/cpu max_size", "m/cpu signature", "m/micro signature"]
    assert "- The input `x` is renamed to `image`." in (project / "build/summary.md").read_text()
    assert (project / "build/m-cpu.tflite").read_bytes() == passed


def test_only_a_change_of_content_causes_a_build(project, command, monkeypatch):
    def builds():
        status, log = command("build --no-baseline m/cpu")
        assert status == 0, log
        return "1 built" in log

    def retrain_in_place():
        before = os.stat("weights.safetensors")
        with open("weights.safetensors", "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(7).tobytes())
        os.utime("weights.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert builds() and not (project / "firmware").exists()
    for change in (
        retrain_in_place,
        lambda: (project / "samples/b.npz").write_bytes(npz(x=-X)),
        lambda: (project / "build/m-cpu.tflite").write_bytes(b"spoiled"),
        lambda: (project / "build/m-cpu.report.json").unlink(),
        lambda: edit(project / "jax2tflite.toml", "1 MB", "2 MB"),
        lambda: monkeypatch.setattr(dispatch, "fingerprint", lambda: "upgraded"),
        lambda: (project / "build/.jax2tflite-state.json").write_text("{"),
    ):
        change()
        assert builds() and not builds()
    edit(project / "jax2tflite.toml", 'target = "micro"', "# for another variant")
    monkeypatch.chdir(shutil.copytree(project, project.parent / "moved", copy_function=shutil.copyfile))
    assert not builds()


@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ("max_size", "max_sise", 2, "12: models.m.variants.cpu.max_sise: "),
        ("firmware/model.h", "m.jaxexport", 2, "17: models.m.variants.micro.output: m.jaxexport is an input"),
        ("firmware/model.h", "build/m-cpu.tflite", 2, "17: models.m.variants.micro.output: "),
        ("samples/*", "sample/*", 1, "7: models.m.samples: sample/*.npz does not exist"),
        ('weights = "weights.safetensors"', "", 1, "11: models.m.variants.cpu: It has no `weights`"),
    ],
)
def test_a_mistake_names_its_line_and_replaces_the_summary(project, command, old, new, status, said):
    (project / "build").mkdir()
    (project / "build/junit.xml").write_text("<passed/>")
    edit(project / "jax2tflite.toml", old, new)
    result = command("build --no-baseline")
    assert result[0] == status and f"jax2tflite.toml:{said}" in result[1]
    assert failures(project)


@pytest.mark.parametrize("where", ["here", "on a server"])
def test_compare_and_inspect(project, where, request):
    settings = {"server": request.getfixturevalue("service").url} if where == "on a server" else {}

    def command(line):
        result = cli(*line.split(), cwd=project, **settings)
        return result.returncode, result.stdout + result.stderr

    for name, shift in (("old", 1), ("new", 2)):
        train(shift)
        (project / name).write_bytes(support.convert(affine()[0], weights="weights.safetensors").content)
    convert = "convert m.jaxexport --backend direct --parity off"
    status, log = command("compare old new --samples samples/a.npz")
    assert status == 0 and "drift 25.7% on 1 sample, largest difference 1," in log and "Latency" in log
    assert json.loads(command("compare old old --json -q")[1])["outputs"][0]["drift"] == 0
    status, log = command("compare old new --samples samples/a.npz --max-drift 0.1")
    assert status == 1 and "gate_failed" in log and "Oldest runtime" in log
    assert "  in   x  float32[2, 3]\n" in command("inspect new")[1]
    assert "no effect without `baseline`" in command(f"{convert} -o new --max-slowdown 2")[1]
    assert "The baseline is not a .tflite" in command(f"{convert} -o new --baseline m.jaxexport")[1]
