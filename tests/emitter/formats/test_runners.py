"""The parity report of each format comes from a run of its file."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.emitter.formats.tfjs import rewrites
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options
from tests.emitter.formats.support import TFJS, Converted, needs_tfjs
from tests.support import export, rand


@pytest.fixture(scope="module")
def artifact():
    def step(x, pixels):
        x = jax.lax.fori_loop(0, pixels[0].astype(int) % 3, lambda _, y: jax.lax.top_k(y @ rand(40, 40), 40)[0], x)
        return {"x": x, "quotient": (pixels.astype(jnp.int32) - 300) // 7, "brighter": pixels + 1}

    return export(step, rand(2, 40), np.uint8([1, 2]), shapes=("b, _", "_"))


@pytest.fixture
def with_node(monkeypatch):
    needs_tfjs()
    monkeypatch.setenv("JAX2TFLITE_TFJS", str(TFJS))


@pytest.mark.parametrize("format", ["saved_model", "graph_def", "tfjs"])
def test_tensorflow_runs_it_and_says_so(tmp_path, artifact, format, monkeypatch):
    monkeypatch.delenv("JAX2TFLITE_TFJS", raising=False)
    report = Converted(tmp_path, artifact, format, parity="report").report
    assert report.verdict == "pass", report.summary
    assert report.runtimes["tensorflow"].startswith("TensorFlow 2.")
    assert any("TF.js itself did not run" in note for note in report.notes) == (format == "tfjs")


@pytest.mark.usefixtures("with_node")
def test_node_runs_tfjs(tmp_path, artifact):
    report = Converted(tmp_path, artifact, "tfjs", parity="report").report
    assert report.verdict == "pass", report.summary
    assert "under Node" in report.runtimes["tfjs"]


@pytest.mark.usefixtures("with_node")
def test_a_fault_that_only_tfjs_shows_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.delitem(rewrites._STEPS, "decompose ops that differ in tfjs")
    artifact = export(lambda x: jax.lax.div(-7 * abs(x) - 1, 7), np.int32([1, 2]))
    assert Converted(tmp_path, artifact, "tfjs", parity="report").report.verdict == "fail"


@pytest.mark.usefixtures("with_node")
@pytest.mark.parametrize("format", ["saved_model", "tfjs"])
def test_a_run_that_takes_too_long_is_cut_off(tmp_path, format):
    source, sample = tmp_path / "model.jaxexport", tmp_path / "sample.npz"
    source.write_bytes(export(lambda n: jax.lax.fori_loop(0, n, lambda _, x: x / 2 + 1, 0.0), np.int32(0)))
    np.savez(sample, n=np.int32(10**9), expected_output_0=np.float32(2))
    options, limits = Options(format=format, parity="report"), Limits(run_seconds=1)
    report = emitter.convert(source, tmp_path / "model.zip", options, samples=[sample], limits=limits)
    assert (report.verdict, report.checks[0].status) == ("fail", "hang")


@pytest.mark.usefixtures("with_node")
def test_a_folder_without_tfjs_leaves_the_model_unverified(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX2TFLITE_TFJS", str(tmp_path))
    report = Converted(tmp_path, export(jnp.sin, rand(2)), "tfjs", parity="report").report
    assert report.verdict == "unverified"
    assert "Cannot find module" in report.summary


def test_the_check_works_inside_the_commands_confinement(tmp_path, artifact):
    (tmp_path / "model.jaxexport").write_bytes(artifact)
    command = [Path(sys.executable).with_name("jax2tflite"), "convert", "model.jaxexport", "--format", "saved_model"]
    run = subprocess.run([*command, "-o", "model.zip"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "model.zip").read_bytes() == Converted(tmp_path, artifact, "saved_model").file.read_bytes()
