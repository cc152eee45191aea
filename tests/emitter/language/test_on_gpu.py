"""format=litertlm with target=gpu, on LiteRT-LM's GPU back end."""

import jax
import jax.numpy as jnp
import litert_lm
import numpy as np
import pytest
from tokenizers import Tokenizer

from jax2tflite.emitter.runtimes import Worker
from jax2tflite.emitter.targets.gpu.runtime import LAVAPIPE
from jax2tflite.schemas import InvalidOption
from tests.emitter.language import tiny
from tests.emitter.targets.conftest import lavapipe

__all__ = ["lavapipe"]


def convert(folder, artifact, **options):
    return tiny.convert(folder, artifact, **{"target": "gpu", "dims": "c=64", **options})


def on_gpu(report):
    return [check.status for check in report.checks if "gpu" in check.runtime]


def summing(scores=lambda x: x):
    """A step whose next token depends on every earlier one, so that any row that the cache loses shows."""

    def step(tokens, positions, cache):
        rows = jnp.broadcast_to(tokens[..., None] * 1.0, (*tokens.shape, 4))
        cache = jax.lax.dynamic_update_slice(cache, rows, (0, positions[0], 0))
        total = jnp.where(jnp.arange(cache.shape[1]) <= positions[:, None], cache[0, :, 0], 0).sum(-1)
        token = 40 + total - 29 * jnp.floor((total + 0.5) / 29)
        return scores(-jnp.abs(jnp.arange(tiny.VOCABULARY) - token[None, :, None]) / 16), cache

    t, c = tiny.sizes()
    return tiny.exported(step, *tiny.inputs(t), tiny.spec((1, c, 4), np.float32))


@pytest.mark.parametrize("mode", ["none", "float16", "int8_weights", "int4_weights"])
def test_a_transformer_runs_there(tmp_path, lavapipe, mode):
    report = convert(tmp_path, tiny.usual(), quantize=mode, backend="tf" if mode == "none" else "direct")
    assert (report.verdict, on_gpu(report)) == ("pass", ["pass", "pass"]), report.summary
    assert report.gpu.adapter and report.language.backends == ["cpu", "gpu"]
    assert mode == "none" or report.quantization.weight_bytes[mode.removesuffix("_weights")]


def test_a_long_prompt_reaches_the_longest_prefill(tmp_path, lavapipe, monkeypatch):
    scored, exchange = [], Worker.exchange

    def recorded(worker, arrays, **request):
        scored.extend(request.get("opening", [])[:1] if request.get("mode") == "gpu" else [])
        return exchange(worker, arrays, **request)

    monkeypatch.setattr(Worker, "exchange", recorded)
    report = convert(tmp_path, summing(), dims="c=256")
    assert (report.verdict, on_gpu(report)[0]) == ("pass", "pass"), report.summary
    assert len(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(scored[0])) > 128


def test_float16_does_not_decide_and_its_overflow_is_named(tmp_path, lavapipe):
    def scores(x):
        return jnp.sqrt(jnp.square(x * 3000) + 1) / -3000

    report = convert(tmp_path, summing(scores))
    assert (report.verdict, on_gpu(report)) == ("pass", ["pass", "fail"]), report.summary
    assert f"{__file__}:{scores.__code__.co_firstlineno + 1}" in report.notes[-1]


def test_what_only_the_gpu_gets_wrong_fails(tmp_path, lavapipe, monkeypatch):
    """This bundle asks for float16, in which it overflows."""
    monkeypatch.setattr("jax2tflite.emitter.formats.litertlm.bundle._GPU_PRECISION", "fp16")
    report = convert(tmp_path, summing(lambda x: jnp.sqrt(jnp.square(x * 3000) + 1) / -3000))
    assert (report.verdict, on_gpu(report)) == ("fail", ["fail"]) and "on the GPU" in report.summary


def test_what_the_gpu_does_not_load_fails(tmp_path, lavapipe, monkeypatch):
    monkeypatch.setattr("jax2tflite.emitter.targets.Target.finish", lambda *_: [])
    looping = summing(lambda x: jax.lax.while_loop(lambda y: y.min() < -9, lambda y: y / 2, x))
    report = convert(tmp_path, looping)
    assert (report.verdict, on_gpu(report)) == ("fail", ["error"]), report.summary


def test_without_a_driver_the_report_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    report = convert(tmp_path, summing())
    assert report.summary.endswith("No GPU ran it.") and not on_gpu(report) and LAVAPIPE in report.notes[-1]


@pytest.mark.parametrize(("given", "message"), [({"dims": None}, "`c=1024`"), ({"cpu_fallback": True}, "wholly")])
def test_options_that_do_not_go_with_it(tmp_path, given, message):
    with pytest.raises(InvalidOption, match=message):
        convert(tmp_path, summing(), **given)


def test_a_bundle_for_the_cpu_says_so(tmp_path, capfd):
    report = convert(tmp_path, summing(), target="litert", parity="off")
    with pytest.raises(RuntimeError):
        litert_lm.Engine(str(tmp_path / "model.litertlm"), backend=litert_lm.Backend.GPU(), cache_dir=":nocache")
    assert report.language.backends == ["cpu"] and "constraint" in capfd.readouterr().err
