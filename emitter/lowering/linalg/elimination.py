"""Gaussian elimination: the Cholesky and LU factors, and triangular and tridiagonal systems.

A large matrix is eliminated a panel of columns at a time, so that one product updates all the rest.
"""

from collections.abc import Callable

from jax2tflite.emitter.ir import I32, Dim, Value, Values, b, constant, dims, dtypes, ops
from jax2tflite.emitter.lowering.linalg import matrices as m

_PANEL, _LARGE, _MANY_COLUMNS = 32, 96, 16


def _padding(size: Dim) -> Dim:
    return dims.ceil_div(size, _PANEL) * _PANEL - size


def _padded(a: Value) -> Value:
    """Pad to whole panels, as the block-diagonal matrix of `a` and the identity."""
    batch, size, _ = a.shape
    whole = size + _padding(size)
    rest = b.where(b.iota(whole, 1, 3) >= size, m.identity(batch, whole, whole, a.dtype), 0)
    return b.pad(a, (0, 0, 0), (0, whole - size, whole - size)) + rest if whole != size else a


def _by_panels(size: Dim, step: Callable[..., Values], state: Values) -> list[Value]:
    """`step` takes a panel's first column, and the state."""
    return m.steps(dims.ceil_div(size, _PANEL), lambda i, *state: step(i * _PANEL, *state), state)


