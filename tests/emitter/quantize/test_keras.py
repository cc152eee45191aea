"""Models that Keras has quantized with `model.quantize`."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.emitter.quantize.models import Subject
from tests.emitter.quantize.test_prequantized import integers, stored
from tests.support import assert_matches, rand

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 5), np.int32)


@functools.cache
def quantized(mode, shapes=None, **config):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(300, 256),
            keras.layers.Dense(300, "relu", bias_initializer="random_normal"),
            keras.layers.EinsumDense("abc,cde->abde", (None, 4, 64), bias_axes="de"),
            keras.layers.EinsumDense("abde,def->abf", (None, 161)),
            keras.layers.Dense(10),
        ]
    )
    model.quantize(mode, config=keras.quantizers.Int4QuantizationConfig(**config) if config else None)
    return Subject(lambda x: model(x), (TOKENS,), shapes=shapes), model


def int8_layers(model):
    graph = model.unpacked.subgraphs[0]
    layers = (op for op, name in zip(graph.operators, model.ops) if name == "FULLY_CONNECTED")
    return sum(graph.tensors[op.inputs[1]].type == 9 for op in layers)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "shapes"), [("direct", None), ("direct", ("b, t",)), ("tf", None)])
def test_int8_layers_multiply_in_int8_and_the_verdict_says_how_close_they_are(backend, shapes):
    subject, _ = quantized("int8", shapes)
    model, report = subject.model(backend=backend, parity="report", samples=[])
    assert report.verdict == "pass"
    assert "signal-to-noise ratio" in report.summary
    assert any("numerics=strict" in note for note in report.notes)
    assert (int8_layers(model), {"ROUND", "CAST", "BATCH_MATMUL"} & set(model.ops)) == (4, set())
    assert subject.snr(model) > 30


@pytest.mark.slow
def test_so_do_they_on_a_single_row_which_keras_pads():
    _, layers = quantized("int8")
    subject = Subject(lambda x: layers(x), (TOKENS[:1, :1],))
    model, _ = subject.model()
    assert (int8_layers(model), model.counts["ROUND"]) == (4, 0)
    assert subject.snr(model) > 30


@pytest.mark.slow
def test_they_keep_their_integers_and_give_nan_for_a_token_out_of_range():
    subject, layers = quantized("int8")
    model, _ = subject.model(target="litert")
    np.testing.assert_array_equal(stored(model, (10, 161)), np.asarray(layers.layers[-1].kernel).T)
    tokens = np.where(TOKENS[1, 2] == TOKENS, 300, TOKENS)
    np.testing.assert_array_equal(np.isnan(model(tokens)[0]), np.isnan(subject.function(tokens)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"numerics": "strict"}, {"rtol": 1e-3}], ids=str)
def test_asking_for_the_numbers_of_jax_keeps_its_rounding(options):
    subject, _ = quantized("int8")
    model, _ = subject.model(**options)
    assert model.counts["ROUND"] == 4
    assert subject.snr(model) > 60


@pytest.mark.slow
@pytest.mark.parametrize(("block_size", "shapes"), [(128, None), (128, ("b, t",)), (None, None)])
def test_int4_weights_are_unpacked_once_and_stay_exact(block_size, shapes):
    subject, _ = quantized("int4", shapes, block_size=block_size)
    model, report = subject.model()
    assert not {"CAST", "RIGHT_SHIFT", "BATCH_MATMUL"} & set(model.ops)
    for tokens in (TOKENS, TOKENS * 2 - 100):
        assert_matches(model(tokens), [np.asarray(subject.function(tokens))])
    assert report.model.size < 2 * (3 * 300 * 256 + 256 * 161)
    model, _ = subject.model(quantize="int8_weights")
    assert int8_layers(model) == model.counts["FULLY_CONNECTED"] == 4
    assert subject.snr(model) > 30


def dynamic(x, steps=127, limit=127, wrong=lambda scale: scale):
    scale = steps / (abs(x).max(-1, keepdims=True) + 1e-7)
    rounded = jnp.clip(jnp.round(x * scale), -limit, limit).astype(jnp.int8)
    return jnp.matmul(rounded, integers(64, 48), preferred_element_type=jnp.int32) / (wrong(scale) * abs(rand(48)))


@pytest.mark.parametrize(
    ("changes", "is_rewritten"),
    [({}, True), ({"steps": 7}, False), ({"limit": 90}, False), ({"wrong": lambda x: x.swapaxes(0, 1)}, False)],
    ids=["as it is", "coarser", "clipped", "with the scale of another row"],
)
def test_only_the_rounding_that_the_kernels_do_is_left_to_them(changes, is_rewritten):
    subject = Subject(lambda x: dynamic(x, **changes), (rand(3, 3, 64),))
    model, _ = subject.model()
    assert ("ROUND" not in model.ops, int8_layers(model) == 1) == (is_rewritten, is_rewritten)
    assert subject.snr(model) > (35 if is_rewritten else 100)
