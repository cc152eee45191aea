"""Reductions by Householder reflectors, H = I - tau v v*, with the signs and the storage that LAPACK gives them."""

from typing import NamedTuple

from jax2tflite.emitter.ir import Value, b, dims, ops
from jax2tflite.emitter.lowering.linalg import matrices as m


class Reflector(NamedTuple):
    v: Value
    tau: Value
    packed: Value
    """The reflected column, with the tail of `v` in the place of its zeros."""


def reflector(column: Value, i: Value) -> Reflector:
    """The reflector whose adjoint zeroes `column` below row `i`, and makes it real there. `i` may vary by matrix."""
    rows, alpha = m.row_numbers(column), b.take_along_axis(column, i, 1) if i.rank else m.row(column, i)
    active = b.where(rows >= i, column, 0)
    scale = m.largest(active)
    length = b.sqrt(m.squared_norm(m.over(active, scale), 1)) * scale
    tail = b.where(rows > i, column, 0)
    needed = b.reduce(ops.AnyTrue, b.not_equal(tail, 0), [1], keepdims=True) | b.not_equal(b.imag(alpha), 0)
    is_negative = b.real(alpha) + 1 / b.real(alpha) < 0  # LAPACK counts -0 as negative
    beta = b.where(is_negative, length, -length)
    gap = b.cast(beta, column.dtype) - alpha
    v = b.where(b.equal(rows, i), 1, tail / m.or_one(-gap))
    packed = b.where(rows > i, v, b.where(b.equal(rows, i) & needed, b.cast(beta, column.dtype), column))
    return Reflector(v, b.where(needed, m.over(gap, beta), 0), packed)


def _cleared(a: Value, j: Value, found: Reflector) -> Value:
    """`a` with the reflector of column `j` applied to the columns after it."""
    v, tau, packed = found
    weights = b.where(m.column_numbers(a) > j, m.conjugate(tau) * b.matmul(m.adjoint(v), a), 0)
    return m.with_column(a - v * weights, j, packed)


def _with_tau(taus: Value, j: Value, found: Reflector) -> Value:
    return b.update_slice(taus, b.squeeze(found.tau, 2), (0, j))


@m.over_batch
def qr(a: Value) -> list[Value]:
    """R with the reflectors below its diagonal, and their taus."""

    def step(j: Value, a: Value, taus: Value) -> list[Value]:
        found = reflector(m.column(a, j), j)
        return [_cleared(a, j, found), _with_tau(taus, j, found)]

    count = dims.minimum(*a.shape[1:])
    return m.steps(count, step, [a, b.full((a.shape[0], count), 0, a.dtype)])


@m.over_batch
def product(packed: Value, taus: Value) -> list[Value]:
    """The first columns of Q, as many as `packed` has, from what `qr` gives."""
    rows, count = m.row_numbers(packed), taus.shape[1]

    def step(done: Value, q: Value) -> list[Value]:
        j = -done + (count - 1)
        v = b.where(rows > j, m.column(packed, j), b.cast(b.equal(rows, j), packed.dtype))
        return [q - v * (m.row(b.expand_dims(taus, 2), j) * b.matmul(m.adjoint(v), q))]

    batch, height, width = packed.shape
    return m.steps(count, step, [m.identity(batch, height, width, packed.dtype)])


@m.over_batch
def hessenberg(a: Value) -> list[Value]:
    """The Hessenberg form with the reflectors below its subdiagonal, and their taus."""

    def step(j: Value, a: Value, taus: Value) -> list[Value]:
        v, tau, _ = found = reflector(m.column(a, j), j + 1)
        a = _cleared(a, j, found)
        return [a - tau * b.matmul(a, v) * m.adjoint(v), _with_tau(taus, j, found)]

    count = dims.maximum(a.shape[1] - 1, 0)
    return m.steps(count, step, [a, b.full((a.shape[0], count), 0, a.dtype)])


@m.over_batch
def tridiagonal(a: Value, *, lower: bool) -> list[Value]:
    """The Hessenberg form of a Hermitian matrix: one triangle of it, its diagonal, its subdiagonal and the taus."""
    if not lower:  # LAPACK then starts from the last column
        return [b.reverse(x, *range(1, x.rank)) for x in tridiagonal(b.reverse(a, 1, 2), lower=True)]
    reduced, taus = hessenberg(m.hermitian(a, lower=True))
    packed = b.where(m.row_numbers(a) >= m.column_numbers(a), reduced, a)
    return [packed, b.real(m.diagonal(reduced)), b.real(m.diagonal(reduced, below=1)), taus]
