"""Conversions under imitations of macOS and Windows, with the service's libraries absent."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.service.artifacts import X, affine, endless, run
from tests.service.harness import COMMAND, Process, Service, cli, environment, gone, linux_only, until
from tests.support import export

pytestmark = linux_only

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0"}
LIBRARY = """
import jax2tflite, numpy as np
x = np.linspace(-1, 1, 64, dtype="float32").reshape(8, 8)
model = jax2tflite.convert(lambda x: x @ np.eye(8, dtype="float32")[::-1], x, samples=x, quantize="int8")
print(model.report.verdict, np.allclose(model(x), x[:, ::-1], atol=0.02), model.save("model.tflite").exists())
"""


@pytest.fixture
def imitating(tmp_path_factory):
    """The environment in which every Python process starts by calling these functions of `other_systems`."""

    def variables(*functions):
        folder = tmp_path_factory.mktemp("imitation")
        calls = "".join(f"other_systems.{name}()\n" for name in functions)
        (folder / "sitecustomize.py").write_text(f"import other_systems\n{calls}")
        return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).with_name("imitations"))])}

    return variables


@pytest.mark.parametrize("system", ["macos_killpg", "windows"])
def test_the_library_converts_and_checks(imitating, system, tmp_path):
    variables = environment(**imitating(system, "without_the_service"), **ASCII_LOCALE)
    done = subprocess.run([sys.executable, "-c", LIBRARY], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout == "pass True True\n", done.stderr


def test_the_command_writes_utf8_on_windows_in_a_legacy_locale(imitating, tmp_path):
    variables = {**imitating("windows", "without_the_service"), **ASCII_LOCALE}
    (tmp_path / "a").write_bytes(export(lambda x: {"größe": 2 * x}, X))
    (tmp_path / "model").write_bytes(b"to be replaced")
    line = "convert a -o model --report json --report-html html --junit-xml xml"
    result = cli(*line.split(), cwd=tmp_path, **variables)
    assert (result.returncode, "Parity: pass" in result.stderr) == (0, True), result.stderr
    [output] = json.loads((tmp_path / "json").read_bytes())["signatures"][0]["outputs"]
    assert "größe" in output["name"]
    np.testing.assert_array_equal(run((tmp_path / "model").read_bytes(), x=X)[output["name"]], 2 * X)
    assert all(output["name"] in (tmp_path / name).read_text("utf-8") for name in ("html", "xml"))
    assert sorted(os.listdir(tmp_path)) == ["a", "html", "json", "model", "xml"]
    assert "gr\\xf6\\xdfe" in cli("inspect", "a", cwd=tmp_path, **variables).stdout


def test_windows_gets_a_c_header_from_zipped_weights(imitating, tmp_path):
    """The unzipped weights and the checked .tflite are still mapped when their folders are removed."""
    artifact, _, _ = affine()
    (tmp_path / "a").write_bytes(artifact)
    save_file({"params/scale": X[0], "params/shift": X[1]}, tmp_path / "model.safetensors")
    with zipfile.ZipFile(tmp_path / "w.zip", "w") as archive:
        archive.write(tmp_path / "model.safetensors", "model.safetensors")
    line = "convert a --weights w.zip --format c_header -o m.h"
    result = cli(*line.split(), cwd=tmp_path, **imitating("windows"))
    assert (result.returncode, "Parity: pass" in result.stderr) == (0, True), result.stderr
    assert "model_tflite[" in (tmp_path / "m.h").read_text()


def test_serve_works_on_macos(imitating, scaler, tmp_path):
    with Service(tmp_path, **imitating("macos")) as service:
        response = service.convert(scaler.artifact)
        assert response.headers.get("X-Parity") == "pass", response.text
        scaler.check(response.content)
        assert not any(service.http.get("/readyz").json()["protections"].values())


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_subprocess_and_its_workers_end_with_the_command(imitating, ending, tmp_path):
    (tmp_path / "a").write_bytes(endless())
    variables = environment(**imitating("macos"))
    with Process([COMMAND, "convert", "a", "-o", "out"], tmp_path / "log", cwd=tmp_path, env=variables) as command:
        until(lambda: len(command.process.children(recursive=True)) > 1)
        descendants = command.process.children(recursive=True)
        getattr(command.process, ending)()
        command.process.wait()
    until(lambda: all(map(gone, descendants)))
