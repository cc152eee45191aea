"""The commands of the guides, as they stand there."""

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


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The commands go through it, which tries the options over HTTP too, and spares each one the imports."""
    with Service(tmp_path_factory.mktemp("service")) as service:
        yield service


def test_the_ethos_u_guide(folder, service):
    (command,) = conversions("ethos-u.md")
    done = cli(*command, cwd=folder, server=service.url)
    assert done.returncode == 0 and "none left to the CPU" in done.stdout + done.stderr, done.stderr
    assert re.findall(r"\(resolver\)\.(\w+)", (folder / "detector.h").read_text()) == ["AddEthosU"]


def test_the_microcontroller_guide(folder, service):
    (command,) = conversions("microcontroller.md")
    done = cli(*command, "--report", "report.json", cwd=folder, server=service.url)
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


def test_the_quantization_guide(folder, service):
    commands = conversions("quantization.md")
    for command in commands:
        done = cli(*command, cwd=folder, server=service.url)
        assert (done.returncode, "signal-to-noise" in done.stderr) == (0, True), done.stderr
    assert "still float: CONV_2D at export_detector.py" in done.stderr


def test_a_header_for_the_gpu_in_one_request(folder, service):
    names = {"artifact": "detector.jaxexport", "samples": "samples.npz"}
    parts = {part: (name, (folder / name).read_bytes()) for part, name in names.items()}
    options = {"quantize": "int8", "target": "gpu", "cpu_fallback": "true", "min_snr": "25", "format": "c_header"}
    response = service.http.post("/v1/convert", files=parts, params=options)
    assert (response.status_code, response.headers["X-Parity"]) == (200, "pass"), response.text
    assert response.headers["Content-Type"].startswith("text/x-c")
    assert "static const unsigned char model_tflite[" in response.text
