"""With `float64=narrow`, the limits and idioms of float64 keep their meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from tests.emitter.passes.support import both
from tests.support import check, convert, export

INFO = np.finfo(np.float64)
X = np.float32([0, 1, -1, 0.5, -0.3, 2.5, -4.25, 7, 1e-3, 1e-10, -30, 1e-25, 1e25]).astype(np.float64)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def upper_half(x):
    scaled = x * (2**27 + 1)
    return scaled - (scaled - x)


FUNCTIONS = {
    "hypot": lambda x: (jnp.hypot(x, x), jnp.hypot(x, 1), abs(x + 0j), abs(lax.complex(x, x[::-1]))),
    "arcsinh": jnp.arcsinh,
    "erfc": lambda x: lax.erfc(jnp.clip(x, -5, 3)),
    "mask": lambda x: nn.softmax(jnp.where(x > 1e30, x, INFO.min)),
    "mask by product": lambda x: nn.softmax(x[:8] + (x[:8] < 1e30) * INFO.min),
    "mask as a constant": lambda x: nn.softmax(x[:3] + np.array([1, 1, 1]) * -1e100 * np.tri(3)),
    "tiny": lambda x: (x / jnp.maximum(abs(x), INFO.tiny), abs(x) * jnp.log(abs(x) + 1e-300)),
    "beside one": lambda x: jnp.isfinite(jnp.log1p(-jnp.clip(x, INFO.eps, 1 - INFO.eps))),
    "factors": lambda x: (x[np.array([0, 9, 11])] * 1e40, x[-1] * -1e-50, x[-1] / 1e50, 1e50 / x[-1], 1e-50 / x[-2]),
    "rounding": lambda x: ((x + 1.5 * 2**52) - 1.5 * 2**52, (x - 2.0**52) + 2.0**52),
    "split": upper_half,
    "nextafter": lambda x: (jnp.nextafter(x[1:], np.inf) > x[1:], jnp.nextafter(x[1:], -np.inf) < x[1:]),
    "rank": lambda x: (jnp.linalg.matrix_rank(m := jnp.outer(x[3:6], x[3:6])), jnp.linalg.pinv(m)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_is_jaxs(name):
    function = FUNCTIONS[name]
    model = convert(export(function, X), float64="narrow")
    for got, wanted in zip(model(X), jax.tree.leaves(jax.jit(function)(X)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=1e-37)


@both
def test_zero_and_infinity_survive(backend):
    def function(x, ones):
        return jnp.isfinite(x), jnp.isfinite(jnp.nan_to_num(x)), abs(jnp.fft.rfft(ones))

    check(function, np.array([np.inf, -np.inf, np.nan, 1]), np.ones(4), float64="narrow", backend=backend)


@both
def test_the_largest_uniform_number_stays_below_one(backend):
    def function(bits):
        return lax.bitcast_convert_type(bits >> 12 | np.float64(1).view(np.uint64), np.float64) - 1 < 1

    check(function, np.uint64([2**64 - 1, 0]), float64="narrow", backend=backend)
