"""LAPACK's routines, as JAX calls them on a CPU.

The calls named `_ffi` take their flags as attributes that hold a letter's code. Those of JAX 0.4 and 0.5 take flags
and sizes as leading operands, and return their scratch space. Both end with the results' shapes if any is symbolic.
"""

from collections.abc import Sequence

from jax2tflite.emitter.ir import I32, Value, b, dtypes
from jax2tflite.emitter.lowering.linalg import elimination, francis, householder, jacobi
from jax2tflite.emitter.lowering.registry import Types, lowers, sizes_of


def success(a: Value) -> Value:
    """The `info` of a call on these matrices that cannot fail."""
    return b.full(a.shape[:-2], 0, I32)


def completed(results: Sequence[Value | None], types: Types) -> list[Value]:
    """Fill each None, and each result past the given ones, with zeros. They are scratch space that nothing reads."""
    given = [*results, *[None] * (len(types) - len(results))]
    shapes = (tuple(1 if size is None else size for size in each.shape) for each in types)
    return [x or b.full(shape, 0, each.dtype) for x, shape, each in zip(given, shapes, types)]


def _old(real: str, complex_: str = "", library: str = "lapack") -> list[str]:
    """A routine's names for the four element types."""
    return [f"{library}_{letter}{real if letter in 'sd' else complex_ or real}" for letter in "sdcz"]


def _ffi(real: str, complex_: str = "") -> list[str]:
    return [f"{name}_ffi" for name in _old(real, complex_)]


def _arrays(operands: Sequence[Value]) -> list[Value]:
    """The operands that are not flags, sizes or shapes."""
    return [x for x in operands if not dtypes.is_integer(x.dtype)]


def _flag(x: Value) -> int:
    return int(sizes_of(x)[0])


@lowers(*_ffi("potrf"))
def potrf(a: Value, *_: Value, uplo: int) -> list[Value]:
    return elimination.cholesky(a, lower=chr(uplo) == "L")


@lowers(*_old("potrf"))
def old_potrf(lower: Value, *operands: Value) -> list[Value]:
    return elimination.cholesky(*_arrays(operands), lower=bool(_flag(lower)))


@lowers(*_ffi("trsm"))
def trsm(*operands: Value, side: int, uplo: int, trans_x: int, diag: int) -> list[Value]:
    a, rhs, *alpha = _arrays(operands)  # later releases leave alpha out
    flags = {"left": chr(side) == "L", "lower": chr(uplo) == "L", "unit": chr(diag) == "U", "form": chr(trans_x)}
    return elimination.solve_triangular(a, rhs * alpha[0] if alpha else rhs, **flags)


@lowers(*_old("trsm", library="blas"))
def old_trsm(left: Value, lower: Value, form: Value, unit: Value, *operands: Value) -> list[Value]:
    alpha, a, rhs = _arrays(operands)
    flags = {"left": bool(_flag(left)), "lower": bool(_flag(lower)), "unit": bool(_flag(unit))}
    return elimination.solve_triangular(a, rhs * alpha, form="NTC"[_flag(form)], **flags)


@lowers(*_ffi("gtsv"))
def gtsv(below: Value, middle: Value, above: Value, rhs: Value, *_: Value) -> list[Value]:
    """JAX does not read what LAPACK leaves in the three diagonals."""
    return [below, middle, above, *elimination.solve_tridiagonal(rhs, below, middle, above)]


@lowers(*_ffi("getrf"), *_old("getrf"))
def getrf(*operands: Value) -> list[Value]:
    factors, pivots, info = elimination.lu(*_arrays(operands))
    return [factors, pivots + 1, info]


@lowers(*_ffi("geqrf"), *_old("geqrf"))
def geqrf(*operands: Value, types: Types) -> list[Value]:
    (a,) = _arrays(operands)
    return completed([*householder.qr(a), success(a)], types)


@lowers(*_ffi("orgqr", "ungqr"), *_old("orgqr", "ungqr"))
def orgqr(*operands: Value, types: Types) -> list[Value]:
    a, taus = _arrays(operands)
    return completed([*householder.product(a, taus), success(a)], types)


@lowers(*_ffi("gehrd"), *_old("gehrd"))
def gehrd(*operands: Value, types: Types) -> list[Value]:
    """JAX always asks for the whole range of rows."""
    (a,) = _arrays(operands)
    return completed([*householder.hessenberg(a), success(a)], types)


@lowers(*_ffi("sytrd", "hetrd"))
def sytrd(a: Value, *_: Value, uplo: int) -> list[Value]:
    return [*householder.tridiagonal(a, lower=chr(uplo) == "L"), success(a)]


@lowers(*_old("sytrd", "hetrd"))
def old_sytrd(_size: Value, lower: Value, *operands: Value, types: Types) -> list[Value]:
    (a,) = _arrays(operands)
    return completed([*householder.tridiagonal(a, lower=bool(_flag(lower))), success(a)], types)


@lowers(*_ffi("syevd", "heevd"))
def syevd(a: Value, *_: Value, uplo: int, types: Types) -> list[Value]:
    return completed([*jacobi.eigh(a, lower=chr(uplo) == "L"), success(a)], types)


@lowers(*_old("syevd", "heevd"))
def old_syevd(lower: Value, *operands: Value, types: Types) -> list[Value]:
    (a,) = _arrays(operands)
    return completed([*jacobi.eigh(a, lower=bool(_flag(lower))), success(a)], types)


def _reported(values: Value, a: Value) -> list[Value]:
    """The routines for real matrices return the real and imaginary parts of the eigenvalues separately."""
    return [values] if dtypes.is_complex(a.dtype) else [b.real(values), b.imag(values)]


@lowers(*_ffi("geev"), *(f"{vendor}hybrid_eig_{kind}" for vendor in ("cu", "hip") for kind in ("real", "comp")))
def geev(a: Value, *_: Value) -> list[Value]:
    values, *rest = francis.eig(a)
    return [*_reported(values, a), *rest]


@lowers(*_ffi("gees"))
def gees(a: Value, *_: Value) -> list[Value]:
    form, vectors, info = francis.schur(a)
    return [form, vectors, *_reported(francis.values_of(form)[0], a), success(a), info]


def svd_results(a: Value, vectors: bool, full: bool) -> list[Value | None]:
    """In LAPACK's order: what is left of `a`, the values, U, the adjoint of V, and `info`."""
    values, *factors = jacobi.svd(a, vectors=vectors, full=full)
    left, right = factors or (None, None)
    return [a, values, left, right, success(a)]


@lowers(*_ffi("gesdd"))
def gesdd(a: Value, *_: Value, mode: int, types: Types) -> list[Value]:
    return completed(svd_results(a, vectors=chr(mode) != "N", full=chr(mode) == "A"), types)


@lowers(*_old("gesdd"))
def old_gesdd(full: Value, vectors: Value, *operands: Value, types: Types) -> list[Value]:
    (a,) = _arrays(operands)
    return completed(svd_results(a, vectors=bool(_flag(vectors)), full=bool(_flag(full))), types)
