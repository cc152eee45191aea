"""Linear recurrences run in blocks where that is stable, and as they were written elsewhere."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import of_pixels, pixels
from tests.support import check, rand


def biquad(x, a1=-0.4, a2=0.2):
    def step(z, u):
        y = 0.2 * u + z[0]
        return (0.4 * u - a1 * y + z[1], 0.2 * u - a2 * y), y

    return lax.scan(step, (x[0], jnp.zeros(x.shape[1:])), x)


def state_space(x):
    a, b, c = rand(20, 20) / 6, rand(3, 20), rand(20, 2)
    return lax.scan(lambda h, u: (a @ h + u @ b, jnp.tanh(h @ c)), jnp.ones(20), x)


def rotating(x):
    turn = (0.95 * np.exp(1j * rand(3))).astype(np.complex64)
    return lax.scan(lambda h, u: (turn * h + u, abs(h)), jnp.zeros(3, np.complex64), x, reverse=True)


def delay_line(x):
    return lax.scan(lambda z, u: (jnp.concatenate([(u[0] + 0.3 * z.sum())[None], z[:-1]]), z[1]), x[0], x)


def average(x, rate):
    return lax.scan(lambda h, u: (h + rate * (u - h),) * 2, x[0], x)


@pytest.mark.parametrize("function", [biquad, state_space, rotating, delay_line])
def test_constant_coefficients_need_no_loop(function):
    backend = {} if function is biquad else {"backend": "direct"}
    assert "WHILE" not in check(of_pixels(function), pixels(700, 3), **backend).ops


def test_any_length():
    model = check(biquad, rand(5000), shapes=("t",), more=[(rand(t),) for t in (1, 15, 16, 257)])
    assert model.counts["IF"] == 1  # the loop as written is for inputs that are not finite
    model = check(of_pixels(biquad), pixels(5000), shapes=("t",), backend="direct")
    assert (model.counts["WHILE"], model.counts["IF"]) == (1, 0)


def test_a_symbolic_length_is_checked_when_the_model_runs():
    """The growth is harmless for 2^16 steps. A longer call has to take the loop."""

    def function(x):
        return lax.scan(lambda h, u: (1.00001 * h + u, None), 0.0, x)[0]

    model = check(function, rand(300), shapes=("t",), backend="direct")
    assert model.counts["IF"] == 1
    quiet = np.zeros(1 << 18, np.float32)
    quiet[0] = 1
    np.testing.assert_array_equal(model(quiet)[0], function(quiet))  # the loop rounds as JAX does, and blocks do not


def test_a_slow_average_keeps_its_rate():
    """1 - rate is not a float32. The truth is in float64, since JAX's own rounding adds up here."""
    x, rate = np.ones(30000, np.float32), np.float32(1e-4)
    x[0] = 0
    model = check(lambda x: average(x, rate), x, tol=1e-3, backend="direct")
    assert "IF" in model.ops
    np.testing.assert_allclose(model(x)[0], 1 - (1 - float(rate)) ** 29999, rtol=2e-6)


def test_factors_that_come_at_run_time():
    x = rand(600, 2)
    silent = (np.where(np.arange(600)[:, None] < 590, 0, x), np.float32(-3))  # in blocks, 4 ** 590 * 0 would be NaN
    assert "IF" in check(average, x, np.float32(0.1), more=[silent, (x, np.float32(0))]).ops


def test_discounted_returns():
    def function(rewards, ends):
        return lax.scan(lambda g, s: (s[0] + jnp.where(s[1], 0, 0.99 * g),) * 2, 0.0, (rewards, ends), reverse=True)

    check(function, rand(500), rand(500, seed=1) > 2, shapes=("t", "t"), more=[(rand(1), np.array([False]))])


def test_what_grows_or_is_not_linear_stays_a_loop():
    quiet = np.where(np.arange(700) < 690, 0, rand(700))
    for function in (lambda x: biquad(x, a1=-3.0), lambda x: lax.scan(lambda h, u: (h * h / 9 + u, h), 0.0, x)):
        assert "WHILE" in check(function, quiet, backend="direct").ops


def test_an_infinity_that_is_masked_later_affects_no_earlier_step():
    x = np.abs(rand(700)) + 1
    x[650] = 0
    check(lambda x: jnp.where(jnp.arange(700) < 650, biquad(jnp.log(x))[1], 0), x, backend="direct")
