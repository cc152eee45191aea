"""The commands of the two guides, as they stand there."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.service.harness import ROOT, Service, cli

EXPORT = "python examples/microcontroller/export_detector.py"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def conversions(page):
    first, *commands = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    assert first == EXPORT
    return [shlex.split(command)[1:] for command in commands]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    subprocess.run([sys.executable, ROOT / EXPORT.split()[1]], cwd=folder, check=True)
    return folder


def test_the_microcontroller_guide(folder):
    (command,) = conversions("microcontroller.md")
    done = cli(*command, "--report", "report.json", cwd=folder)
    assert done.returncode == 0, done.stderr
    report = json.loads((folder / "report.json").read_text())
    assert [check["status"] for check in report["checks"] if check["runtime"] == "tflite_micro"] == ["pass"] * 8

    program = (ROOT / "examples/microcontroller/detect.cc").read_text()
    assert all(line in program for line in blocks("microcontroller.md", "cpp")[0].splitlines())
    expanded = subprocess.run(
        ["c++", "-E", "-P", "-x", "c++", "-include", "detector.h", "-"],
        input=re.sub(r"#include.*", "", program),
        cwd=folder,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert re.findall(r"\(resolver\)\.(\w+)\(\)", expanded) == report["micro"]["registrations"]
    assert f"arena[{report['micro']['arena_bytes']}]" in expanded
    assert "DETECTOR_" not in expanded


def test_the_quantization_guide(folder):
    commands = conversions("quantization.md")
    for command in commands:
        done = cli(*command, cwd=folder)
        assert (done.returncode, "signal-to-noise" in done.stderr) == (0, True), done.stderr
    assert "still float: CONV_2D at export_detector.py" in done.stderr


def test_the_same_options_over_http(folder, tmp_path):
    names = {"artifact": "detector.jaxexport", "samples": "samples.npz"}
    parts = {part: (name, (folder / name).read_bytes()) for part, name in names.items()}
    options = {"quantize": "int8", "target": "gpu", "cpu_fallback": "true", "min_snr": "25", "format": "c_header"}
    with Service(tmp_path) as service:
        response = service.http.post("/v1/convert", files=parts, params=options)
    assert (response.status_code, response.headers["X-Parity"]) == (200, "pass"), response.text
    assert response.headers["Content-Type"].startswith("text/x-c")
    assert "static const unsigned char model_tflite[" in response.text
