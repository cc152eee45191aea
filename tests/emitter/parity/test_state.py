"""A streaming model is checked on the states that arise from an empty start."""

import jax
import jax.numpy as jnp
import numpy as np

from jax2tflite.emitter.frontend.loading import load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity.state import from_start
from jax2tflite.schemas import Limits, Options
from tests.support import rand

X = rand(4, 48)


def test_a_bug_that_only_a_grown_state_shows(bench):
    def step(x, count, limit):
        return {"y": jnp.where(count > limit, -x, x), "count": count + 100}

    bench.export(lambda x, count: step(x, count, 1e9), X, np.float32(0)).convert(options={"parity": "off"})
    report = bench.export(lambda x, count: step(x, count, 650), X, np.float32(0)).verify()
    assert {x.sample for x in report.checks if x.failed and x.origin != "probe"} == {"8 steps of stream 1"}
    assert np.load(bench.failing)["count"] == 700


def chaotic(gain):
    weights = rand(48, 48) * gain
    return lambda x, h: {"h": jnp.sin(h @ weights + x)}


def test_noise_that_builds_up_fails_a_quantized_model(bench, monkeypatch):
    monkeypatch.setattr("jax2tflite.emitter.parity.state._MOST_STEPS", 64)  # a chaotic state is never steady
    options = {"quantize": "int8_weights"}
    assert bench.export(chaotic(0.1), X, X).convert(options=options).verdict == "pass"
    report = bench.export(chaotic(0.6), X, X).convert(options=options)
    assert (report.verdict, report.culprit.cause) == ("fail", "quantization")


def test_rounding_that_builds_up_only_advises(bench):
    report = bench.export(chaotic(2), X, X).convert()
    assert report.verdict == "pass" and any("builds up" in note for note in report.notes)


def test_positions_count_up(bench):
    def step(row, position, cache):
        return {"cache": jax.lax.dynamic_update_slice(cache, row, (position, 0))}

    with workspace():
        artifact = bench.export(step, X[:1], np.int32(0), rand(16, 48)).artifact
        [entry] = load_entries(artifact, Options(), [], Limits(), lambda _: None)
        steps = [inputs for inputs, _ in from_start(entry, []).play(lambda _, inputs: inputs)]
    assert [int(x["position"]) for x in steps] == list(range(8)) and not steps[0]["cache"].any()
