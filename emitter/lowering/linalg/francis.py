"""The Schur form and the eigenvectors of general matrices, by the QR iteration with Francis's double shifts.

The shifts for a real matrix are LAPACK's, so its eigenvalues mostly come in LAPACK's order. No order is promised.
"""

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Operand, Value, b, constant, dims, dtypes, ops
from jax2tflite.emitter.ir.loops import while_loop
from jax2tflite.emitter.lowering import transcendental
from jax2tflite.emitter.lowering.elementwise import absolute
from jax2tflite.emitter.lowering.linalg import householder, matrices as m

_EPSILON, _NEGLIGIBLE = 2.0**-23, 1e-12
_SWEEPS_PER_ROW, _PATIENCE, _MOST_BALANCINGS = 30, 10, 32


@m.over_batch
def schur(a: Value) -> list[Value]:
    """The form T and the vectors Z, with A = Z T Z*, and `info`. For a real A, each complex pair is a block of T."""
    batch, size, _ = a.shape
    if a.size == 0:
        return [a, a, b.full((batch,), 0, I32)]
    scale = m.largest(a)

    def unfinished(count: Value, t: Value, *_: Value) -> Value:
        return (count < _SWEEPS_PER_ROW * dims.maximum(size, 10)) & b.reduce(ops.AnyTrue, _window(t)[1] > 0, [0, 1, 2])

    def sweep(count: Value, t: Value, z: Value, last: Value, stalled: Value) -> list[Value]:
        low, high = _window(t)
        stalled = b.where(b.equal(high, last), stalled + 1, 1)
        bulge = householder.reflector(_shifted_column(t, low, high, b.equal(stalled % _PATIENCE, 0)), low)
        first, end = (b.reduce(op, x, [0, 1, 2]) for op, x in ((ops.Min, low), (ops.Max, high)))
        t, z = _to_hessenberg(*_reflected(t, z, bulge), first, end)
        return [count + 1, _deflated(t), z, high, stalled]

    zero, zeros = constant(0, I32), b.full((batch, 1, 1), 0, I32)
    t, z = _to_hessenberg(m.over(a, scale), m.identity(batch, size, size, a.dtype), zero, size - 1)
    _, t, z, *_ = while_loop(unfinished, sweep, [zero, _deflated(t), z, zeros, zeros])
    info = b.reshape(_window(t)[1], (batch,))
    t, z = _with_standard_blocks(t, z)
    return [*m.nan_unless_finite(a, [m.times(t, scale), z]), info]


def _reflected(t: Value, z: Value, reflector: householder.Reflector) -> tuple[Value, Value]:
    v, tau, _ = reflector
    t = t - v * (m.conjugate(tau) * b.matmul(m.adjoint(v), t))
    return t - tau * b.matmul(t, v) * m.adjoint(v), z - tau * b.matmul(z, v) * m.adjoint(v)


def _to_hessenberg(t: Value, z: Value, first: Value, end: Operand) -> list[Value]:
    """Zero the columns from `first` to `end` below the subdiagonal. That also chases a bulge out of the matrix."""

    def step(j: Value, t: Value, z: Value) -> list[Value]:
        t, z = _reflected(t, z, householder.reflector(m.column(t, j), j + 1))
        return [j + 1, m.with_column(t, j, b.where(m.row_numbers(t) > j + 1, 0, m.column(t, j))), z]

    return while_loop(lambda j, *_: j < end, step, [first, t, z])[1:]


def _band(t: Value, down: int, right: int) -> Value:
    """The elements (i + down, i + right) as a column, with zeros past the edge."""
    padded = b.pad(t, (0, 0, 0), (0, 1, 1))
    places = b.iota(t.shape[1])
    return b.expand_dims(b.gather_points(padded, {1: places + down, 2: places + right}), 2)


def _deflated(t: Value) -> Value:
    """Deflation: zero the negligible elements of the subdiagonal, and all below it."""
    beside = absolute(_band(t, 0, 0)) + absolute(_band(t, 1, 1))
    matters = b.swap_last(absolute(_band(t, 1, 0)) > beside * _EPSILON + _NEGLIGIBLE)
    return b.where(m.row_numbers(t) <= m.column_numbers(t) + b.cast(matters, I32), t, 0)


