"""Programs with finite inputs and outputs, in which an intermediate is NaN, infinite, zero or huge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import pixels
from tests.support import check, convert, export, rand

f32 = np.float32
ABOVE, BELOW = f32([[0, 1, -2, 0], [3, 1, -1, 2]]), f32([[0, 1, 4, 2], [1, 0.5, 0.25, 2]])
WEIGHTS = rand(4, 4)


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID")


def in_a_loop(x):
    return lax.while_loop(lambda s: s[0] < 20, lambda s: (s[0] + 1, jax.nn.relu(s[1]) + x), (0, x * 0))[1]


LOSERS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.elu, jax.nn.gelu, jax.nn.softplus, jax.nn.hard_swish, jax.nn.leaky_relu),
    *(jax.nn.sigmoid, jax.nn.softmax, jax.nn.log_softmax, jnp.exp, jnp.sign, jnp.floor, jnp.sin, pool, in_a_loop),
    *(lambda x: jnp.log(abs(x) + 1), lambda x: jnp.clip(x, -1, 1), lambda x: x.max(1), lambda x: x.min(1)),
    *(lambda x: jax.nn.relu(x @ WEIGHTS + 1), lambda x: jax.nn.relu(x + 1), lambda x: lax.cummax(x, 1)),
]


def test_a_nan_that_is_made_and_then_removed():
    check(lambda a, b: [jnp.nan_to_num(f(a / b), nan=-7) for f in LOSERS], ABOVE, BELOW)


def test_a_nan_that_is_compared_or_counted():
    def seen(a, b):
        x = a / b
        kept = jax.nn.relu(x)
        casts = x.astype(int), x.astype("i1")
        return ~(x < 1), ~(x >= 1), jnp.where(~(x <= 0), 1, 2), kept < 0.5, kept.argmax(1), *casts

    check(seen, ABOVE, BELOW)


@pytest.mark.parametrize("fill", [0, -1e9, -1e30])
def test_a_mask_hides_rows_that_are_nan(fill):
    def project(x):
        length = jnp.linalg.norm(x, axis=-1, keepdims=True)
        return jnp.where(length > 0, (x / length) @ WEIGHTS, fill)

    check(project, f32([[0, 0, 0, 0], [1, 2, 3, 4]]))


@pytest.mark.parametrize("numerics", ["fast", "strict"])
def test_a_product_with_booleans_hides_nan_as_in_jitted_jax(numerics):
    def masked(x, labels):
        return jnp.log(x) * (x > 0), (jax.nn.one_hot(labels, 4) * jnp.log(abs(x))).sum(1)

    check(masked, ABOVE, np.int32([2, 0]), numerics=numerics, backend="direct")


def test_a_remainder_of_zero_has_the_sign_of_its_dividend():
    check(lambda x: 1 / jnp.fmod(x, 1) > 0, f32([-0.0, 0, -2, 2, -1.5, 1.5]), backend="direct")


def test_rows_of_a_softmax_that_are_all_masked():
    def attend(scores, mask):
        weights = jax.nn.softmax(jnp.where(mask, scores @ WEIGHTS, -jnp.inf))
        return jnp.where(mask.any(-1, keepdims=True), weights @ WEIGHTS, 0), jnp.nan_to_num(weights, nan=3)

    check(attend, rand(2, 4), np.array([[0, 0, 0, 0], [1, 0, 1, 1]], bool))


def test_a_softmax_without_its_shift_overflows_as_written():
    def shares(x):
        logs = x - jnp.log(jnp.exp(x).sum(-1, keepdims=True))
        return jnp.nan_to_num(jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True), nan=2), jnp.clip(logs, -50, 50)

    check(shares, f32([[-200, -300, -250], [1, 2, 3], [100, 1, 2]]))


def test_zeros_and_their_signs():
    def at_zero(x):
        return (
            jnp.minimum(lax.rsqrt(x + 1), 10),
            jnp.minimum(2 / jnp.sqrt(x + 1), 10),
            jnp.tanh(1 / -x),
            jnp.signbit(-x),
        )

    for numerics in ("fast", "strict"):
        check(at_zero, f32([-1, 0, 3, 8]), numerics=numerics)


def test_an_overflow_that_the_program_tests_for():
    check(lambda x: jnp.nan_to_num(jax.nn.relu(x * x - x * x * 2), nan=5), f32([1e30, 1, 0]))


def test_functions_that_jax_builds_on_the_ends_of_the_range():
    check(lambda x: (jnp.abs(jnp.fft.rfft(x)), jnp.hypot(x, x[::-1])), rand(4, 16) * f32(5e-5))
    check(jax.nn.sigmoid, np.complex64([-200 + 1j, 200 - 2j, 1 + 1j, -100]))
    powers = jnp.array([96, 96.5, 97, 97.5], jnp.bfloat16)  # exported, it is exp of a product that is rounded
    check(jax.export.export(jax.jit(jnp.exp2))(powers).call, powers, tol=5e-3)
    check(lambda key, p: jax.random.multinomial(key, 20.0, p), np.uint32([1, 42]), f32([0.25, 0.25, 0.5]))


@pytest.mark.parametrize(
    "odd",
    [
        lambda x: x.astype(jnp.int32) == 255,
        lambda x: jnp.floor(x) == 255,
        lambda x: abs(x * 2 - 511) < 0.01,
        lambda x: (x - 255.5) ** 2 < 0.01,
        lambda x: x * (x - 511) < -65280,
        lambda x: x + 1 == 256.5,
    ],
)
def test_a_narrow_exception_is_no_plain_activation(odd):
    check(lambda x: jnp.where(odd(x), 0, jax.nn.relu(x)), f32([-1, 2, 255.5, 300]), backend="direct")


def test_a_reduction_that_is_argmax_only_on_small_numbers():
    def body(old, new):
        stays = ((old[0] >= new[0]) | (old[0] != old[0]) | (new[0] == 255)) & ~((new[0] != new[0]) & (old[0] == old[0]))
        return jnp.where(stays, old[0], new[0]), jnp.where(stays, old[1], new[1])

    check(lambda x: lax.reduce((x, jnp.arange(4)), (-jnp.inf, 0), body, [0]), f32([1, 255, 3, 2]), backend="direct")


def test_no_guard_for_what_is_impossible_or_unobservable():
    def network(x, mask):
        x = jax.nn.standardize(jax.nn.relu(x @ WEIGHTS), algorithm="stable") @ WEIGHTS
        weights = jax.nn.softmax(jnp.where(mask, x @ x.T, -1e30))
        return jax.nn.sigmoid(weights @ x).argmax(1), jax.nn.relu(x / x[::-1])

    counts = convert(export(lambda x, mask: network(x / 256, mask), pixels(3, 4), np.ones(3, bool))).counts
    assert (counts["SOFTMAX"], counts["RSQRT"], counts["SELECT_V2"]) == (1, 1, 1)  # it makes the mask's addend
    assert not {"NOT_EQUAL", "LESS", "RELU", "MAXIMUM"} & set(counts)


def test_infinity_passes_a_depthwise_filter_that_is_an_input():
    def function(x, filters):
        return lax.conv_general_dilated(x, filters, [1, 1], "VALID", feature_group_count=2)

    x = np.where(np.arange(4) == 3, np.inf, rand(1, 2, 4, 4)).astype(f32)
    assert "DEPTHWISE_CONV_2D" in check(function, x, abs(rand(2, 1, 2, 2))).ops


def test_each_copy_of_an_unrolled_inner_loop_counts():
    def function(x):
        def outer(y, _):
            z = lax.fori_loop(0, 20, lambda _, z: jnp.maximum(z, 0.25), y)
            return jnp.ones_like(y), jnp.nan_to_num(z, nan=7)

        return lax.scan(outer, jnp.log(x), length=2)[1]

    check(function, np.float32([-1, 2, 3]), backend="direct")


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_a_nan_pixel_spreads_in_a_resized_image_as_it_does_in_jax(method):
    def function(x):
        return jnp.nan_to_num(jax.image.resize(jnp.where(x > -3, x, jnp.nan), (2, 300), method), nan=7)

    x = np.abs(rand(2, 150))
    x[0, 9] = -4
    check(function, x, backend="direct")


def test_a_pooled_sum_keeps_nan():
    x = f32([[1, 2, np.nan, 1, np.inf, -np.inf, 3], [1, 1, 1, 1, 1, 1, 1]])
    check(lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "VALID"), x, numerics="strict")


def test_a_whole_power_reaches_infinity():
    x = f32([-1.7, 1.7, 1, np.inf, -np.inf, np.nan, np.finfo(f32).max])
    check(lambda x, y: (x**255.0, x**6.0, x**y, x ** (y - 254)), x, f32(255), numerics="strict")
    check(lambda x, y: jnp.nan_to_num(x**y, posinf=2, neginf=3), x[:3], f32(255))


@pytest.mark.parametrize("numerics", ["fast", "strict"])
def test_rounding_keeps_the_sign_of_zero(numerics):
    check(lambda x: jnp.copysign(1, jnp.round(x)), f32([-0.5, -0.4, -0.0, 0, 0.4, -0.6]), numerics=numerics)
