import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.lowering.linalg.samples import DTYPES, matrix
from tests.support import check, rand


def both_modes(a):
    return *jnp.linalg.qr(a), *jnp.linalg.qr(a, mode="complete")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 3), (2, 13, 10)])
def test_qr_has_lapacks_signs(shape, dtype):
    a = matrix(*shape, dtype=dtype)
    check(both_modes, a, more=[(0 * a,), (np.triu(a),), (1e-25 * a,), (1e25 * a,)])


def test_a_negative_zero_counts_as_negative():
    check(both_modes, np.float32([[-0.0, 1], [2, 3]]), more=[(np.float32([[0, 1], [2, 3]]),)])


def test_qr_of_any_batch_and_height():
    more = [(rand(1, 4, 3),), (rand(3, 11, 3),)]
    check(both_modes, rand(2, 5, 3), more=more, shapes=("b, m, 3",), constraints=["m >= 4"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 10, 10)])
def test_hessenberg_and_tridiagonal_forms(shape, dtype):
    def forms(a):
        return lax.linalg.hessenberg(a), lax.linalg.tridiagonal(a, lower=True), lax.linalg.tridiagonal(a, lower=False)

    check(forms, matrix(*shape, dtype=dtype))
