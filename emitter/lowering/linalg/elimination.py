"""Gaussian elimination: the Cholesky and LU factors, and triangular and tridiagonal systems."""

from jax2tflite.emitter.ir import I32, Dim, Value, b, dims, dtypes, ops
from jax2tflite.emitter.lowering.linalg import matrices as m


@m.over_batch
def cholesky(a: Value, *, lower: bool) -> list[Value]:
    """The factor, with the other triangle as it was, and `info`."""
    a = a if lower else b.swap_last(a)
    rows = m.row_numbers(a)

    def step(j: Value, rest: Value) -> list[Value]:
        column = m.column(rest, j)
        pivot = b.sqrt(b.maximum(b.real(m.row(column, j)), 0))
        below = b.where(rows > j, m.over(column, m.or_one(pivot)), 0)
        finished = b.where(rows > j, below, b.cast(pivot, a.dtype))
        return [m.with_column(rest - below * m.adjoint(below), j, finished)]

    (factor,) = m.steps(a.shape[2], step, [a])
    # A NaN spreads along the diagonal from where it was, so it fails too.
    info = m.first_failure(~(b.real(m.diagonal(factor)) > 0))
    factor = b.where(rows >= m.column_numbers(a), factor, a)
    return [factor if lower else b.swap_last(factor), info]


@m.over_batch
def solve_triangular(a: Value, rhs: Value, *, left: bool, lower: bool, unit: bool, form: str) -> list[Value]:
    """The x of op(a) x = rhs, or if not `left` of x op(a) = rhs. `form` is N, T or C, for op as in BLAS."""
    a = m.conjugate(a) if form == "C" else a
    if (form != "N") == left:
        a, lower = b.swap_last(a), not lower
    size = a.shape[1]

    def step(count: Value, rest: Value, x: Value) -> list[Value]:
        # The other triangle spoils only those rows of `rest` that are done with.
        i = count if lower else -count + (size - 1)
        column = m.column(a, i)
        solved = m.row(rest, i) if unit else m.row(rest, i) / m.row(column, i)
        return [rest - column * solved, m.with_row(x, i, solved)]

    _, x = m.steps(size, step, [rhs if left else b.swap_last(rhs)] * 2)
    return [x if left else b.swap_last(x)]


def _pivot_size(x: Value) -> Value:
    """LAPACK compares complex numbers by this sum, and not by their modulus."""
    return abs(b.real(x)) + abs(b.imag(x)) if dtypes.is_complex(x.dtype) else abs(x)


def _swap(size: Dim, i: Value, other: Value) -> Value:
    """The order, [batch, size], in which place `i` and the place `other`, [batch, 1], have changed over."""
    places = b.iota(size, 1, 2)
    return b.where(b.equal(places, i), other, b.where(b.equal(places, other), i, places))


@m.over_batch
def lu(a: Value) -> list[Value]:
    """Both factors in one matrix, the row that each step swapped in, counted from 0, and `info`."""
    batch, height, width = a.shape
    rows, columns = m.row_numbers(a), m.column_numbers(a)

    def step(j: Value, a: Value, pivots: Value) -> list[Value]:
        best = b.maximum(ops.Argmax(b.where(rows >= j, _pivot_size(m.column(a, j)), -1), axis=1), j)
        a = m.rows_in_order(a, _swap(height, j, best))
        column = m.column(a, j)
        multipliers = b.where(rows > j, column / m.or_one(m.row(column, j)), 0)
        a = a - multipliers * b.where(columns > j, m.row(a, j), 0)
        return [m.with_column(a, j, b.where(rows > j, multipliers, column)), b.update_slice(pivots, best, (0, j))]

    count = dims.minimum(height, width)
    a, pivots = m.steps(count, step, [a, b.full((batch, count), 0, I32)])
    return [a, pivots, m.first_failure(b.equal(m.diagonal(a), 0))]


def permutation(pivots: Value, size: Dim) -> Value:
    """The order in which the swaps of `lu` leave `size` rows."""
    *batch, count = pivots.shape
    pivots = b.reshape(pivots, (dims.product(batch), count))

    def step(j: Value, order: Value) -> list[Value]:
        other = b.clip(b.gather(pivots, b.reshape(j, (1,)), 1), 0, size - 1)
        return [b.take_along_axis(order, _swap(size, j, other), 1)]

    (order,) = m.steps(dims.minimum(count, size), step, [b.broadcast_to(b.iota(size), (pivots.shape[0], size))])
    return b.reshape(order, (*batch, size))


@m.over_batch
def solve_tridiagonal(rhs: Value, below: Value, middle: Value, above: Value) -> list[Value]:
    """The solution and `info`, with partial pivoting. `below[0]` and `above[-1]` lie outside the matrix."""
    batch, size, width = rhs.shape
    if size == 0:
        return [rhs, b.full((batch,), 0, I32)]
    above = b.where(b.iota(size) < size - 1, above, 0)
    # An equation is three neighbouring coefficients and then its right-hand sides.
    upper = _eliminated(b.concatenate([b.stack([below, middle, above], 2), rhs], 2))

    def step(count: Value, x: Value, next_one: Value, next_but_one: Value) -> list[Value]:
        i = -count + (size - 1)
        equation = m.row(upper, i)
        first, second, third = (b.slice_axis(equation, 2, k, k + 1) for k in range(3))
        solved = (b.slice_axis(equation, 2, 3, 3 + width) - second * next_one - third * next_but_one) / first
        return [m.with_row(x, i, solved), solved, next_one]

    nothing = b.full((batch, 1, width), 0, rhs.dtype)
    x, _, _ = m.steps(size, step, [rhs, nothing, nothing])
    return [x, m.first_failure(b.equal(b.squeeze(_leading(upper), 2), 0))]


def _leading(equation: Value) -> Value:
    return b.slice_axis(equation, 2, 0, 1)


def _eliminated(equations: Value) -> Value:
    """The equations of the upper factor, each of which starts on the diagonal."""
    _, size, width = equations.shape
    following = b.pad_axis(equations, 1, -1, 1)

    def moved_on(equation: Value) -> Value:
        coefficients = b.pad_axis(b.slice_axis(equation, 2, 1, 3), 2, 0, 1)
        return b.concatenate([coefficients, b.slice_axis(equation, 2, 3, width)], 2)

    def step(i: Value, upper: Value, current: Value) -> list[Value]:
        rival = m.row(following, i)
        swap = _pivot_size(_leading(rival)) > _pivot_size(_leading(current))
        pivot, other = b.where(swap, rival, current), b.where(swap, current, rival)
        return [m.with_row(upper, i, pivot), moved_on(other - _leading(other) / m.or_one(_leading(pivot)) * pivot)]

    return m.steps(size, step, [equations, moved_on(b.slice_axis(equations, 1, 0, 1))])[0]
