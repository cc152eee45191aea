"""The solvers of CUDA and ROCm. They follow LAPACK, with booleans in place of its character flags."""

import struct

from jax2tflite.emitter.ir import Value
from jax2tflite.emitter.lowering.linalg import elimination, householder, jacobi, lapack, matrices as m
from jax2tflite.emitter.lowering.linalg.lapack import completed, success
from jax2tflite.emitter.lowering.registry import Types, lowers, sizes_of

_LOWER_FILL_MODES = (0, 122)  # cuBLAS's and hipSOLVER's


def _both(*names: str) -> list[str]:
    return [vendor + name for vendor in ("cu", "hip") for name in names]


lowers(*_both("solver_getrf_ffi"))(lapack.getrf)
lowers(*_both("solver_geqrf_ffi", "solver_geqrf"))(lapack.geqrf)
lowers(*_both("solver_orgqr_ffi", "solver_orgqr"))(lapack.orgqr)


@lowers(*_both("blas_geqrf_batched"))
def batched_geqrf(a: Value, *, types: Types) -> list[Value]:
    return completed(householder.qr(a), types)


@lowers(*_both("solver_potrf_ffi"))
def potrf(a: Value, *_: Value, lower: bool) -> list[Value]:
    return elimination.cholesky(a, lower=lower)


@lowers(*_both("_lu_pivots_to_permutation"))
def pivots_to_permutation(pivots: Value, *shape: Value, types: Types) -> Value:
    return elimination.permutation(pivots, (sizes_of(shape[0]) if shape else types[0].shape)[-1])


@lowers(*_both("sparse_gtsv2_ffi"))
def gtsv(below: Value, middle: Value, above: Value, rhs: Value, *_: Value) -> Value:
    return elimination.solve_tridiagonal(rhs, below, middle, above)[0]


@lowers(*_both("solver_sytrd_ffi"))
def sytrd(a: Value, *_: Value, lower: bool) -> list[Value]:
    return [*householder.tridiagonal(a, lower=lower), success(a)]


@lowers(*_both("solver_syevd_ffi"))
def syevd(a: Value, *_: Value, lower: bool) -> list[Value]:
    return [*jacobi.eigh(a, lower=lower), success(a)]


@lowers(*_both("solver_syevd", "solver_syevj"))
def old_syevd(a: Value, *_: Value, backend_config: str, types: Types) -> list[Value]:
    """The configuration is a C struct that starts with the element type and the fill mode."""
    _dtype, fill_mode = struct.unpack_from("<ii", backend_config.encode("latin-1"))
    return completed([*jacobi.eigh(a, lower=fill_mode in _LOWER_FILL_MODES), success(a)], types)


@lowers(*_both("solver_gesvd_ffi"), "hipsolver_gesdd_ffi")
def gesvd(a: Value, *_: Value, compute_uv: bool, full_matrices: bool, transposed: bool, types: Types) -> list[Value]:
    """The solver takes a wide matrix as its transpose, by the layout alone, so the factors change places."""
    rest, values, left, right, info = lapack.svd_results(a, compute_uv, full_matrices)
    return completed([rest, values, *((right, left) if transposed else (left, right)), info], types)


@lowers(*_both("solver_gesvdj_ffi"))
def gesvdj(a: Value, *_: Value, compute_uv: bool, full_matrices: bool, types: Types) -> list[Value]:
    """This solver returns V, and not its adjoint."""
    rest, values, left, right, info = lapack.svd_results(a, compute_uv, full_matrices)
    return completed([rest, values, left, right and m.adjoint(right), info], types)
