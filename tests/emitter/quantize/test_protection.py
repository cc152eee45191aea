"""Outputs in two units and slow states get the width that they need, and nothing else does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.schemas.problem import InvalidSamples
from tests.emitter.parity.test_quantized import TWO_UNITS, X
from tests.emitter.quantize.models import Subject, decibels, weight
from tests.support import rand

WX, WH, HEAD = weight(16, 96), weight(32, 96, seed=1), weight(32, 8)
ZERO = np.zeros((1, 32), np.float32)
EXTREME = {"beyond 16 bits": (lambda x: (x @ WX[:, :8]) * np.float32([1e5] * 4 + [1] * 4), 1, "")}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in (*TWO_UNITS, *EXTREME)),
        ("boxes and scores", {"target": "micro"}),
        ("beyond 16 bits", {"quantize": "int16x8"}),
    ],
)
def test_float_outputs_keep_every_channel(kind, options):
    function, axis, _ = (TWO_UNITS | EXTREME)[kind]
    model, report = Subject(function, *((x,) for x in X)).model(**{"quantize": "int8", **options})
    x = X[::-1, 0][:8]
    got, want = (np.moveaxis(each[-1], axis, 0) for each in (model(x), jax.tree.leaves(function(x))))
    assert kind == "rare scores" or min(map(decibels, got, np.asarray(want))) > 20
    assert decibels(got[len(got) // 2 :], np.asarray(want)[len(got) // 2 :]) > 25
    assert bool(report.quantization.float_ops) == (kind in EXTREME)


def gru(memory):
    def step(frame, h):
        (xr, xz, xn), (hr, hz, hn) = jnp.split(frame @ WX, 3, -1), jnp.split(h @ WH, 3, -1)
        keep = jax.nn.sigmoid(xz + hz + memory)
        h = keep * h + (1 - keep) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        return h @ HEAD, h

    return step


def ema(frame, mean):
    mean = 0.995 * mean + 0.005 * (frame @ WX[:, :32])
    return mean @ HEAD, mean


def running_mean(frame, mean, count):
    count += 1
    mean += (frame @ WX[:, :32] - mean) / count
    return mean @ HEAD, mean, count


def frames(steps, seed):
    """Noise about a level that changes now and then."""
    return np.repeat(rand(steps // 250, 1, 16, seed=seed), 250, 0) + np.float32(0.3) * rand(steps, 1, 16, seed=seed + 1)


def played(step, inputs, state):
    results, arguments = [], []
    for frame in inputs:
        arguments.append((frame, *state))
        y, *state = map(np.asarray, step(frame, *state))
        results.append(y)
    return np.array(results), arguments


def in_real_numbers(model, signature):
    def step(*inputs):
        stored = (
            x
            if port.scale is None
            else np.clip(np.rint(x / port.scale) + port.zero_point, *limits(port)).astype(port.dtype)
            for x, port in zip(inputs, signature.inputs)
        )
        pairs = zip(model(*stored), signature.outputs)
        return [x if port.scale is None else (x.astype(np.float32) - port.zero_point) * port.scale for x, port in pairs]

    def limits(port):
        return np.iinfo(port.dtype).min, np.iinfo(port.dtype).max

    return step


def streamed(step, start, from_zero=False, **options):
    """The SNR over a stream that is longer than any of the calibration's, and the report."""
    jitted = jax.jit(step)
    samples = played(jitted, frames(4000, 0), start)[1][61::62]
    samples = [(frame, *start) for frame, *_ in samples] if from_zero else samples
    model, report = Subject(step, *samples).model(**{"quantize": "int8", **options})
    inputs = frames(3000, 5)
    got = played(in_real_numbers(model, report.signatures[0]), inputs, start)[0]
    return decibels(got, played(jitted, inputs, start)[0]), report


INTEGER = {"quantize_io": "integer"}


@pytest.mark.parametrize(
    ("step", "options"),
    [
        pytest.param(gru(5), INTEGER, marks=pytest.mark.slow),
        (gru(3), INTEGER),
        pytest.param(ema, INTEGER, marks=pytest.mark.slow),
        pytest.param(gru(5), {"parity": "report"}, marks=pytest.mark.slow),
        pytest.param(gru(5), {"target": "micro", "parity": "report", **INTEGER}, marks=pytest.mark.slow),
        pytest.param(gru(5), {"quantize": "int16x8"}, marks=pytest.mark.slow),
        pytest.param(ema, {"from_zero": True, "parity": "report", **INTEGER}, marks=pytest.mark.slow),
    ],
)
def test_a_slow_state_gets_16_bits(step, options):
    kept, report = streamed(step, [ZERO], **options)
    assert kept > 22 and report.verdict in ("off", "pass"), report.summary
    assert not report.quantization.float_ops
    if "quantize_io" in options:
        (frame, given), (result, returned) = report.signatures[0].inputs, report.signatures[0].outputs
        assert [x.dtype for x in (frame, result, given, returned)] == ["int8", "int8", "int16", "int16"]
        assert given.scale == returned.scale and any("int16" in note for note in report.notes)


def test_a_quick_state_stays_in_8_bits():
    kept, report = streamed(gru(0), [ZERO], **INTEGER)
    assert kept > 20 and {x.dtype for x in report.signatures[0].inputs} == {"int8"}


@pytest.mark.slow
@pytest.mark.parametrize("count", [np.float32(0), np.int32(0)])
def test_a_running_mean_outlasts_its_samples(count):
    kept, report = streamed(running_mean, [ZERO, count], parity="report")
    assert kept > 25 and report.verdict == "pass", report.summary
    assert any("count keeps growing" in x.reason for x in report.quantization.float_ops)
    assert any("not yet steady" in note for note in report.notes)


@pytest.mark.slow
def test_a_float_that_keeps_growing_cannot_be_an_integer_input():
    with pytest.raises(InvalidSamples, match=r"count keeps growing.*integer type"):
        streamed(running_mean, [ZERO, np.float32(0)], **INTEGER)


@pytest.mark.slow
def test_the_check_finds_a_state_that_sticks(monkeypatch):
    monkeypatch.setattr("jax2tflite.emitter.quantize.protection.protect", lambda *_: [])
    monkeypatch.setattr("jax2tflite.emitter.pipeline.add_remedies", lambda *_: None)
    kept, report = streamed(gru(5), [ZERO], parity="report")
    assert kept < 15 and report.verdict == "fail" and "steps of" in report.summary


@pytest.mark.slow
def test_a_nearly_empty_ring_buffer_does_not_stop_a_right_model():
    def step(frame, recent):
        recent = jnp.concatenate([recent[1:], jax.nn.relu(frame @ WX[:, :32])])
        return recent.mean(0, keepdims=True) @ HEAD, recent

    kept, report = streamed(step, [np.zeros((200, 32), np.float32)], parity="report", **INTEGER)
    assert kept > 20 and report.verdict == "pass", report.summary
