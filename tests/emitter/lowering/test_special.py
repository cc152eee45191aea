import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.lowering import special
from tests.support import BACKENDS, check, convert, export, rand

POSITIVE = np.concatenate([np.geomspace(1e-37, 1e35, 500), np.linspace(0.01, 12, 3000)]).astype(np.float32)
NEGATIVE = np.linspace(-50.01, -0.0013, 3001, dtype=np.float32)


def both(x):
    return lax.lgamma(x), lax.digamma(x)


@pytest.mark.parametrize(
    ("platform", "backend"), [("cpu", "direct"), ("cuda", "direct"), ("tpu", "direct"), ("cpu", "tf")]
)
def test_lgamma_and_digamma_are_within_a_few_roundings(platform, backend):
    model = convert(export(both, POSITIVE, shapes=("n",), platforms=[platform]), backend=backend)
    assert len(model.ops) < 200
    np.testing.assert_allclose(model(POSITIVE), both(POSITIVE), rtol=1e-6)
    np.testing.assert_allclose(model(NEGATIVE), both(NEGATIVE), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_poles_zeros_and_what_is_not_finite(backend):
    x = np.float32([0, -0.0, -1, -2, -1e10, 1, 2, 1e38, np.inf, -np.inf, np.nan])
    model = convert(export(both, x), numerics="strict", backend=backend)
    np.testing.assert_allclose(model(x), both(x), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 1, 3)])
def test_any_shape(shape):
    check(both, rand(*shape))


def test_half_precision():
    check(both, abs(rand(20, dtype=jnp.bfloat16)))


@pytest.mark.parametrize("name", ["cpu_lgamma_ffi", "hip_digamma_ffi"])
def test_the_custom_calls(name):
    x = abs(rand(5))
    model = convert(export(jax.ffi.ffi_call(name, x), x))
    np.testing.assert_allclose(model(x)[0], both(x)["digamma" in name], rtol=1e-6)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_body_of_the_installed_jax_is_known(platform, dtype, monkeypatch):
    """A new release of JAX, or a change to a lowering that the bodies use, needs its digests in `special.py`."""
    digest, found = special.digest, set()
    monkeypatch.setattr(special, "digest", lambda *values: found.add(each := digest(*values)) or each)
    with jax.enable_x64(True):
        convert(export(both, np.ones((2, 1, 3), dtype), platforms=[platform]), float64="narrow")
    assert not found - special._JAX_LOG_GAMMAS - special._JAX_DIGAMMAS


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("lgamma_impl", jnp.tanh),
        ("lgamma_impl", lambda x: lax.lgamma(jnp.minimum(x, 1e6))),
        ("lgamma_impl", lambda x: lax.lgamma(x[::-1])),
        ("lgamma_impl", lambda x: (x, -x)),
        ("lgamma_impl", lambda x: jnp.where(x == 4, 0, lax.lgamma(x))),
        ("lgamma_impl", lambda x: lax.lgamma(x) + 5e-6),
        ("digamma_impl", lambda x: lax.digamma(x) + jnp.exp(-jnp.square(2000 * (x - 0.3)))),
    ],
)
def test_a_users_function_of_the_same_name_is_left_alone(name, body):
    def function(x):
        return body(x)

    function.__name__ = name
    x = np.float32([0.3, 1, 4, 2e6])
    model = convert(export(lambda x: jax.jit(function)(x), x))
    np.testing.assert_allclose(model(x), jax.tree.leaves(body(x)), rtol=1e-5, atol=1e-6)
