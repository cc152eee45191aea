"""Neither the eigenvalues' order nor the eigenvectors are unique, so these tests check the defining properties."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.lowering.linalg.samples import DTYPES, matrix
from tests.support import check, convert, export, rand


def hard_matrices(size, dtype):
    """The test matrices include a cycle, on which ordinary shifts stall, and a Jordan block."""
    a, eye = matrix(size, size, dtype=dtype), np.eye(size)
    others = [a + a.conj().T, a - a.T, np.triu(a), np.roll(eye, 1, 0), eye + np.eye(size, k=1), 0 * a + 1, 0 * a]
    return np.stack([a, *others, 1e-20 * a, 1e20 * a]).astype(dtype)


def assert_small(errors, a):
    assert (abs(errors).max((-2, -1)) <= 1e-5 * np.linalg.norm(a, 2, axis=(-2, -1))).all()


def assert_eig(model, a):
    values, left, right = model(a)
    a = a.astype(complex)
    assert_small(a @ right - right * values[..., None, :], a)
    assert_small(left.conj().mT @ a - values[..., None] * left.conj().mT, a)
    assert_small((values.sum(-1) - np.trace(a, axis1=-2, axis2=-1))[..., None, None], a)
    np.testing.assert_allclose(np.linalg.norm([left, right], axis=-2), 1, rtol=1e-5)


@pytest.mark.parametrize(("size", "dtype"), [(2, np.float32), (12, np.float32), (11, np.complex64)])
def test_schur(size, dtype):
    a = hard_matrices(size, dtype)
    form, vectors = convert(export(lax.linalg.schur, a))(a)
    assert_small(vectors.astype(complex) @ form @ vectors.conj().mT - a, a.astype(complex))
    assert_small(vectors.conj().mT @ vectors - np.eye(size), np.eye(size))
    assert not np.tril(form, -1 - (dtype == np.float32)).any()
    for i, j in np.argwhere(np.diagonal(form, -1, 1, 2)):
        (p, q), (r, s) = form[i, j : j + 2, j : j + 2].astype(float)
        assert p == s
        assert q * r < 1e-12 * abs(a[i]).max().astype(float) ** 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_eig(dtype):
    a = hard_matrices(10, dtype)
    assert_eig(convert(export(lax.linalg.eig, a)), a)


def test_eig_of_any_batch_and_size():
    model = convert(export(lax.linalg.eig, rand(2, 3, 3), shapes=("b, n, n",)))
    for size in (1, 2, 9):
        assert_eig(model, rand(3, size, size))


def test_real_values_come_in_lapacks_order():
    check(jnp.linalg.eigvals, rand(4, 10, 10), backend="tf")


def test_the_roots_of_a_badly_scaled_polynomial():
    roots = np.float32([1e-2, 0.3, 2, 50, 1e3])
    check(lambda p: jnp.sort(jnp.roots(p, strip_zeros=False).real) / roots, np.poly(roots), backend="direct")
