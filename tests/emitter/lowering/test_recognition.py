"""A function's body is recognized by its ops, and not by its name or by a few of its values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import check, rand


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("floor_divide", lambda n, d: jnp.minimum(n // d, 20)),
        ("floor_divide", lambda n, d: jnp.where(n == 64, 0, n // d)),
        ("remainder", lambda n, d: jnp.where(n % d == 0, d * (n > 0), n % d)),
    ],
)
def test_a_users_function_of_sizes_is_left_alone(name, body):
    def function(n, d):
        return body(n, d)

    function.__name__ = name
    check(lambda x: x * jax.jit(function)(x.shape[0], 2), rand(64), shapes=("n",), more=[(rand(5),)], backend="direct")


@pytest.mark.parametrize("x64", [False, True])
def test_jaxs_quotients_and_remainders_of_sizes_are_still_sizes(x64):
    def function(x):
        n = x.shape[0]
        return jnp.concatenate([x[: n // 3], jnp.ones(n % 4 + 1, x.dtype)])

    with jax.enable_x64(x64):
        check(function, rand(10), shapes=("n",), more=[(rand(7),)], backend="direct")


def test_arithmetic_on_sizes_in_int64_keeps_its_bits():
    def function(x):
        n = jnp.asarray(x.shape[0], np.int64)
        return jnp.stack([n * n * n, n * n * n // 7, n * 2**30 % 1000003, n - 1, 5000 // n])

    with jax.enable_x64(True):
        check(function, rand(3000), shapes=("n",), more=[(rand(1),)])


def test_a_reduction_that_compares_elements_with_positions_is_no_argmax():
    def body(old, new):
        (best, at), (x, i) = old, new
        takes = (x > best) & ~((x > i) & (i > at) & (best > at))
        return jnp.where(takes, x, best), jnp.where(takes, i, at)

    def function(x):
        return lax.reduce((x, lax.iota(np.int32, 4)), (np.int32(-(2**31)), np.int32(0)), body, (0,))

    check(function, np.int32([5, 9, 2, 7]), backend="direct")
