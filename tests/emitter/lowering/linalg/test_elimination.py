import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.lowering.linalg.samples import DTYPES, matrix, positive
from tests.support import assert_matches, check, convert, export, rand


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 12, 12), (0, 0), (0, 3, 3)])
def test_cholesky(shape, dtype):
    check(jnp.linalg.cholesky, positive(*shape, dtype=dtype))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_cholesky_reads_one_triangle_and_fails_one_matrix_at_a_time(platform):
    a = positive(3, 10, 10)
    a[0, 2, 7], a[1, 6, 6], a[2, 5, 1] = np.nan, -1, np.nan
    model = convert(export(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), a, platforms=[platform]))
    (factor,) = model(a)
    assert_matches([factor[0]], jnp.linalg.cholesky(positive(3, 10, 10)[0]))
    assert np.isnan(factor[1:, *np.tril_indices(10)]).all()


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_every_form_of_triangular_solve(platform):
    names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
    forms = [dict(zip(names, flags)) for flags in itertools.product([False, True], repeat=5)]

    def solve(a, b):
        return [lax.linalg.triangular_solve(a, b if form["left_side"] else b.mT, **form) for form in forms]

    a = matrix(2, 9, 9, dtype=np.complex64) + 3 * np.eye(9, dtype=np.float32)
    check(solve, a, matrix(2, 9, 2, dtype=np.complex64), platforms=[platform])


def test_triangular_solve_ignores_the_other_triangle():
    a = np.where(np.tri(10), positive(10, 10), np.nan)
    check(lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True), a, rand(10, 2))


def test_triangular_solve_in_half_precision():
    a, b = positive(4, 4).astype(jnp.bfloat16), rand(3, 4, dtype=jnp.bfloat16)
    check(lambda a, b: lax.linalg.triangular_solve(a, b), a, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 5), (2, 14, 10), (3, 0)])
def test_lu_has_lapacks_pivots(shape, dtype):
    a = matrix(*shape, dtype=dtype)
    check(lax.linalg.lu, a, more=[(0 * a,)])


def test_lu_of_a_singular_matrix():
    a = np.array([[0, 1, 2, 3], [0, 2, 4, 6], [0, -2, 1, 0], [0, 0, 0, 0]], np.float32)
    check(lambda a: (lax.linalg.lu(a), jnp.linalg.det(a)), a)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 13])
def test_tridiagonal_solve_pivots(size, dtype):
    below, middle, above = matrix(3, 2, size, dtype=dtype)
    middle[:, 0] *= size == 1
    check(lax.linalg.tridiagonal_solve, below, middle, above, matrix(2, size, 3, dtype=dtype), tol=1e-3)


def test_a_singular_tridiagonal_system_gives_nan():
    zeros = np.zeros(4, np.float32)
    check(lax.linalg.tridiagonal_solve, zeros, zeros, rand(4), rand(4, 1), numerics="strict")


def test_any_batch_and_size():
    def solvers(a, b):
        bands = (a[..., 0], a[..., 0] + 9, a[..., -1])
        return jnp.linalg.cholesky(a), jnp.linalg.solve(a, b), lax.linalg.tridiagonal_solve(*bands, b)

    first, *more = ((positive(batch, n, n), rand(batch, n, k)) for batch, n, k in [(2, 4, 3), (1, 1, 1), (3, 9, 2)])
    check(solvers, *first, more=more, shapes=("b, n, n", "b, n, k"))


def test_lu_of_any_shape():
    check(lax.linalg.lu, rand(3, 5), more=[(rand(6, 2),), (rand(1, 1),)], shapes=("m, n",))


def test_the_op_count_does_not_grow_with_the_size():
    small, large = (convert(export(jnp.linalg.inv, rand(n, n))) for n in (20, 60))
    assert small.counts == large.counts


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_matrices_go_by_panels(dtype):
    def function(a, rhs):
        factor = jnp.linalg.cholesky(a)
        upper = lax.linalg.triangular_solve(a, rhs, left_side=True, lower=False)
        return factor, upper, jnp.linalg.solve(a[::-1], rhs), lax.linalg.lu(a[:, ::-1, :97]), lax.linalg.lu(a[:, 2:])[1]

    check(function, positive(2, 100, 100, dtype=dtype), matrix(2, 100, 20, dtype=dtype), tol=1e-3)
