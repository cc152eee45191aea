"""With no options, inputs that are NaN, infinite, huge or far from zero give JAX's result."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import XNNPACK_NEVER_TAKES, linen
from tests.support import check, convert, export, rand

f32, nan, inf = np.float32, np.nan, np.inf
SPECIAL = f32([nan, -nan, inf, -inf, 3e38, -3e38, 1e30, -1e30, 100, -100, 0, 0.5, -2])
WEIGHTS = rand(4, 4)


def spoiled(x, place):
    """Copies of `x`, each with one element that is not finite."""
    for number in (nan, inf, -inf):
        copy = x.copy()
        copy[place] = number
        yield copy


def check_spoiled(function, x, place, **options):
    return check(function, x, more=[(each,) for each in spoiled(x, place)], **options)


def test_functions_of_one_operand():
    names = "exp expm1 log log1p sqrt cbrt sin cos tan tanh sign floor ceil rint arctan arcsinh reciprocal nan_to_num"
    activations = "relu relu6 elu selu leaky_relu gelu silu sigmoid softplus log_sigmoid hard_swish hard_tanh mish"
    functions = [getattr(jnp, x) for x in names.split()] + [getattr(jax.nn, x) for x in activations.split()]
    functions += [lax.rsqrt, lambda x: jnp.where(x > 0, x, 0), lambda x: x.astype(int), lambda x: jnp.clip(x, -1, 3)]
    check(lambda x: [function(x) for function in functions], np.resize(SPECIAL, 41))


def test_functions_of_two_operands():
    functions = (jnp.maximum, jnp.minimum, jnp.fmax, jnp.logaddexp, jnp.arctan2, lambda x, y: jnp.maximum(x[:1], y))
    pairs = f32(list(itertools.product(SPECIAL, SPECIAL))).T
    check(lambda x, y: [function(x, y) for function in functions], *pairs)


def test_functions_of_rows():
    functions = [jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.nanmax, jnp.cumsum, jnp.sort, lax.cummax]
    functions += [jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp, lambda x, axis: jnp.nan_to_num(x.max(axis))]
    rows = f32(list(itertools.product([nan, inf, -inf, 1], repeat=3)))
    check(lambda x: [function(x, axis=1) for function in functions], rows)


@pytest.mark.parametrize("before", [lambda x: x, jax.nn.relu, jnp.tanh], ids=["any", "relu", "tanh"])
def test_pools(before):
    def function(x):
        averaged = nn.avg_pool(before(x), (3, 3), (2, 2), "SAME", count_include_pad=False)
        return averaged, nn.avg_pool(before(x), (2, 2)), nn.max_pool(before(x), (3, 3), (2, 2), "SAME")

    check_spoiled(function, rand(2, 6, 6, 5), (1, 2, 3, 4))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_filter_that_is_an_input(groups):
    def function(x, kernel):
        axes = ("NHWC", "HWIO", "NHWC")
        return jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, axes, groups))

    x, kernel = rand(1, 5, 5, 4), rand(3, 3, 4 // groups, 4)
    check(function, x, kernel, more=[(each, kernel) for each in spoiled(x, (0, 1, 2, 3))])


def test_an_input_beyond_the_range_of_float16():
    check(lambda x: (x.astype(jnp.float16) * 0.25).astype(f32), f32([7e4, -1e5, 1, 2]))
    check(lambda x: x.astype(jnp.float16) * 3, f32([1e-6, 3e-7, 1e-7, 2e-8]))


@pytest.mark.parametrize(("method", "size"), [("linear", (14, 20)), ("cubic", (150, 300))])
def test_a_nan_pixel_reaches_only_its_own_channel_of_a_resized_image(method, size):
    x = rand(size[0] // 2, size[1] // 2, 2)
    check(lambda x: jax.image.resize(x, (*size, 2), method), x, more=[(next(spoiled(x, (3, 4, 1))),)], tol=3e-4)


@pytest.mark.parametrize("options", [{}, {"quantize": "float16"}, {"target": "micro"}, {"target": "gpu"}], ids=str)
def test_a_mask_hides_a_row_that_is_not_finite(options):
    def function(x, keep):
        return jnp.where(keep[:, None], jnp.tanh(x @ WEIGHTS), 0)

    keep = np.array([True, False, True])
    check(function, rand(3, 4), keep, more=[(x, keep) for x in spoiled(rand(3, 4), 1)], tol=2e-3, **options)


@pytest.mark.parametrize("target", ["gpu", "micro"])
def test_a_target_without_nan_is_right_where_the_program_tests_for_it(target):
    def function(x):
        return jnp.nan_to_num(jax.nn.relu(x @ WEIGHTS).max(-1), nan=-7), jnp.nanmean(jnp.maximum(x, 0.5), 0)

    check(function, next(spoiled(rand(3, 4), (1, 2))), target=target, backend="direct")


def test_a_nan_pixel_reaches_the_output_and_its_guards_stay_in_xnnpack():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.silu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2))
            x = nn.avg_pool(nn.relu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2))
            return nn.softmax(nn.Dense(3)(x.max((1, 2))))

    x = rand(2, 8, 8, 2)
    model = check(linen(Net(), x), x, more=[(next(spoiled(x, (1, 4, 4, 0))),)])
    assert not {"NOT_EQUAL", "LESS", *XNNPACK_NEVER_TAKES} & set(model.ops)


@pytest.mark.parametrize("norm", [nn.LayerNorm(), nn.LayerNorm(use_fast_variance=False), nn.RMSNorm()], ids=range(3))
def test_layers_behind_a_norm_need_no_guards(norm):
    x = rand(3, 16)
    layers = [layer for _ in range(12) for layer in (norm.clone(), nn.Dense(16), nn.silu)]
    model = check(linen(nn.Sequential(layers), x), x, more=[(next(spoiled(x, (1, 2))),)], backend="direct")
    assert not {"MINIMUM", "MAXIMUM", "SQRT", "SELECT_V2"} & set(model.ops)


@pytest.mark.parametrize("offset", [0.1, 101325])
def test_a_batch_norm_keeps_its_digits_and_its_infinities(offset):
    mean, scale, shift = f32(offset) + rand(32), 1 + abs(rand(32, seed=1)), rand(32, seed=2)
    model = check_spoiled(lambda x: (x - mean) * scale + shift, mean + rand(1, 32, 32, 32), (0, 3, 4, 5))
    assert model.ops == ["SUB"] * (offset > 1) + ["DEPTHWISE_CONV_2D"]


def test_scalar_offsets_are_not_merged():
    def function(x):
        return (x - 1e8) + 0.3, (x - 1e8) * 0.3 + 1, ((x - 1e8) * 0.3) @ WEIGHTS

    artifact, x = export(function, rand(3, 4)), f32(1e8) + 8 * np.rint(rand(3, 4))
    for backend in ("direct", "tf"):
        for got, wanted in zip(convert(artifact, backend=backend)(x), function(x)):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_a_nan_in_a_signal_reaches_only_the_later_steps_of_a_filter():
    check_spoiled(lambda x: lax.scan(lambda h, u: (0.9 * h + u,) * 2, 0.0, x)[1], rand(700), 650)


@pytest.mark.parametrize("shapes", [None, ("n",)])
def test_angles_of_any_size(shapes):
    x = (rand(508) * np.repeat(2.0 ** np.arange(-2, 125), 4)).astype(f32)
    check(lambda x: (jnp.sin(x), jnp.cos(x)), x, more=[(rand(508),)], shapes=shapes, tol=1e-6)


@pytest.mark.parametrize("backend", ["direct", "tf"])
def test_sines_keep_relative_precision_near_zero_where_that_is_observable(backend):
    def function(numpy, x):
        return numpy.tan(x), 1 / numpy.cos(x), numpy.log(abs(numpy.sin(x)) / 2), numpy.sign(numpy.sin(x))

    x = f32([*(np.arange(-40, 41) * np.pi / 2 + 1e-20), 16367173 * 2.0**72])  # no float32 is nearer to a pole
    model = convert(export(lambda x: function(jnp, x), x), backend=backend)
    for got, wanted in zip(model(x), function(np, x.astype(float))):
        np.testing.assert_allclose(got, wanted, rtol=2e-6)


def test_a_bounded_angle_needs_no_reduction():
    assert check(lambda x: jnp.sin(30 * jnp.tanh(x)), rand(5)).ops == ["TANH", "MUL", "SIN"]


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6, lambda x: jnp.clip(x, -1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_activation_after_a_product_of_two_inputs(activation, transposed):
    def function(x, y):
        return activation((x.reshape(6, 8) @ (y.T if transposed else y)).reshape(1, 2, 3, 8))

    check(function, rand(1, 2, 3, 8), rand(8, 8))
