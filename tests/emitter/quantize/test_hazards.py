"""Models that are right on their samples, and that plain calibration would leave wrong in use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.schemas.problem import InvalidSamples
from tests.emitter.quantize.models import Subject, decibels, weight
from tests.support import rand

FIRST, SECOND = weight(16, 32), weight(32, 32, seed=1)
OVER_TIME = {
    "mean": lambda h: h.mean(0),
    "running sum": lambda h: h.cumsum(0),
    "attention": lambda h: jax.nn.softmax(h @ h.T / 32) @ h,
    "position": lambda h: h + jnp.arange(h.shape[0], dtype=jnp.float32)[:, None] / 8,
}


@pytest.mark.parametrize(("kind", "backend"), [*((kind, "direct") for kind in OVER_TIME), ("mean", "tf")])
def test_other_lengths_than_those_calibrated(kind, backend):
    subject = Subject(lambda x: OVER_TIME[kind](jax.nn.relu(x @ FIRST)) @ SECOND, (rand(40, 16),), shapes=("t, 16",))
    model, report = subject.model(quantize="int8", backend=backend)
    for x in (rand(2, 16), rand(600, 16)):
        assert decibels(model(x)[0], np.asarray(jax.jit(subject.function)(x))) > 25
    assert any("symbolic size" in each.reason for each in report.quantization.float_ops)


def test_a_symbolic_batch_is_no_hazard():
    subject = Subject(lambda x: jax.nn.relu(x @ FIRST).mean(1) @ SECOND, (rand(4, 5, 16),), shapes=("b, 5, 16",))
    assert not subject.model(quantize="int8")[1].quantization.float_ops


def test_a_mean_too_large_for_its_accumulator():
    subject = Subject(lambda x: (x + 8).mean(1), (rand(1, 160_000) / 8,))
    model, report = subject.model(quantize="int16x8")
    assert subject.snr(model) > 60
    assert next((x.op, "overflow" in x.reason) for x in report.quantization.float_ops) == ("MEAN", True)


@pytest.mark.slow
def test_a_mean_of_a_large_image_takes_two_steps():
    subject = Subject(lambda x: (x + 8).mean((1, 2)), (rand(1, 400, 400, 1) / 8,))
    model, report = subject.model(quantize="int16x8")
    assert subject.snr(model) > 60 and model.counts["MEAN"] == 2 and not report.quantization.float_ops


def cell(x, h):
    h = jnp.tanh(x @ FIRST + h @ SECOND / 2) * 2
    return h @ SECOND, h


def streamed(step, state):
    results = []
    for seed in range(20, 30):
        result, state = step(rand(2, 16, seed=seed), state)
        results.append(result)
    return np.stack(results)


AT_THE_START = [(rand(2, 16, seed=seed), np.zeros((2, 32), np.float32)) for seed in range(7)]
MIDWAY = [(x, np.asarray(cell(x[::-1], h)[1]) * 0.99) for x, h in AT_THE_START]


@pytest.mark.parametrize("samples", [AT_THE_START, MIDWAY])
def test_state_has_a_range_and_its_bytes_can_be_copied_back(samples):
    model, report = Subject(cell, *samples).model(quantize="int8", quantize_io="integer")
    (x, h), (y, returned) = report.signatures[0].inputs, report.signatures[0].outputs
    assert (h.scale, h.zero_point) == (returned.scale, returned.zero_point)
    assert any("fed back output_1 into h" in note for note in report.notes) == (samples is AT_THE_START)

    def step(data, state):
        result, state = model(np.clip(np.rint(data / x.scale) + x.zero_point, -128, 127).astype(np.int8), state)
        return (result.astype(np.float32) - y.zero_point) * np.float32(y.scale), state

    got = streamed(step, np.full((2, 32), h.zero_point, np.int8))
    assert decibels(got, streamed(cell, AT_THE_START[0][1])) > 20


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, h: (h @ SECOND, h + jax.nn.relu(x @ FIRST)), "keeps growing"),
        (lambda x, h: ((x @ FIRST + h) @ SECOND).sum(1), "h is zero in every sample"),
    ],
)
def test_an_input_of_unknown_range_stays_in_float_or_is_refused(function, cause):
    subject = Subject(function, *AT_THE_START)
    model, _ = subject.model(quantize="int8")
    later = AT_THE_START[0][0], rand(2, 32) * 1000
    assert decibels(model(*later)[0], np.asarray(jax.tree.leaves(function(*later))[0])) > 25
    with pytest.raises(InvalidSamples, match=f"{cause}.*middle of real runs"):
        subject.convert(quantize="int8", quantize_io="integer")
