import contextlib
import io
import json
import os
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jax2tflite.schemas.options import Options
from tests.service.artifacts import Scaler, X, affine, endless, npz, run
from tests.service.harness import COMMAND, Process, cli, environment, gone, linux_only, posix_only, until
from tests.support import export


@pytest.fixture(params=["here", "on a server"])
def jax2tflite(request, tmp_path):
    """The command, in a folder of its own. What it does must not depend on where the work is done."""
    where = {"server": request.getfixturevalue("service").url} if request.param == "on a server" else {}
    return lambda line: cli(*line.split(), cwd=tmp_path, **where)


def test_convert_with_weights_samples_and_a_report(jax2tflite, tmp_path):
    artifact, weights, want = affine()
    for name, content in {"a": artifact, "w": weights, "s1": npz(x=X), "s2": npz(x=-X)}.items():
        (tmp_path / name).write_bytes(content)
    result = jax2tflite("convert a -o out/a.tflite --weights w --samples s1 --samples s2 --report out/a.json")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "Parity: pass" in result.stderr
    np.testing.assert_array_equal(run((tmp_path / "out/a.tflite").read_bytes(), x=X)["y"], want)
    assert json.loads((tmp_path / "out/a.json").read_text())["verdict"] == "pass"
    assert sorted(os.listdir(tmp_path / "out")) == ["a.json", "a.tflite"]


def test_several_artifacts(jax2tflite, tmp_path):
    scalers = {"first": Scaler(), "second": Scaler()}
    for name, scaler in scalers.items():
        (tmp_path / f"{name}.jaxexport").write_bytes(scaler.artifact)
    result = jax2tflite("convert first.jaxexport second.jaxexport -o both --parity off --quiet")
    assert (result.returncode, result.stderr) == (0, "")
    for name, scaler in scalers.items():
        scaler.check((tmp_path / "both").read_bytes(), name)


def test_verify(jax2tflite, service, scaler, tmp_path):
    (tmp_path / "a").write_bytes(scaler.artifact)
    (tmp_path / "m").write_bytes(service.convert(scaler.artifact, parity="off").content)
    result = jax2tflite("verify a m")
    assert (result.returncode, "Parity: pass" in result.stderr) == (0, True), result.stderr


def test_inspect(jax2tflite, scaler, tmp_path):
    (tmp_path / "a").write_bytes(scaler.artifact)
    assert "Inputs:\n  x  float32[2, 3]\nOutputs:\n  y  float32[2, 3]\n" in jax2tflite("inspect a").stdout
    assert "  x  float32[2, 3]  state (y)\n" in jax2tflite("inspect a --roles x=state:y").stdout


def test_a_parity_failure_leaves_the_output_as_it_was(jax2tflite, scaler, tmp_path):
    for name, content in {"a": scaler.artifact, "s": npz(x=X, expected_y=X), "out": b"the last good model"}.items():
        (tmp_path / name).write_bytes(content)
    result = jax2tflite("convert a -o out --samples s --report report --failing-inputs failing")
    assert (result.returncode, "parity_failed" in result.stderr) == (1, True)
    assert (tmp_path / "out").read_bytes() == b"the last good model"
    assert json.loads((tmp_path / "report").read_text())["verdict"] == "fail"
    np.testing.assert_array_equal(np.load(tmp_path / "failing")["x"], X)
    assert sorted(os.listdir(tmp_path)) == ["a", "failing", "out", "report", "s"]


@pytest.mark.parametrize(
    ("line", "settings", "status", "words"),
    [
        ("convert missing -o out", {}, 1, "missing does not exist"),
        ("convert a -o a", {}, 1, "one of the inputs"),
        ("convert a -o .", {}, 1, "is a folder"),
        ("convert a -o out --report ./new/../out", {}, 1, "would overwrite each other"),
        ("convert a -o out --junit-xml out/junit.xml", {}, 1, "would overwrite each other"),
        ("convert a -o a/out", {}, 1, "a/out cannot be written"),
        ("verify a a --report a", {}, 1, "one of the inputs"),
        ('convert a -o new/out --metadata {"a":"caf\udce9"}', {}, 1, "`metadata` is not text in UTF-8"),
        ("convert a -o out --quantize auto --quantize-recipe /dev/null", {}, 2, "/dev/null is empty"),
        ("convert a -o out --backend onnx", {}, 1, "'tf' or 'direct'"),
        ("convert a -o out", {}, 1, "invalid_artifact"),
        ("convert a -o out", {"limit_ops": "many"}, 2, "JAX2TFLITE_LIMIT_OPS"),
        ("convert a -o out --server ftp://localhost", {}, 1, "not an http or https URL"),
    ],
)
def test_mistakes_are_named(tmp_path, line, settings, status, words):
    (tmp_path / "a").write_bytes(b"not an artifact")
    result = cli(*line.split(), cwd=tmp_path, **settings)
    assert (result.returncode, words in result.stderr, "Traceback" in result.stderr) == (status, True, False), result
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("convert a -o model", {}),
        ("convert missing -o model", {}),
        ("convert a -o model --failing-inputs link", {}),
        ("convert a -o model --quantize auto --quantize-recipe missing", {}),
        ("verify a model", {"limit_ops": "many"}),
    ],
)
def test_a_failed_run_keeps_the_model_and_leaves_no_earlier_report(tmp_path, line, settings):
    for name in ("a", "model", "json", "html", "xml"):
        (tmp_path / name).write_text("last week's")
    (tmp_path / "link").symlink_to("model")
    result = cli(*f"{line} --report json --report-html html --junit-xml xml".split(), cwd=tmp_path, **settings)
    assert (result.returncode > 0, "Traceback" in result.stderr) == (True, False)
    assert sorted(os.listdir(tmp_path)) == ["a", "link", "model"]
    assert (tmp_path / "model").read_text() == "last week's"


