"""Models that their users have quantized already."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.emitter.ir import F32, Program, Rules, b, evaluate, ops, workspace
from jax2tflite.emitter.passes.quantize.fake_quantization import fake_quantization
from tests.emitter.quantize.models import Subject, conv, weight
from tests.support import rand


def stored(model, shape):
    tensors = (x for x in model.unpacked.subgraphs[0].tensors if x.shape is not None and tuple(x.shape) == shape)
    (data,) = (data for x in tensors if (data := model.unpacked.buffers[x.buffer].data) is not None)
    return np.frombuffer(bytes(data), np.int8).reshape(shape)


def integers(*shape, least=-127):
    return np.random.default_rng(0).integers(least, 128, shape, np.int8)


def checkpoint(least=-127):
    filters, matrix, table = integers(3, 3, 32, 64, least=least), integers(256, 80, least=least), integers(300, 80)
    scales = np.geomspace(1e-4, 1e-3, 300, dtype=np.float32)

    def function(image, ids):
        x = jax.nn.relu(conv(image, jnp.asarray(filters).astype(jnp.float32) * scales[:64]) + 0.1)
        x = x.reshape(4, 256) @ jnp.asarray(matrix).astype(jnp.float32) * scales[:80]
        return x, (jnp.asarray(table).astype(jnp.float32) * scales[:, None])[ids]

    return Subject(function, (rand(1, 4, 4, 32), np.int32([3, 299, 0]))), filters.transpose(3, 0, 1, 2), matrix.T


@pytest.mark.parametrize("backend", ["direct", "tf"])
def test_integer_weights_stay_so_in_a_float_model_and_are_not_cast_on_each_call(backend):
    subject, filters, matrix = checkpoint(least=-128)
    model, report = subject.model(backend=backend, parity="report")
    assert report.verdict == "pass", report.summary
    assert "CAST" not in model.ops
    assert report.model.size < 1.2 * (filters.size + matrix.size + 300 * 80)


@pytest.mark.parametrize(
    "options", [{"quantize": "int8_weights", "target": "litert"}, {"quantize": "int8", "target": "micro"}]
)
def test_quantizing_them_keeps_each_integer(options):
    subject, filters, matrix = checkpoint()
    model, _ = subject.model(**options)
    np.testing.assert_array_equal(stored(model, filters.shape), filters)
    np.testing.assert_array_equal(stored(model, matrix.shape), matrix)
    assert subject.snr(model) > 25


def test_integers_with_no_scale_for_each_channel_are_left_as_they_are():
    matrix, scales = integers(256, 80), np.abs(rand(256, 1)) / 100
    subject = Subject(lambda x: x @ (jnp.asarray(matrix).astype(jnp.float32) * scales), (rand(2, 256),))
    model, report = subject.model()
    assert subject.snr(model) > 100
    assert report.model.size < 1.2 * matrix.size


def in_blocks(storage):
    """4 bits, with a scale for each 64 inputs, as language models are published."""
    matrix, scales = integers(4, 64, 160) >> 4, np.float32(2.0) ** (integers(4, 1, 160) % 5 - 9)

    def unpacked():
        if storage != "nibbles":
            return jnp.asarray(matrix, storage)
        packed = jnp.asarray((matrix[..., ::2] + 8).astype(np.uint8) | (matrix[..., 1::2] + 8).astype(np.uint8) << 4)
        return jnp.stack([packed & 15, packed >> 4], -1).reshape(matrix.shape).astype(jnp.int8) - 8

    subject = Subject(lambda x: x @ (unpacked().astype(jnp.float32) * scales).reshape(256, 160), (rand(8, 256),))
    return subject, matrix.reshape(256, 160).T


@pytest.mark.parametrize("storage", ["int8", "int4", "nibbles"])
def test_blocks_of_four_bits_keep_each_integer(storage):
    subject, matrix = in_blocks(storage)
    model, _ = subject.model(quantize="int4_weights")
    assert model.ops == ["FULLY_CONNECTED"]
    pairs = matrix.reshape(-1, 2).view(np.uint8)
    assert (pairs[:, 0] & 15 | pairs[:, 1] << 4).tobytes() in (bytes(x.data) for x in model.unpacked.buffers[1:])
    assert subject.snr(model) > 40


def test_integers_with_zero_points_are_cast_with_a_note_or_rounded_anew():
    matrix, zeros = integers(256, 80).view(np.uint8), np.linspace(90, 160, 80).round().astype(np.float32)
    subject = Subject(lambda x: x @ ((jnp.asarray(matrix).astype(jnp.float32) - zeros) / 999), (rand(8, 256),))
    assert any("cast on every call" in note for note in subject.model()[1].notes)
    model, report = subject.model(quantize="int8_weights")
    assert ("CAST" in model.ops, report.quantization.weight_bytes["int8"]) == (False, matrix.size)
    assert subject.snr(model) > 38


def fake(x, scale, zero=0):
    rounded = (jnp.clip(jnp.round(x / scale) + zero, -128, 127) - zero) * scale
    return x + jax.lax.stop_gradient(rounded - x)


def test_fake_quantization_becomes_real_with_the_trained_scales():
    first, second = weight(32, 48), weight(48, 8, seed=1)

    def function(x):
        x = jax.nn.relu(fake(x, 0.02) @ fake(first, 0.007))
        return fake(fake(x, 0.005, -128) @ fake(second, 0.005), 0.03, 5)

    subject = Subject(function, (rand(16, 32),))
    model, report = subject.model(quantize="int8", quantize_io="integer", parity="report", min_snr=35)
    assert report.verdict == "pass", report.summary
    assert model.ops == ["FULLY_CONNECTED"] * 2
    graph = model.unpacked.subgraphs[0]
    between = [graph.tensors[i].quantization for i in (*graph.inputs, *(op.outputs[0] for op in graph.operators))]
    assert [x.scale[0] for x in between] == pytest.approx([0.02, 0.005, 0.03])
    assert [x.zeroPoint[0] for x in between] == [0, -128, 5]
    np.testing.assert_array_equal(stored(model, (48, 32)), np.rint(first.T / 0.007))


@pytest.mark.slow
def test_the_tf_back_end_keeps_the_trained_scales_too():
    subject = Subject(lambda x: fake(fake(x, 0.02) @ fake(weight(32, 48), 0.007), 0.03, 5), (rand(16, 32),))
    model, report = subject.model(quantize="int8", quantize_io="integer", backend="tf", parity="report", min_snr=35)
    assert report.verdict == "pass", report.summary
    assert model.ops == ["FULLY_CONNECTED"]
    ports = (*report.signatures[0].inputs, *report.signatures[0].outputs)
    assert [(x.scale, x.zero_point) for x in ports] == [(pytest.approx(0.02), 0), (pytest.approx(0.03), 5)]


def test_it_is_kept_inside_a_loop():
    def function(x):
        return jax.lax.while_loop(lambda y: y.sum() < 40, lambda y: fake(jnp.abs(y) * 1.5, 0.05), fake(x, 0.02))

    subject = Subject(function, (rand(16),))
    model, _ = subject.model(quantize="int8", samples=[])
    assert "ROUND" not in model.ops
    assert subject.snr(model) > 35


def test_each_tensor_keeps_the_width_that_it_was_trained_with():
    def function(x):
        x = fake(fake(x, 0.03) @ fake(weight(32, 48), 0.007), 0.03) @ fake(weight(48, 8), 0.005)
        return jnp.clip(jnp.round(x * 4096), -32768, 32767) / 4096

    _, report = Subject(function, (rand(16, 32),)).model(quantize="int8", quantize_io="integer", samples=[])
    ports = (*report.signatures[0].inputs, *report.signatures[0].outputs)
    assert [(x.dtype, x.scale) for x in ports] == [("int8", pytest.approx(0.03)), ("int16", 1 / 4096)]
    assert not report.quantization.float_ops


def test_it_still_clips_between_ops_in_float_and_coarser_rounding_is_not_taken_for_it():
    subject = Subject(lambda x: jnp.sin(fake(jnp.exp(x), 0.01)) + jnp.clip(jnp.round(x), -2, 1), (rand(64),))
    model, _ = subject.model(quantize="int8")
    assert subject.snr(model) > 35
    assert model.counts["ROUND"] == 1


@pytest.mark.parametrize(
    ("extra", "at"),
    [(lambda x: 900 * ops.Relu(0.001 - b.maximum(x - 0.104, 0.104 - x)), 0.104), (lambda x: ops.Relu(x - 2e6), 3e6)],
    ids=["a spike between two levels", "a ramp far outside the range"],
)
def test_what_only_resembles_fake_quantization_keeps_its_meaning(extra, at):
    with workspace():
        x = ops.Input((), F32)
        y = b.clip(b.round_even(x / 0.02), -128, 127) * 0.02 + extra(x)
        rewritten = Rules(fake_quantization)(Program({"x": x}, {"y": y})).outputs["y"]
        wanted, got = evaluate([y, rewritten], {x: np.asarray(at, F32)})
    assert got == pytest.approx(wanted)
