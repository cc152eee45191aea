"""Eigenvectors and singular vectors are not unique, so these tests check the defining properties."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.lowering.linalg.samples import DTYPES, matrix, positive
from tests.support import BACKENDS, check, convert, export, rand


def hard_matrices(rows, columns, dtype):
    """Full rank, repeated values, graded values, rank one, zero, tiny and huge."""
    a = matrix(rows, columns, dtype=dtype)
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    spectra = (np.arange(s.size) % 3, np.geomspace(1, 1e-12, s.size))
    right = u.conj().T if rows == columns else vh
    return np.stack([a, *(u * each @ right for each in spectra), 0 * a + 1, 0 * a, 1e-25 * a, 1e25 * a]).astype(dtype)


def assert_near(got, want, a=None):
    """Within a few dozen rounding errors, relative to each matrix's norm if matrices are given."""
    assert got.shape == want.shape
    norms = 1 if a is None else np.linalg.norm(a, 2, axis=(-2, -1), keepdims=True)
    assert (abs(got - want) <= 5e-6 * norms).all()


def assert_orthonormal(columns):
    gram = columns.conj().mT @ columns
    assert_near(gram, np.broadcast_to(np.eye(columns.shape[-1]), gram.shape))


def assert_eigh(model, a):
    vectors, values = model(a)
    a, values = a.astype(complex), values[..., None, :]
    assert_near(values, np.linalg.eigvalsh(a)[..., None, :], a)
    assert_orthonormal(vectors)
    assert_near(a @ vectors, vectors * values, a)


def assert_svd(model, a):
    u, values, vh = model(a)
    a, count, values = a.astype(complex), values.shape[-1], values[..., None, :]
    assert_near(values, np.linalg.svdvals(a)[..., None, :], a)
    assert_orthonormal(u)
    assert_orthonormal(vh.mT)
    assert_near(u[..., :count] * values @ vh[..., :count, :], a, a)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 11, 32, 70])
def test_eigh(size, dtype):
    a = hard_matrices(size, size, dtype)
    a += a.conj().mT
    assert_eigh(convert(export(lax.linalg.eigh, a)), a)


@pytest.mark.parametrize("lower", [True, False])
def test_eigh_reads_one_triangle(lower):
    def up_to_phase(a):
        vectors, values = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
        return abs(vectors), values

    check(up_to_phase, matrix(9, 9, dtype=np.complex64))


@pytest.mark.parametrize(
    ("rows", "columns", "full", "dtype"),
    [
        (1, 1, True, np.float32),
        (3, 1, True, np.complex64),
        (24, 24, True, np.float32),
        (13, 9, True, np.complex64),
        (9, 13, False, np.complex64),
        (9, 70, True, np.float32),
        (70, 9, False, np.float32),
        (60, 60, True, np.float32),
        (48, 96, False, np.complex64),
    ],
)
def test_svd(rows, columns, full, dtype):
    a = hard_matrices(rows, columns, dtype)
    assert_svd(convert(export(lambda a: lax.linalg.svd(a, full_matrices=full), a)), a)


def test_large_matrices_with_structure():
    ones, steps = np.ones(63), np.arange(64)
    beside = np.diag(ones, 1) + np.diag(ones, -1)
    pairs = np.diag(abs(steps - 31.5)) + beside  # Wilkinson's, whose values come in close pairs
    a = np.stack([np.eye(64), np.diag(steps % 5), beside, pairs, np.kron(np.eye(8), positive(8, 8))]).astype("f")
    assert_eigh(convert(export(lax.linalg.eigh, a)), a)


def test_values_without_vectors():
    check(lambda a: (jnp.linalg.svdvals(a), jnp.linalg.eigvalsh(a.mT @ a)), rand(2, 2, 12, 9))


@pytest.mark.parametrize("backend", BACKENDS)
def test_eigh_of_any_batch_and_size(backend):
    model = convert(export(lax.linalg.eigh, positive(2, 3, 3), shapes=("b, n, n",)), backend=backend)
    for batch, size in [(2, 3), (1, 1), (3, 10)]:
        assert_eigh(model, positive(batch, size, size))


@pytest.mark.parametrize(("backend", "full"), [("direct", True), ("tf", False)])
def test_svd_of_any_batch_and_shape(backend, full):
    artifact = export(lambda a: lax.linalg.svd(a, full_matrices=full), rand(2, 3, 4), shapes=("b, m, n",))
    model = convert(artifact, backend=backend)
    for rows, columns in [(3, 7), (1, 1), (8, 5)]:
        assert_svd(model, hard_matrices(rows, columns, np.float32))


def test_nan_fills_its_own_matrix_and_no_other():
    a = np.stack([np.eye(9), positive(9, 9)]).astype(np.float32)
    a[0, 3, 1] = np.nan
    for result in convert(export(lambda a: (lax.linalg.eigh(a), lax.linalg.svd(a)), a))(a):
        assert np.isnan(result[0]).all()
        assert np.isfinite(result[1]).all()


def test_functions_built_on_eigh_and_svd():
    def uses(a, b):
        return jnp.linalg.pinv(a), jnp.linalg.lstsq(a, b)[0], jnp.linalg.matrix_rank(a)

    check(uses, rand(12, 9), rand(12), more=[(rand(12, 2) @ rand(2, 9), rand(12))])