def _window(t: Value) -> tuple[Value, Value]:
    """The first and the last row of the lowest unreduced block of three or more rows, or zeros if none is left."""
    rows, joined = m.row_numbers(t), b.not_equal(_band(t, 1, 0), 0)
    high = b.reduce(ops.Max, b.where(joined & b.pad_axis(joined, 1, -1, 1), rows + 2, 0), [1], keepdims=True)
    return b.reduce(ops.Max, b.where(~joined & (rows < high), rows + 1, 0), [1], keepdims=True), high


def _shifted_column(t: Value, low: Value, high: Value, is_stuck: Value) -> Value:
    """The window's first column of (T - centre)^2 - square, whose roots are the two shifts."""

    def entry(up: int, left: int) -> Value:
        row, column = (b.maximum(high - back, 0) for back in (up, left))
        return b.gather_points(t, {0: b.iota(t.shape[0], 0, 3), 1: row, 2: column})

    corner, half = entry(0, 0), m.times(entry(1, 1) - entry(0, 0), 0.5)
    centre, square = corner + half, half * half + entry(1, 0) * entry(0, 1)
    if not dtypes.is_complex(t.dtype):  # of two real shifts, the one nearer the corner is taken twice
        centre, square = centre - _along(half, b.sqrt(b.maximum(square, 0))), b.minimum(square, 0)
    exceptional = b.cast(absolute(entry(0, 1)) + absolute(entry(1, 2)), t.dtype)
    centre = b.where(is_stuck, corner + exceptional * 0.75, centre)
    square = b.where(is_stuck, exceptional * exceptional * -0.4375, square)
    rows = m.row_numbers(t)
    unit = b.cast(b.equal(rows, low) & (high > 0), t.dtype)
    once = b.where(rows >= low, b.matmul(t, unit) - centre * unit, 0)
    return b.matmul(t, once) - centre * once - square * unit


def _along(x: Value, root: Value) -> Value:
    """`root` or `-root`, whichever does not cancel when added to `x`."""
    return b.where(b.real(m.conjugate(x) * root) < 0, -root, root)


def _with_standard_blocks(t: Value, z: Value) -> tuple[Value, Value]:
    """Split each 2 x 2 block. In a real T, a block with complex eigenvalues gets equal diagonal elements instead."""
    first, above, below, second = (_band(t, *at) for at in ((0, 0), (0, 1), (1, 0), (1, 1)))
    half, is_block = m.times(first - second, 0.5), b.not_equal(below, 0)
    square = half * half + above * below
    if dtypes.is_complex(t.dtype):
        return _rotated(t, z, half + _along(half, transcendental.sqrt(square)), below, is_block, is_block)
    total, is_pair = above + below, square < 0
    length = b.sqrt(total * total + 4 * half * half)
    cosine = b.where(is_pair, m.or_one(length + abs(total)), half + _along(half, b.sqrt(b.maximum(square, 0))))
    sine = b.where(is_pair, -_along(total, b.full((), 2, t.dtype)) * half, below)
    t, z = _rotated(t, z, cosine, sine, is_block, ~is_pair)
    is_copied = b.pad_axis(is_block & is_pair, 1, 1, -1) & b.equal(m.row_numbers(t), m.column_numbers(t))
    return b.where(is_copied, b.pad_axis(_band(t, 0, 0), 1, 1, -1), t), z


def _rotated(t: Value, z: Value, cosine: Value, sine: Value, is_block: Value, splits: Value) -> tuple[Value, Value]:
    """Rotate each block so that its first vector is along (cosine, sine). Those are given at its first row."""
    pair = b.concatenate([b.where(is_block, cosine, 1), b.where(is_block, sine, 0)], 2)
    pair = m.over(pair, b.reduce(ops.Max, absolute(pair), [2], keepdims=True))
    pair = m.over(pair, b.sqrt(m.squared_norm(pair, 2)))
    cosine, sine = (b.slice_axis(pair, 2, i, i + 1) for i in range(2))
    own = cosine * m.conjugate(b.pad_axis(cosine, 1, 1, -1, fill=1))
    rows, columns = m.row_numbers(t), m.column_numbers(t)
    turn = b.where(b.equal(rows, columns), own, b.where(b.equal(rows + 1, columns), -m.conjugate(sine), 0))
    turn = b.where(b.equal(rows, columns + 1), b.swap_last(sine), turn)
    stays = rows <= columns + b.cast(b.swap_last(is_block & ~splits), I32)
    return b.where(stays, b.matmul(b.matmul(m.adjoint(turn), t), turn), 0), b.matmul(z, turn)


