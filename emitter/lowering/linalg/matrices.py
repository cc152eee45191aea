"""Helpers for the algorithms, which work on batches of matrices, [batch, rows, columns], real or complex."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Dim, DType, Operand, Value, Values, b, dims, dtypes, ops
from jax2tflite.emitter.ir.loops import fori_loop
from jax2tflite.emitter.lowering.elementwise import absolute

Algorithm = Callable[..., list[Value]]


def over_batch(algorithm: Algorithm) -> Algorithm:
    """Lets an algorithm take any number of batch axes, and narrow floats. Its first operand is a matrix."""

    @functools.wraps(algorithm)
    def on_any_batch(*operands: Value, **options: Any) -> list[Value]:
        batch, dtype = operands[0].shape[:-2], operands[0].dtype
        wide = F32 if dtypes.is_narrow_float(dtype) else dtype
        stacks = (b.reshape(b.cast(x, wide), (dims.product(batch), *x.shape[len(batch) :])) for x in operands)
        results = (b.reshape(x, batch + x.shape[1:]) for x in algorithm(*stacks, **options))
        return [b.cast(x, dtype) if x.dtype == wide else x for x in results]

    return on_any_batch


def steps(count: Dim, body: Callable[..., Sequence[Value]], initial: Sequence[Value]) -> list[Value]:
    """`fori_loop`, without tracing the body if `count` is 0: it could not be built on an empty matrix."""
    return list(initial) if count == 0 else fori_loop(count, body, initial)


def row_numbers(a: Value) -> Value:
    return b.iota(a.shape[-2], 1, 3)


def column_numbers(a: Value) -> Value:
    return b.iota(a.shape[-1], 2, 3)


def row(a: Value, i: Value) -> Value:
    return b.gather(a, b.reshape(i, (1,)), 1)


def column(a: Value, j: Value) -> Value:
    return b.gather(a, b.reshape(j, (1,)), 2)


def with_row(a: Value, i: Value, new: Value) -> Value:
    return b.update_slice(a, new, (0, i, 0))


def with_column(a: Value, j: Value, new: Value) -> Value:
    return b.update_slice(a, new, (0, 0, j))


def rows_in_order(a: Value, order: Value) -> Value:
    """Permute the rows of each matrix by its own `order`, which is [batch, rows]."""
    return b.gather_points(a, {0: b.iota(a.shape[0], 0, 2), 1: order})


def diagonal(a: Value, below: int = 0) -> Value:
    """The diagonal, or the one that lies `below` rows under it, as [batch, length]."""
    places = b.iota(dims.maximum(dims.minimum(a.shape[1] - below, a.shape[2]), 0))
    return b.gather_points(a, {1: places + below, 2: places})


def identity(batch: Dim, rows: Dim, columns: Dim, dtype: DType) -> Value:
    return b.broadcast_to(b.cast(b.equal(b.iota(rows, 1, 3), b.iota(columns, 2, 3)), dtype), (batch, rows, columns))


def conjugate(x: Value) -> Value:
    return b.complex_(b.real(x), -b.imag(x)) if dtypes.is_complex(x.dtype) else x


def adjoint(a: Value) -> Value:
    return conjugate(b.swap_last(a))


def hermitian(a: Value, lower: bool) -> Value:
    """The full Hermitian matrix that one triangle defines."""
    a = a if lower else adjoint(a)
    rows, columns, upper = row_numbers(a), column_numbers(a), adjoint(a)
    return b.where(rows > columns, a, b.where(b.equal(rows, columns), b.cast(b.real(upper), a.dtype), upper))


def times(x: Value, real: Operand) -> Value:
    """Multiply by a real factor, which takes half the work of a complex product."""
    return b.complex_(b.real(x) * real, b.imag(x) * real) if dtypes.is_complex(x.dtype) else x * real


def over(x: Value, real: Operand) -> Value:
    return b.complex_(b.real(x) / real, b.imag(x) / real) if dtypes.is_complex(x.dtype) else x / real


def or_one(x: Value) -> Value:
    """`x` with zeros replaced by 1, as a safe divisor."""
    return b.where(b.equal(x, 0), 1, x)


def squared_norm(x: Value, axis: int) -> Value:
    squares = b.real(x) * b.real(x) + b.imag(x) * b.imag(x) if dtypes.is_complex(x.dtype) else x * x
    return b.reduce(ops.Sum, squares, [axis], keepdims=True)


def largest(a: Value) -> Value:
    """Each matrix's largest magnitude, to scale it by so that its squares neither overflow nor underflow."""
    return or_one(b.reduce(ops.Max, absolute(a), [1, 2], keepdims=True))


def first_failure(failed: Value) -> Value:
    """LAPACK's `info`: the first step along the last axis that failed, counted from 1, or 0 if none did."""
    count = failed.shape[-1]
    first = b.reduce(ops.Min, b.where(failed, b.iota(count) + 1, count + 1), [-1])
    return b.where(first > count, 0, first, I32)


def nan_unless_finite(a: Value, results: Values) -> list[Value]:
    """Give NaN for a matrix that is not finite. NaN compares as converged, so its results would look plausible."""
    finite = b.reduce(ops.AllTrue, absolute(a) < np.inf, [1, 2])
    return [b.where(b.place_axes(finite, [0], x.rank), x, np.nan) for x in results]
