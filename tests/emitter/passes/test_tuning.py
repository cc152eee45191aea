"""Kernel substitutions: each test asserts the numbers, and the ops that give them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from tests.emitter.passes.support import both, linen, result_shapes
from tests.support import check, export, rand


@both
def test_a_large_layer_on_few_rows_is_plain_and_shares_its_table(backend):
    table = jnp.asarray(rand(2100, 1024) / 32, jnp.float16)

    def function(ids):
        weights = table.astype(np.float32)
        return nn.relu(weights[ids] @ weights.T + rand(2100))

    model = check(function, np.arange(5, dtype=np.int32)[None], backend=backend)
    assert model.counts["FULLY_CONNECTED"] == 1
    assert len(model.content) < 1.01 * 4 * table.size


def test_tied_weights_in_half_precision_are_stored_once():
    table = jnp.asarray(rand(300, 100) / 10, jnp.bfloat16)
    assert len(check(lambda ids: table[ids] @ table.T, np.int32([1, 5])).content) < 1.1 * 4 * table.size


@pytest.mark.parametrize("options", [{"numerics": "strict"}, {"target": "gpu"}])
def test_other_settings_keep_the_plain_layer(options):
    x = rand(1, 9, 8, 4)
    assert check(linen(nn.Conv(4, (7, 7), feature_group_count=4), x), x, **options).ops == ["DEPTHWISE_CONV_2D"]


@both
def test_patches_become_rows(backend):
    x = rand(2, 32, 24, 3)
    layer = linen(nn.Sequential([nn.Conv(5, (8, 8), 8), nn.relu]), x)
    model = check(layer, x, more=[(rand(3, 32, 24, 3),)], shapes=("b, ...",), backend=backend)
    assert [op for op in model.ops if op != "RESHAPE"] == ["TRANSPOSE", "FULLY_CONNECTED"]


@pytest.mark.parametrize(
    ("size", "window", "settings", "pieces", "backend"),
    [
        ((9, 8), (7, 7), {}, 3, "tf"),
        ((9, 8), (7, 7), {"strides": 2}, 3, "direct"),
        ((2, 1), (7, 7), {}, 3, "direct"),
        ((20, 12), (6, 5), {"padding": "VALID", "kernel_dilation": 2}, 2, "direct"),
        ((40,), (31,), {"padding": "CAUSAL"}, 2, "direct"),
        ((9, 8), (5, 5), {}, 1, "direct"),
    ],
)
def test_a_large_depthwise_filter_runs_in_pieces(size, window, settings, pieces, backend):
    x = rand(2, *size, 4)
    layer = nn.Sequential([nn.Conv(4, window, feature_group_count=4, **settings), nn.relu])
    assert check(linen(layer, x), x, backend=backend).counts["DEPTHWISE_CONV_2D"] == pieces


@both
def test_depthwise_pieces_take_any_image(backend):
    x = rand(1, 9, 8, 4)
    layer = linen(nn.Conv(4, (7, 7), feature_group_count=4), x)
    model = check(layer, x, more=[(rand(1, 1, 2, 4),)], shapes=("1, h, w, 4",), backend=backend)
    assert model.counts["DEPTHWISE_CONV_2D"] == 3


@both
def test_a_batch_norm_without_a_layer_is_one_op(backend):
    x = rand(1, 24, 24, 32)
    layer = nn.Sequential([nn.BatchNorm(use_running_average=True), nn.relu])
    assert check(linen(layer, x), x, backend=backend).ops == ["DEPTHWISE_CONV_2D"]


@both
def test_few_channels_are_enlarged_by_gathers(backend):
    model = check(lambda x: jax.image.resize(x, (1, 50, 33, 3), "nearest"), rand(1, 9, 8, 3), backend=backend)
    assert result_shapes(model, "GATHER") == [(1, 9, 33, 3), (1, 50, 33, 3)]


@both
@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_a_broadcast_that_remains_is_a_tile(dtype, backend):
    def function(x):
        return jnp.broadcast_to(x, (x.shape[0], x.shape[0], 3)), jnp.ones((300, 100), dtype)

    x, other = ((4 * rand(n, 1, 3)).astype(np.int32).astype(dtype) for n in (4, 1))
    model = check(function, x, more=[(other,)], shapes=("b, 1, 3",), backend=backend)
    assert "TILE" in model.ops
    assert "BROADCAST_TO" not in model.ops


@both
def test_an_op_that_cannot_broadcast_keeps_its_whole_operand(backend):
    check(jnp.arctan2, rand(1, 20), rand(20, 20), backend=backend)


@both
def test_a_group_norm_works_on_whole_rows_of_channels(backend):
    """As Keras and Equinox write it."""

    def function(x):
        grouped = x.reshape(2, 12, 12, 4, 2)
        centred = grouped - grouped.mean((1, 2, 4), keepdims=True)
        normal = centred * lax.rsqrt((centred * centred).mean((1, 2, 4), keepdims=True) + 1e-5)
        return normal.reshape(x.shape) * rand(8) + rand(8, seed=1)

    model = check(function, rand(2, 12, 12, 8), backend=backend)
    assert [shape for shape in result_shapes(model) if np.prod(shape) == 2304] == [(2, 12, 12, 8)] * 4


@pytest.mark.parametrize("normal", [lambda x, v: x / jnp.sqrt(v), lambda x, v: lax.rsqrt(v) * x])
def test_any_decomposition_of_a_norm_folds_into_the_next_layer(normal):
    model = check(lambda x: (rand(8) * normal(x, (x * x).mean(-1, keepdims=True) + 1e-6)) @ rand(8, 5), rand(3, 8))
    assert model.ops == ["SQUARE", "MEAN", "ADD", "RSQRT", "MUL", "FULLY_CONNECTED"]


def test_padding_by_reflection_copies_once_for_each_axis():
    assert check(lambda x: jnp.pad(x, 1, "reflect"), rand(5, 6)).counts["CONCATENATION"] == 2


def test_signatures_of_many_and_few_rows_share_weights(tmp_path):
    layer = linen(nn.Sequential([nn.LayerNorm(), nn.Dense(2100)]), rand(1, 1024))
    artifacts = {name: tmp_path / name for name in ("prefill", "decode")}
    for path, rows in zip(artifacts.values(), (100, 1)):
        path.write_bytes(export(layer, rand(rows, 1024)))
    report = emitter.convert(artifacts, tmp_path / "model.tflite", Options(backend="direct"))
    assert (report.verdict, report.model.ops["FULLY_CONNECTED"]) == ("pass", 2)
    assert report.model.size < 1.01 * 4 * 2100 * 1024


@both
@pytest.mark.parametrize(("function", "op"), [(jnp.sum, "SUM"), (lambda x: x.mean((1, 3)), "MEAN")])
def test_a_reduction_drops_its_own_axes(function, op, backend):
    assert check(function, rand(1, 5, 4, 3), backend=backend).ops == [op]


@pytest.mark.parametrize(("stride", "dilation", "padding"), [(1, 1, "SAME"), (2, 1, "SAME"), (1, 2, "VALID")])
def test_the_convolutions_of_a_training_step_are_matrix_products(stride, dilation, padding):
    def loss(x, filters):
        axes = ("NHWC", "HWIO", "NHWC")
        return jnp.sin(lax.conv_general_dilated(x, filters, [stride] * 2, padding, None, [dilation] * 2, axes)).sum()

    model = check(jax.value_and_grad(loss, (0, 1)), rand(2, 9, 8, 3), rand(3, 2, 3, 4))
    assert "CONV_2D" not in model.ops