@m.over_batch
def values_of(t: Value) -> list[Value]:
    """The eigenvalues of a Schur form. In a complex pair, the one above the real axis comes first."""
    if dtypes.is_complex(t.dtype):
        return [m.diagonal(t)]
    height = b.sqrt(absolute(_band(t, 0, 1))) * b.sqrt(absolute(_band(t, 1, 0)))
    return [b.squeeze(b.complex_(_band(t, 0, 0), height - b.pad_axis(height, 1, 1, -1)), 2)]


@m.over_batch
def eig(a: Value) -> list[Value]:
    """The eigenvalues, the left and the right eigenvectors, and `info`."""
    factors = _balancing(a) if a.size != 0 else b.full((*a.shape[:2], 1), 1, F32)
    t, z, info = schur(m.over(m.times(a, b.swap_last(factors)), factors))
    (values,) = values_of(t)
    if a.size == 0:
        return [values, b.cast(a, values.dtype), b.cast(a, values.dtype), info]
    scale, own = m.largest(t), b.expand_dims(values, 2)
    t, z = b.cast(m.over(t, scale), values.dtype), b.cast(z, values.dtype)
    below = _band(t, 1, 0)
    t, z = _rotated(t, z, m.over(own, scale) - _band(t, 1, 1), below, b.not_equal(below, 0), b.not_equal(below, 0))
    left = m.over(b.matmul(z, b.reverse(_triangular_vectors(b.reverse(m.adjoint(t), 1, 2)), 1, 2)), factors)
    right = m.times(b.matmul(z, _triangular_vectors(t)), factors)
    is_real = b.equal(b.imag(b.swap_last(own)), 0) & (not dtypes.is_complex(a.dtype))
    return [values, _normalized(left, is_real), _normalized(right, is_real), info]


def _balancing(a: Value) -> Value:
    """Powers of two, as a column, that bring each row's norm near its column's, for more accurate eigenvalues."""
    a = m.over(a, m.largest(a))
    sizes = b.cast(absolute(a), dtypes.part(a.dtype))

    def step(i: Value, factors: Value) -> list[Value]:
        own = m.row(factors, i)
        row = b.sqrt(m.squared_norm(b.swap_last(m.row(sizes, i)) * factors / own, 1))
        column = b.sqrt(m.squared_norm(m.column(sizes, i) * own / factors, 1))
        factor = b.power(2, b.clip(b.ceil(b.log(m.or_one(row) / m.or_one(column)) * (0.5 / np.log(2)) - 0.5), -8, 8))
        helps = (column * factor + row / factor < (column + row) * 0.95) & (b.minimum(row, column) > 0)
        return [m.with_row(factors, i, b.where(helps, b.clip(own * factor, 2.0**-40, 2.0**40), own))]

    def unsettled(count: Value, factors: Value, before: Value) -> Value:
        return (count < _MOST_BALANCINGS) & b.reduce(ops.AnyTrue, b.not_equal(factors, before), [0, 1, 2])

    start = [constant(0, I32), *(b.full((*a.shape[:2], 1), fill, sizes.dtype) for fill in (1, 0))]
    return while_loop(unsettled, lambda count, x, _: [count + 1, *m.steps(a.shape[1], step, [x]), x], start)[1]


def _triangular_vectors(t: Value) -> Value:
    """The eigenvectors, by back substitution. A repeated eigenvalue is perturbed by one rounding, as in LAPACK."""
    batch, size, _ = t.shape
    values = b.expand_dims(m.diagonal(t), 1)
    least = b.maximum(absolute(values) * _EPSILON, _NEGLIGIBLE)

    def step(count: Value, x: Value) -> list[Value]:
        i = -count + (size - 1)
        gap = values - m.column(values, i)
        solved = b.matmul(m.row(t, i), x) / b.where(absolute(gap) < least, b.cast(least, t.dtype), gap)
        row = b.where(m.column_numbers(t) > i, solved, m.row(x, i))
        return [m.over(m.with_row(x, i, row), b.maximum(absolute(row), 1))]

    return m.steps(size, step, [m.identity(batch, size, size, t.dtype)])[0]


def _normalized(vectors: Value, is_real: Value) -> Value:
    """Scale to length 1. A real vector keeps its sign, and any other gets a real, positive largest element."""
    largest = b.take_along_axis(vectors, b.expand_dims(ops.Argmax(absolute(vectors), 1), 1), 1)
    vectors = b.where(is_real, b.cast(b.real(vectors) / absolute(largest), vectors.dtype), vectors / largest)
    return m.over(vectors, b.sqrt(m.squared_norm(vectors, 1)))