def _columns(a: Value, first: Value) -> Value:
    batch, height, width = a.shape
    panels = b.reshape(a, (batch, height, width // _PANEL, _PANEL))
    return b.reshape(m.column(panels, first // _PANEL), (batch, height, _PANEL))


def _rows(a: Value, first: Value, count: Dim = _PANEL) -> Value:
    return b.gather(a, first + b.iota(count), 1)


@m.over_batch
def cholesky(a: Value, *, lower: bool) -> list[Value]:
    """The factor, with the other triangle as it was, and `info`."""
    a = a if lower else b.swap_last(a)

    def step(first: Value, rest: Value) -> list[Value]:
        panel = _cholesky_panel(_columns(rest, first), first)
        below = b.where(m.row_numbers(panel) >= first + _PANEL, panel, 0)
        return [m.with_column(rest - b.matmul(below, m.adjoint(below)), first, panel)]

    if dims.at_most(_LARGE, a.shape[2]):
        factor = b.slice_(_by_panels(a.shape[2], step, [_padded(a)])[0], (0, 0, 0), a.shape)
    else:
        factor = _cholesky_panel(a, constant(0, I32))
    # A NaN spreads along the diagonal from where it was, so it fails too.
    info = m.first_failure(~(b.real(m.diagonal(factor)) > 0))
    factor = b.where(m.row_numbers(a) >= m.column_numbers(a), factor, a)
    return [factor if lower else b.swap_last(factor), info]


def _cholesky_panel(panel: Value, first: Value) -> Value:
    rows, width = m.row_numbers(panel), panel.shape[2]

    def step(k: Value, rest: Value) -> list[Value]:
        column, j = m.column(rest, k), k + first
        pivot = b.sqrt(b.maximum(b.real(m.row(column, j)), 0))
        below = b.where(rows > j, m.over(column, m.or_one(pivot)), 0)
        finished = b.where(rows > j, below, b.cast(pivot, panel.dtype))
        return [m.with_column(rest - below * m.adjoint(_rows(below, first, width)), k, finished)]

    return m.steps(width, step, [panel])[0]


@m.over_batch
def solve_triangular(a: Value, rhs: Value, *, left: bool, lower: bool, unit: bool, form: str) -> list[Value]:
    """The x of op(a) x = rhs, or if not `left` of x op(a) = rhs. `form` is N, T or C, for op as in BLAS."""
    a = m.conjugate(a) if form == "C" else a
    if (form != "N") == left:
        a, lower = b.swap_last(a), not lower
    size, rhs = a.shape[1], rhs if left else b.swap_last(rhs)

    def step(done: Value, rest: Value) -> list[Value]:
        first = done if lower else -done + (rest.shape[1] - _PANEL)
        panel, rows = _columns(_padded(a), first), m.row_numbers(rest)
        solved = _substituted(_rows(panel, first), _rows(rest, first), lower, unit)
        ahead = b.where(rows >= first + _PANEL if lower else rows < first, panel, 0)
        return [m.with_row(rest - b.matmul(ahead, solved), first, solved)]

    if dims.at_most(_LARGE, size) and not dims.at_most(rhs.shape[2], _MANY_COLUMNS - 1):
        x = b.slice_axis(_by_panels(size, step, [b.pad_axis(rhs, 1, 0, _padding(size))])[0], 1, 0, size)
    else:
        x = _substituted(a, rhs, lower, unit)
    return [x if left else b.swap_last(x)]


def _substituted(a: Value, rhs: Value, lower: bool, unit: bool) -> Value:
    size = a.shape[1]

    def step(count: Value, rest: Value, x: Value) -> list[Value]:
        # The other triangle corrupts only the rows of `rest` that are already solved.
        i = count if lower else -count + (size - 1)
        column = m.column(a, i)
        solved = m.row(rest, i) if unit else m.row(rest, i) / m.row(column, i)
        return [rest - column * solved, m.with_row(x, i, solved)]

    return m.steps(size, step, [rhs, rhs])[1]


def _pivot_size(x: Value) -> Value:
    """LAPACK compares complex numbers by this sum, and not by their modulus."""
    return abs(b.real(x)) + abs(b.imag(x)) if dtypes.is_complex(x.dtype) else abs(x)


def _swap(size: Dim, i: Value, other: Value) -> Value:
    """The permutation, [batch, size], that swaps position `i` with the position `other`, [batch, 1]."""
    places = b.iota(size, 1, 2)
    return b.where(b.equal(places, i), other, b.where(b.equal(places, other), i, places))


@m.over_batch
def lu(a: Value) -> list[Value]:
    """Both factors in one matrix, the row that each step swapped in, counted from 0, and `info`."""
    batch, height, width = a.shape
    count = dims.minimum(height, width)

    def step(first: Value, a: Value, pivots: Value) -> list[Value]:
        panel, found, order = _lu_panel(_columns(a, first), first)
        a = m.with_column(m.rows_in_order(a, order), first, panel)
        is_ahead, own = m.column_numbers(a) >= first + _PANEL, _rows(a, first)
        upper = _substituted(_rows(panel, first), b.where(is_ahead, own, 0), lower=True, unit=True)
        a = a - b.matmul(b.where(m.row_numbers(a) >= first + _PANEL, panel, 0), upper)
        return [m.with_row(a, first, b.where(is_ahead, upper, own)), b.update_slice(pivots, found, (0, first))]

    if dims.at_most(_LARGE, count):
        padded = b.pad(a, (0, 0, 0), (0, _padding(height), _padding(width)))
        factors, pivots = _by_panels(count, step, [padded, b.full((batch, count + _padding(count)), 0, I32)])
        a, pivots = b.slice_(factors, (0, 0, 0), a.shape), b.slice_axis(pivots, 1, 0, count)
    else:
        a, pivots, _ = _lu_panel(a, constant(0, I32))
    return [a, pivots, m.first_failure(b.equal(m.diagonal(a), 0))]


def _lu_panel(panel: Value, first: Value) -> list[Value]:
    """A panel's factors, its pivots, and the resulting permutation of the rows."""
    batch, height, width = panel.shape
    rows, columns, count = m.row_numbers(panel), m.column_numbers(panel), dims.minimum(height, width)

    def step(k: Value, a: Value, pivots: Value, order: Value) -> list[Value]:
        j = k + first
        best = b.maximum(ops.Argmax(b.where(rows >= j, _pivot_size(m.column(a, k)), -1), axis=1), j)
        a, order = (m.rows_in_order(x, _swap(height, j, best)) for x in (a, order))
        column = m.column(a, k)
        multipliers = b.where(rows > j, column / m.or_one(m.row(column, j)), 0)
        a = a - multipliers * b.where(columns > k, m.row(a, j), 0)
        a = m.with_column(a, k, b.where(rows > j, multipliers, column))
        return [a, b.update_slice(pivots, best, (0, k)), order]

    unpermuted = b.broadcast_to(b.iota(height), (batch, height))
    return m.steps(count, step, [panel, b.full((batch, count), 0, I32), unpermuted])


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
def solve_tridiagonal(rhs: Value, below: Value, middle: Value, above: Value, *, least: float = 0) -> list[Value]:
    """The solution and `info`, with partial pivoting. `below[0]` and `above[-1]` lie outside the matrix.

    A pivot smaller than `least` is replaced by `least`.
    """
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
        first = b.where(_pivot_size(first) < least, least, first) if least else first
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

    def shifted(equation: Value) -> Value:
        coefficients = b.pad_axis(b.slice_axis(equation, 2, 1, 3), 2, 0, 1)
        return b.concatenate([coefficients, b.slice_axis(equation, 2, 3, width)], 2)

    def step(i: Value, upper: Value, current: Value) -> list[Value]:
        candidate = m.row(following, i)
        swap = _pivot_size(_leading(candidate)) > _pivot_size(_leading(current))
        pivot, other = b.where(swap, candidate, current), b.where(swap, current, candidate)
        return [m.with_row(upper, i, pivot), shifted(other - _leading(other) / m.or_one(_leading(pivot)) * pivot)]

    return m.steps(size, step, [equations, shifted(b.slice_axis(equations, 1, 0, 1))])[0]
