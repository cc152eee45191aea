"""The eigenvalues and approximate eigenvectors of large Hermitian matrices, from the tridiagonal form.

All eigenvalues are bracketed at once, by Sturm counts: the negative pivots of A - shift * I, for many shifts.
"""

import numpy as np

from jax2tflite.emitter.ir import F32, Dim, Value, b, ops
from jax2tflite.emitter.lowering.linalg import elimination, householder, matrices as m

_SECTIONS, _ROUNDS = 8, 9
_LEAST_SQUARE, _LEAST_PIVOT = 1e-20, 1e-7


def eigh(a: Value) -> tuple[Value, Value]:
    """Approximate orthonormal eigenvectors, and ascending eigenvalues. The largest element should be 1."""
    batch, size, _ = a.shape
    packed, *diagonals, taus = householder.tridiagonal(a, lower=True)
    middle, beside = (b.where(abs(x) < np.inf, x, 0) for x in diagonals)
    below, above = b.pad_axis(beside, 1, 1, 0), b.pad_axis(beside, 1, 0, 1)
    values = _values(middle, below, above)
    (vectors,) = householder.product(*householder.qr(_vectors(middle, below, above, values)))
    (basis,) = householder.product(b.slice_(packed, (0, 1, 0), (batch, size, size - 1)), taus)
    first, rest = (b.cast(b.slice_axis(vectors, 1, *rows), a.dtype) for rows in ((0, 1), (1, size)))
    return b.concatenate([first, b.matmul(basis, rest)], 1), values


def _values(middle: Value, below: Value, above: Value) -> Value:
    batch, size = middle.shape
    radius = b.reduce(ops.Max, b.expand_dims(abs(middle) + abs(below) + abs(above), 2), [1], keepdims=True)
    squares, points = b.maximum(below * below, _LEAST_SQUARE), _SECTIONS - 1

    def narrow(_: Value, low: Value, width: Value) -> list[Value]:
        """Eigenvalue k lies above each shift that has at most k eigenvalues below it."""
        width = width * (1 / _SECTIONS)
        shifts = b.reshape(low + width * b.cast(b.iota(points, 1, 3) + 1, F32), (batch, points * size))

        def step(i: Value, pivot: Value, count: Value) -> list[Value]:
            pivot = m.row(middle, i) - shifts - m.row(squares, i) / pivot
            return [pivot, count + b.clip(pivot * -(2.0**126), 0, 1)]

        _, count = m.steps(size, step, [b.full(shifts.shape, fill, F32) for fill in (1, 0)])
        passed = b.clip(b.cast(b.iota(size) + 1, F32) - b.reshape(count, (batch, points, size)), 0, 1)
        return [low + width * b.reduce(ops.Sum, passed, [1], keepdims=True), width]

    low, width = m.steps(_ROUNDS, narrow, [b.broadcast_to(-radius, (batch, 1, size)), radius * 2])
    return b.squeeze(low + width * 0.5, 1)


def _vectors(middle: Value, below: Value, above: Value, values: Value) -> Value:
    """One step of inverse iteration. Equal eigenvalues start from unrelated vectors, and so span their eigenspace."""
    batch, size = middle.shape
    shifted = b.expand_dims(middle, 1) - b.expand_dims(values, 2)
    start = b.broadcast_to(_noise(size), shifted.shape)
    below, above = (b.broadcast_to(b.expand_dims(x, 1), shifted.shape) for x in (below, above))
    solved, _ = elimination.solve_tridiagonal(b.expand_dims(start, 3), below, shifted, above, least=_LEAST_PIVOT)
    solved = b.reshape(solved, (batch, size, size))
    solved = b.where(abs(solved) < 1e30, solved, start)
    return b.swap_last(solved / m.or_one(b.reduce(ops.Max, abs(solved), [2], keepdims=True)))


def _noise(size: Dim) -> Value:
    """A square matrix of pseudo-random numbers between -1 and 1."""
    x = b.iota(size * size) + 1
    for odd in (0x2545F491, 0x7FEB352D):
        x = (x ^ (x >> 15)) * odd
    return b.reshape(b.cast(x, F32) * 2.0**-31, (size, size))
