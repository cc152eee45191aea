"""The tuned path: each test asserts the numbers, and the ops that give them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import XNNPACK_NEVER_TAKES, both, linen, of_pixels, pixels
from tests.support import check, convert, export, rand

ACTIVATIONS = {
    "erf gelu": (lambda x: x * (lax.erf(x / np.float32(np.sqrt(2))) + 1) / 2, ["GELU"]),
    "erfc gelu": (lambda x: jax.nn.gelu(x, approximate=False), ["GELU"]),
    "tanh gelu": (jax.nn.gelu, ["GELU"]),
    "sigmoid": (jax.nn.sigmoid, ["LOGISTIC"]),
    "silu": (jax.nn.silu, ["LOGISTIC", "MUL"]),
    "hard swish": (jax.nn.hard_swish, ["HARD_SWISH"]),
    "relu by where": (lambda x: jnp.where(x < 0, 0, x), ["RELU"]),
    "relu6": (jax.nn.relu6, ["RELU6"]),
    "leaky relu": (lambda x: jax.nn.leaky_relu(x, 0.2), ["LEAKY_RELU"]),
    "elu": (jax.nn.elu, ["ELU"]),
    "softmax": (jax.nn.softmax, ["SOFTMAX"]),
    "log softmax": (jax.nn.log_softmax, ["LOG_SOFTMAX"]),
    "mean": (lambda x: x.mean(1, keepdims=True), ["MEAN"]),
}


@both
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_becomes_its_kernel(name, backend):
    function, ops = ACTIVATIONS[name]
    model = check(lambda x: function(jnp.tanh(x).cumsum(1)), rand(3, 40), shapes=("b, 40",), backend=backend)
    assert model.ops == ["TANH", "CUMSUM", *ops]


@pytest.mark.parametrize("function", [jax.nn.softplus, jax.nn.selu, jax.nn.mish, jax.nn.hard_sigmoid])
def test_activation_without_a_kernel_stays_in_xnnpack(function):
    assert not XNNPACK_NEVER_TAKES & set(check(function, 8 * rand(200)).ops)


@both
def test_bias_norm_and_activation_fold_into_layers(backend):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for layer in (
                nn.Conv(4, (3, 3), 2),
                nn.Conv(8, (3, 3), feature_group_count=4),
                nn.ConvTranspose(4, (4, 4), (2, 2)),
            ):
                x = nn.relu(nn.BatchNorm(use_running_average=True)(layer(x)))
            return nn.relu6(nn.Dense(3)(nn.avg_pool(x, (8, 8)).reshape(1, 4)) / 3)

    x = rand(1, 8, 8, 3)
    ops = [op for op in check(linen(Net(), x), x, backend=backend).ops if op != "RESHAPE"]
    guarded_pool = ["AVERAGE_POOL_2D", "MINIMUM", "SUB"]
    assert ops == ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", *guarded_pool, "FULLY_CONNECTED"]


@pytest.mark.parametrize(
    ("window", "strides", "padding", "backend"),
    [
        ((4, 4), (2, 2), "SAME", "tf"),
        ((3, 3), (2, 2), "SAME", "tf"),
        ((7, 2), (2, 2), "SAME", "direct"),
        ((5, 3), (3, 1), "VALID", "direct"),
        ((2, 5), (1, 2), ((1, 0), (2, 6)), "direct"),
    ],
)
def test_a_large_transposed_convolution_skips_its_zeros(window, strides, padding, backend):
    x = rand(2, 13, 12, 48)
    model = check(
        linen(nn.Sequential([nn.ConvTranspose(48, window, strides, padding), nn.relu]), x), x, backend=backend
    )
    assert "TRANSPOSE_CONV" not in model.ops
    assert len(model.content) < 1.15 * 4 * 48 * 48 * window[0] * window[1]


@both
def test_an_nchw_network_has_transposes_only_at_its_ends(backend):
    def function(x):
        for seed in range(3):
            y = lax.conv(x, rand(4, 4, 3, 3, seed=seed), (1, 1), "SAME") + rand(4, 1, 1, seed=seed)
            x = jax.nn.relu(x + y * jax.nn.sigmoid(y.mean((2, 3), keepdims=True)))
        pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), ((0, 0), (0, 0), (1, 1), (1, 1)))
        return jnp.concatenate([jax.image.resize(pooled, x.shape, "bilinear"), x], 1)

    model = check(function, rand(2, 4, 8, 8), backend=backend)
    assert (model.counts["TRANSPOSE"], model.counts["RESIZE_BILINEAR"]) == (2, 1)
    assert not XNNPACK_NEVER_TAKES & set(model.ops)


@both
@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: jax.image.resize(x, (1, 300, 250, 32), "bilinear"), "RESIZE_BILINEAR"),
        (lambda x: jax.image.resize(x, (1, 200, 270, 32), "nearest"), "RESIZE_NEAREST_NEIGHBOR"),
        (lambda x: x.reshape(1, 100, 90, 2, 2, 8).swapaxes(2, 3).reshape(1, 200, 180, 8), "DEPTH_TO_SPACE"),
        (lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False), "AVERAGE_POOL_2D"),
        (lambda x: x[:, np.arange(3, 50)], "SLICE"),
    ],
)
def test_image_op_becomes_its_kernel(function, op, backend):
    ops = check(of_pixels(function), pixels(1, 100, 90, 32), backend=backend).ops
    assert sorted(ops) == sorted(["CAST", "MUL", op])


@pytest.mark.parametrize(
    ("before", "after"), [(2, 3), (7, 100), (33, 65), (224, 299), (513, 1025), (1080, 1919), (90, 7)]
)
def test_a_bilinear_resize_of_any_size_becomes_its_kernel(before, after):
    resize = of_pixels(lambda x: jax.image.resize(x, (1, 2, after, 3), "bilinear", False))
    assert set(convert(export(resize, pixels(1, 2, before, 3))).ops) - {"RESHAPE"} == {"CAST", "MUL", "RESIZE_BILINEAR"}


@pytest.mark.parametrize(
    "changes", [{(900, 5): 1e-9}, {(500, 1001): 1e-4, (501, 1001): -1e-4}, {(500, 1001): 5e-6}], ids=str
)
def test_a_matrix_that_is_nearly_bilinear_keeps_its_weights(changes):
    matrix = np.array(jax.image.resize(np.eye(1024, dtype=np.float32), (1024, 2048), "bilinear"))
    for place, change in changes.items():
        matrix[place] += change
    x = np.zeros((1, 1024), np.float32)
    x[0, [500, 900]] = 1e9
    np.testing.assert_allclose(convert(export(lambda x: x @ matrix, x))(x)[0], x @ matrix, rtol=1e-6)


@pytest.mark.parametrize(("between", "products"), [(lambda x: x, 1), (nn.relu, 2)])
def test_a_norm_folds_forward_unless_an_activation_follows_it(between, products):
    x = rand(3, 8)
    model = check(linen(nn.Sequential([nn.LayerNorm(), between, nn.Dense(5)]), x), x)
    assert model.counts["MUL"] == products


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0], dtype=bool))
        return x + nn.Dense(8)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x))))


@both
def test_a_transformer_with_any_batch_needs_no_shapes_or_broadcasts(backend):
    x = rand(2, 6, 8)
    model = check(linen(Block(), x), x, more=[(rand(5, 6, 8),)], shapes=("b, 6, 8",), backend=backend)
    assert {"SHAPE", *XNNPACK_NEVER_TAKES} & set(model.ops) == {"SELECT_V2"}  # a masked score may be NaN
    assert (model.counts["SOFTMAX"], model.counts["TRANSPOSE"], model.counts["FULLY_CONNECTED"]) == (1, 4, 6)


@pytest.mark.parametrize("shapes", [None, ("1, t, 8",)])
def test_only_the_row_that_is_kept_is_computed(shapes):
    x = rand(1, 6, 8)
    block, head = linen(Block(), x), rand(8, 50)
    model = check(lambda x: (block(x) @ head)[:, -1], x, more=[(rand(1, 9, 8),)] * bool(shapes), shapes=shapes)
    assert {tuple(t.shape) for t in model.unpacked.subgraphs[0].tensors if not t.buffer and 32 in t.shape} == {
        (1, 1, 32)
    }


@both
def test_no_weight_is_stored_twice(backend):
    table = rand(300, 100) / 10
    transposed = table.T.copy()

    def function(ids, x):
        logits = (jnp.asarray(table)[ids] @ transposed) * 2
        return logits, lax.fori_loop(0, 20, lambda _, v: jnp.tanh(v @ table * 3 @ transposed / 9), x)

    assert len(check(function, np.int32([1, 5]), rand(2, 300), tol=1e-3, backend=backend).content) < 1.1 * table.nbytes


@both
def test_packed_weights_take_a_byte_each_and_are_not_unpacked_on_each_call(backend):
    packed = jnp.asarray(np.abs(rand(128, 256) * 99).astype(np.uint8))

    def function(x):
        weights = jnp.concatenate([packed & 15, packed >> 4]).astype(np.float32) - 8
        return jnp.where(jnp.tri(256, dtype=bool), weights, 0) @ x

    model = check(function, rand(256), backend=backend)
    assert len(model.content) < 1.15 * 256 * 256
    assert "CAST" not in model.ops


def test_guards_go_where_indices_are_known_to_be_in_range():
    table = jnp.asarray(rand(8, 3))
    assert check(lambda x: table[x.argmax(1)], pixels(4, 8)).ops == ["ARG_MAX", "GATHER"]


@pytest.mark.parametrize(("method", "size"), [("linear", (90, 70)), ("lanczos3", (100, 333)), ("cubic", (410, 300))])
def test_a_filtered_resize_stores_its_band_and_computes_no_weights(method, size):
    model = check(lambda x: jax.image.resize(x, (*size, 3), method), rand(300, 280, 3), tol=3e-4, backend="direct")
    assert set(model.ops) <= {"GATHER", "BATCH_MATMUL", "RESHAPE", "TRANSPOSE", "SLICE", "MUL", "SUM", "ADD"}
    assert len(model.content) < 4 * 300 * size[0]


def test_a_box_filter_is_stored():
    def blur(x):
        return lax.conv_general_dilated(x, jnp.ones((4, 1, 3, 3)) / 9, (1, 1), "SAME", feature_group_count=4) * 2

    assert check(blur, rand(1, 4, 6, 5)).ops == ["TRANSPOSE", "DEPTHWISE_CONV_2D", "TRANSPOSE"]
