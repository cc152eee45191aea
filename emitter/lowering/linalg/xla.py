"""StableHLO's own ops, and the calls that XLA expands for a TPU. They have no `info`."""

import numpy as np

from jax2tflite.emitter.ir import Value, b
from jax2tflite.emitter.lowering.linalg import elimination, householder, jacobi
from jax2tflite.emitter.lowering.registry import lowers

_FORMS = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}


@lowers("cholesky")
def cholesky(a: Value, *, lower: bool = False) -> Value:
    factor, info = elimination.cholesky(a, lower=lower)
    return b.where(b.reshape(b.equal(info, 0), (*info.shape, 1, 1)), factor, np.nan)


@lowers("triangular_solve")
def triangular_solve(
    a: Value, rhs: Value, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> list[Value]:
    form = _FORMS[transpose_a]
    return elimination.solve_triangular(a, rhs, left=left_side, lower=lower, unit=unit_diagonal, form=form)


@lowers("LuDecomposition")
def lu(a: Value, *_: Value) -> list[Value]:
    factors, pivots, _info = elimination.lu(a)
    return [factors, pivots, elimination.permutation(pivots, a.shape[-2])]


@lowers("Qr")
def qr(a: Value, *_: Value) -> list[Value]:
    return householder.qr(a)


@lowers("ProductOfElementaryHouseholderReflectors")
def householder_product(a: Value, taus: Value, *_: Value) -> list[Value]:
    return householder.product(a, taus)


@lowers("Eigh")
def eigh(a: Value, *_: Value, backend_config: str) -> list[Value]:
    """JAX's divide and conquer pads its blocks with zeros, and asks for no sorting so that it can cut those off."""
    lower, sort, *_limits = backend_config.split(",")
    return jacobi.eigh(a, lower=lower == "1", ascending=sort == "1")
