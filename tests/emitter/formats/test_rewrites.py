"""Each op that some runtime lacks or gets wrong, in every runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.formats.tfjs import rewrites
from jax2tflite.emitter.ir import F32, Rules, evaluate, ops, workspace
from tests.emitter.formats.support import RUNTIMES, check
from tests.support import rand

everywhere = pytest.mark.parametrize("runtime", RUNTIMES)
INTEGERS = np.int32([7, -7, 0, -8, 2**31 - 1, -(2**31), 123456789, -987654321])


def conv(x, shape, strides=(1, 1), padding="SAME", **more):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, rand(*shape), strides, padding, dimension_numbers=layout, **more)


@everywhere
def test_layers(tmp_path, runtime):
    def layers(x):
        depthwise = {"shape": (3, 2, 1, 8), "feature_group_count": 4}
        batch, rows = x.shape[0], x.reshape(x.shape[0], 3, 3, 10, 4)
        return {
            "grouped": jax.nn.relu6(conv(x, (3, 3, 2, 6), feature_group_count=2) + rand(6)),
            "strided_and_dilated": conv(x, (3, 3, 4, 2), (2, 3), rhs_dilation=(2, 1)),
            "depthwise_dilated": jax.nn.relu(conv(x, strides=(2, 1), rhs_dilation=(2, 3), **depthwise) + rand(8)),
            "depthwise_unequal": conv(x, strides=(4, 2), **depthwise),
            "transposed": lax.conv_transpose(x[0:1].reshape(1, 9, 10, 4), rand(3, 3, 4, 2), (2, 2), "SAME"),
            "pooled": lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
            "averaged": lax.reduce_window(x, 0.0, lax.add, (1, 3, 2, 1), (1, 3, 2, 1), "VALID") / 6,
            "dense": jax.nn.relu(x @ rand(4, 5) + rand(5)),
            "broadcast_product": rows[:, :1] @ rows[:, :, :1].mT,
            "bilinear": jax.image.resize(x, (batch, 18, 20, 4), "bilinear"),
            "nearest": jax.image.resize(x, (batch, 18, 30, 4), "nearest"),
            "shuffled": x.reshape(batch, 9, 10, 2, 2, 1).transpose(0, 1, 3, 2, 4, 5).reshape(batch, 18, 20, 1),
            "gelu": jax.nn.gelu(x, approximate=False),
            "residual": jax.nn.relu(x + x[:, ::-1]),
            **{f.__name__: f(x) for f in (jax.nn.elu, jax.nn.leaky_relu, jax.nn.hard_swish, jax.nn.sigmoid)},
        }

    check(tmp_path, runtime, layers, {"x": rand(2, 9, 10, 4)}, {"x": rand(3, 9, 10, 4)}, shapes={"x": "b, ..."})


@everywhere
def test_integers(tmp_path, runtime):
    def integers(x, y):
        return {
            "floored": x // y,
            "modulus": x % y,
            "truncated": lax.div(x, y),
            "wrapped": x * x[::-1],
            "product": x[:4][jnp.array([0, 1, 3] * 9)].prod() + x[4:5].sum(),
            "xor": x ^ x[::-1],
            "both": x & x[::-1],
            "shifted": x >> (y % 32),
            "narrow": (x.astype(jnp.int8) * 3).astype(jnp.int32),
        }

    def safe(x, y):  # ONNX Runtime's ReduceProd saturates
        return {name: value for name, value in integers(x, y).items() if (name, runtime) != ("product", "tf2onnx")}

    check(tmp_path, runtime, safe, {"x": INTEGERS, "y": np.int32([2, 2, -3, -3, 31, -1 - 2**5, -1000, 7])})


@everywhere
def test_updates_and_loops(tmp_path, runtime):
    def stateful(x, at, count):
        rows = jnp.stack([at, at, count])
        final, steps = lax.scan(lambda h, row: (jnp.tanh(h @ (rand(40, 40) / 8) + row), h), x[0], x)
        return {
            "block": lax.dynamic_update_slice(x, x[:2, :3] * 2, (at, count)),
            "rows": lax.dynamic_update_slice(x, x[:2] * 2, (at, 0)),
            "added": x.at[rows].add(x[:3]),
            "greatest": x.at[rows].max(x[:3]),
            "scan_state": final,
            "scan_steps": steps,
            "repeated": lax.fori_loop(
                0, count, lambda i, y: lax.cond(i % 2, jnp.sin, lambda z: z @ z.T @ z / 99, y), x
            ),
            "unchosen_nan": jnp.where(x > 0, jnp.log(x), x),
            "uniform": jax.random.uniform(jax.random.key(count), (3,)),
        }

    samples = ({"x": rand(12, 40), "at": np.int32(at), "count": np.int32(n)} for at, n in ((3, 4), (11, 0), (-2, 9)))
    check(tmp_path, runtime, stateful, *samples)


@pytest.mark.parametrize("runtime", ["tensorflow", "tfjs", "onnx"])
def test_the_bits_of_floats(tmp_path, runtime):
    def bits(x, words):
        return {
            "words_of_x": lax.bitcast_convert_type(x, jnp.int32),
            "exact": lax.bitcast_convert_type(words, jnp.float32) == x,
            "rounded": (x.astype(jnp.bfloat16) == x[:, None].astype(jnp.bfloat16)).sum(0),
            "order": lax.fori_loop(0, words[0] + 1, lambda _, at: jnp.argsort(x[at]), jnp.arange(x.size)),
        }

    around_powers = np.nextafter(np.float32(2) ** np.float32([[-125], [-1], [0], [23], [127]]), np.float32([0, np.inf]))
    x = np.float32([0, -0.0, 1, -2, 2.0**-126, 3e38, 1.001, *around_powers.ravel(), *rand(20) * 1000])
    check(tmp_path, runtime, bits, {"x": x, "words": x.view(np.int32)})


@everywhere
def test_any_height_and_width(tmp_path, runtime):
    def features(x):
        y = conv(x, (3, 3, 1, 2), (2, 2), feature_group_count=2, rhs_dilation=(2, 2))
        return {"flat": y.reshape(y.shape[0], -1), "mean": y.mean((1, 2))}

    check(tmp_path, runtime, features, {"x": rand(1, 8, 8, 2)}, {"x": rand(2, 7, 13, 2)}, shapes={"x": "b, h, w, 2"})


def test_tfjs_gets_no_product_that_broadcasts_a_batch():
    with workspace():
        x, y = ops.Input((2, 1, 3, 4), F32), ops.Input((1, 5, 4, 2), F32)
        product = Rules(rewrites._matmul).first(ops.Matmul(x, y))
        (got,) = evaluate([product], {x: rand(*x.shape), y: rand(*y.shape)})
    assert [each.shape[:2] for each in product.inputs] == [(2, 5)] * 2
    np.testing.assert_allclose(got, rand(*x.shape) @ rand(*y.shape), rtol=1e-5)