@linux_only
def test_a_report_that_cannot_be_written_keeps_the_model(scaler, tmp_path):
    (tmp_path / "a").write_bytes(scaler.artifact)
    (tmp_path / "model").write_text("last week's")
    line = "convert a -o model --parity off --report json --junit-xml /dev/full"
    result = cli(*line.split(), cwd=tmp_path)
    assert (result.returncode, sorted(os.listdir(tmp_path))) == (1, ["a", "model"])
    assert (tmp_path / "model").read_text() == "last week's"


@posix_only
def test_replaced_files_keep_their_modes_and_links_beside_the_weights(tmp_path):
    artifact, weights, want = affine()
    files = {"a": artifact, "weights.npz": weights, "samples.npz": npz(x=X), "model": b"", "report.json": b""}
    files |= {"held.npz": npz(x=X), "failing_inputs.npz": npz(x=X), "model.zip": b"a saved_model"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "model").chmod(0o440)
    (tmp_path / "report.json").chmod(0o600)
    (tmp_path / "latest").symlink_to("model")
    flags = "--samples held.npz --failing-inputs failing_inputs.npz --report report.json --parity off"
    result = cli(*f"convert a --weights . -o latest {flags}".split(), cwd=tmp_path)
    assert "Bound as weights: `params`." in result.stderr
    np.testing.assert_array_equal(run((tmp_path / "model").read_bytes(), x=X)["y"], want)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("model", "report.json")] == [0o440, 0o600]
    assert (tmp_path / "latest").is_symlink()


@posix_only
def test_serving_beyond_loopback_needs_tokens_or_an_opt_in(tmp_path):
    result = cli("serve", "--host", "0.0.0.0", "--port", "0", "--data-dir", tmp_path)
    assert (result.returncode, "JAX2TFLITE_ALLOW_ANONYMOUS" in result.stderr) == (2, True)


def test_an_endless_loop_is_stopped(tmp_path):
    (tmp_path / "a").write_bytes(endless())
    said = cli("convert", "a", "-o", "out", cwd=tmp_path, job_seconds=3).stderr
    assert "limit_exceeded: The job passed its limit of 3 s" in said
    assert "loop" not in said  # only the check knows whether there is one


@linux_only
def test_memory_is_limited(tmp_path):
    (tmp_path / "a").write_bytes(export(lambda x: jnp.outer(x, x), np.zeros(1 << 15, np.float32)))
    result = cli("convert", "a", "-o", "out", cwd=tmp_path, memory_bytes=3 << 30)
    assert "limit_exceeded: The job passed its limit of 3072 MiB" in result.stderr


@posix_only
def test_sigterm_leaves_no_process_and_no_file(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "a").write_bytes(endless())
    with Process([COMMAND, "convert", "a", "-o", "out"], tmp_path / "log", cwd=folder, env=environment()) as command:
        [child] = until(command.process.children)
        until(lambda: list(folder.glob(".*/stages")))
        command.process.terminate()
        assert command.process.wait() == 143
    assert gone(child)
    assert os.listdir(folder) == ["a"]


@posix_only
def test_a_terminal_sees_progress_and_a_pipe_gets_the_model(scaler, tmp_path):
    (tmp_path / "a").write_bytes(scaler.artifact)
    screen, terminal = os.openpty()
    command = [COMMAND, "convert", "a", "-o", "/dev/stdout", "--parity=off"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # A terminal has no end of file.
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        scaler.check(process.stdout.read())
    assert re.search(rb"\d\.\d s  \w+\r +\r", shown), shown
    assert b"Parity: off" in shown


def test_a_busy_server_is_tried_again_and_a_wrong_address_is_named(receiver, tmp_path):
    (tmp_path / "a").write_bytes(b"x")
    receiver.statuses["/proxy/v1/jobs"] = [503, 404]
    result = cli("convert", "a", "-o", "out", "--server", f"{receiver.url}/proxy", cwd=tmp_path)
    assert (result.returncode, "404 Not Found" in result.stderr) == (1, True)
    assert len(receiver.requests["/proxy/v1/jobs"]) == 2


def test_every_option_is_a_flag():
    usage = cli("convert", "--help").stdout
    assert [name for name in Options.model_fields if f"--{name.replace('_', '-')}" not in usage] == []


def test_a_local_conversion_loads_no_server_library():
    code = "import sys, jax2tflite.cli.commands; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"dbos", "fastapi", "httpx", "jax", "numpy", "obstore", "sqlalchemy", "uvicorn"}


def test_an_orbax_folder_as_weights(jax2tflite, tmp_path):
    artifact, weights, want = affine()
    (tmp_path / "a").write_bytes(artifact)
    ocp.PyTreeCheckpointer().save(tmp_path / "w", dict(np.load(io.BytesIO(weights))))
    result = jax2tflite("convert a -o m --weights w")
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(run((tmp_path / "m").read_bytes(), x=X)["y"], want)
