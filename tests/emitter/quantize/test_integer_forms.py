"""Ordinary networks need no float op, in any runtime that their target serves."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.emitter.quantize.layers import LAYERS, network, subject
from tests.emitter.quantize.models import Subject, decibels, weight
from tests.support import Model, rand

QUICK = ("layer norm", "mask by where", "hard_tanh", "log softmax", "padded max pool", "lstm")
WIDE = ("layer norm", "l2 normalization", "flax attention", "gelu", "hard_swish", "elu", "log softmax", "gru")


def types_in(content):
    graphs = Model(content).unpacked.subgraphs
    return {graph.tensors[op.outputs[0]].type for graph in graphs for op in graph.operators}


def assert_whole_and_right(source, min_snr=25, **options):
    content, report = source.convert(**{"quantize": "int8", "quantize_io": "integer", "parity": "report", **options})
    assert schema.TensorType.FLOAT32 not in types_in(content) and not report.quantization.float_ops
    assert report.verdict == "pass", report.summary
    assert min(x.snr for check in report.checks for x in check.outputs if x.snr is not None) > min_snr
    return Model(content), report


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in LAYERS])
def test_int8(name):
    assert_whole_and_right(subject(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize(("target", "backend"), [("portable", "tf"), ("micro", "direct")])
def test_int16(name, target, backend):
    assert_whole_and_right(subject(name), 33, quantize="int16x8", target=target, backend=backend)


@pytest.mark.parametrize("backend", ["direct", "tf"])
@pytest.mark.parametrize("added", [False, True])
def test_a_mask_from_an_input_that_no_sample_uses(added, backend):
    def attend(x, keep):
        scores = nn.Dense(12)(x)
        masked = scores + (1 - keep[:, None]) * -1e9 if added else jnp.where(keep[:, None], scores, -1e9)
        return nn.softmax(masked)

    source = network(attend, [(rand(1, 6, 8, seed=seed), np.ones((1, 12), bool)) for seed in range(8)])
    model, report = source.model(quantize="int8", backend=backend)
    later = rand(1, 6, 8, seed=3), np.arange(12)[None] < 3
    assert not report.quantization.float_ops
    assert decibels(model(*later)[0], np.asarray(source.function(*later))) > 28


@pytest.mark.parametrize(
    ("dtype", "normalize", "options"),
    [
        (np.uint8, lambda x: x / 255 - 0.5, {}),
        (np.uint8, lambda x: (x / 255 - np.float32([0.4, 0.5, 0.6])) / np.float32([0.2, 0.3, 0.2]), {"backend": "tf"}),
        (np.uint8, lambda x: x.astype(np.float32) / 127.5 - 1, {"quantize": "int16x8"}),
        (np.int16, lambda x: x / 256, {}),
    ],
    ids=["bytes", "bytes by channel, tf", "bytes to int16", "int16"],
)
@pytest.mark.slow
def test_integer_inputs_go_straight_in(dtype, normalize, options):
    pixels = [(np.random.default_rng(seed).integers(0, 256, (1, 8, 8, 3)).astype(dtype),) for seed in range(8)]
    model, report = assert_whole_and_right(network(lambda x: nn.Conv(8, (3, 3))(normalize(x)), pixels), 33, **options)
    (taken,) = report.signatures[0].inputs
    assert (taken.dtype, taken.scale) == (np.dtype(dtype).name, None) and "MUL" not in model.ops


def test_a_classifier_may_end_in_argmax():
    source = network(lambda x: nn.Dense(4)(x).argmax(-1), [(rand(64, 8, seed=seed),) for seed in range(4)])
    content, report = source.convert(quantize="int8", quantize_io="integer", parity="report")
    assert report.verdict == "pass" and schema.TensorType.FLOAT32 not in types_in(content)


def test_the_budget_chooses_between_8_and_16_bits():
    source, kept = subject("elu"), []
    for min_snr in (20, 38):
        model, _ = source.model(quantize="int8", min_snr=min_snr)
        kept.append(source.snr(model))
        assert (schema.TensorType.INT16 in types_in(model.content)) == (min_snr == 38)
    assert kept[1] > kept[0] + 1


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["b, 5, 16", "b, t, 16"])
def test_int16_layers_of_symbolic_sizes(shapes):
    source = Subject(lambda x: jnp.tanh(x @ weight(16, 8)), (rand(3, 5, 16),), shapes=(shapes,))
    assert_whole_and_right(source, 33, quantize="int16x8")


@pytest.mark.slow
def test_an_embedding_needs_no_float():
    tokens = [(np.random.default_rng(seed).integers(0, 50, (1, 12), np.int32),) for seed in range(8)]
    assert_whole_and_right(network(lambda x: nn.Dense(8)(nn.LayerNorm()(nn.Embed(50, 32)(x))), tokens))


def test_a_product_that_saturates_does_not_wrap_around():
    samples = [(rand(4, 32, seed=seed) * 40, rand(4, 32, seed=9 + seed) * 40) for seed in range(8)]
    content, report = Subject(lambda x, y: nn.sigmoid(x * y), *samples).convert(quantize="int8", parity="report")
    by_runtime = {check.runtime: check.outputs[0].snr for check in report.checks if check.sample == "sample 1"}
    assert "MUL" in Model(content).ops and by_runtime["builtin"] > by_runtime["xnnpack"] - 1 > 10


def test_a_division_by_zero_that_the_program_tests_for_is_kept():
    def share(x):
        quotient = x / jnp.abs(x).sum(-1, keepdims=True)
        return jnp.where(jnp.isnan(quotient), 0.25, quotient)

    model, _ = Subject(share, *((rand(8, 4, seed=seed),) for seed in range(4))).model(quantize="int8")
    np.testing.assert_allclose(model(np.zeros((8, 4), np.float32))[0], 0.25, atol=0.01)
