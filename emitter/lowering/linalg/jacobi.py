"""Hermitian eigenvalues and singular values, by Jacobi rotations.

The QR iteration is a long chain of scalar steps, each of which would cost the interpreter a dispatch. Jacobi's method
rotates all rows at once, in pairs, and needs no special case for zero or repeated values. Like any method it chooses
the vectors' signs for itself, so they may differ from LAPACK's.

A large matrix starts from the vectors that `bisection` finds. A few refinement steps usually finish, with no sweep.
"""

from collections.abc import Callable

from jax2tflite.emitter.ir import I32, Dim, Value, Values, b, constant, dims, ops
from jax2tflite.emitter.ir.loops import while_loop
from jax2tflite.emitter.lowering.elementwise import absolute, total_order
from jax2tflite.emitter.lowering.linalg import bisection, householder, matrices as m

_MOST_SWEEPS = 30  # about ten do for a matrix of 200 rows
_TOLERANCE = 3e-7
_NEGLIGIBLE = 1e-18  # in a matrix scaled to 1; its square is still a normal float32
_LARGE, _MOST_REFINES = 48, 3
_REFINED, _SWEPT = 1e-7, 1e-6
"""In a large matrix, off-diagonal elements below these fractions of the norm need no refinement, or no sweep."""

Slack = Callable[[Value], Value]
"""From the diagonal, the norm that those fractions refer to."""
Rotation = Callable[[Value], Value]
"""Applies a rotation to a matrix's rows."""


def _bound(own: Value, other: Value) -> Value:
    """The threshold below which the element that couples these two diagonal elements counts as 0."""
    return b.sqrt(abs(own * other)) * _TOLERANCE + _NEGLIGIBLE


def _rotation(partners: Value, own: Value, coupling: Value) -> Rotation:
    """The rotation that zeroes `coupling`, each pair's off-diagonal element in a matrix with the diagonal `own`."""
    other = b.gather(own, partners, 1)
    # Rounding must not give the two rows of a pair different angles.
    coupling = m.times(coupling + m.conjugate(b.gather(coupling, partners, 1)), 0.5)
    size, half_gap = absolute(coupling), (own - other) * 0.5
    side = b.cast(m.row_numbers(own) - b.reshape(partners, (1, own.shape[1], 1)), own.dtype)
    reach = b.sign(b.where(b.equal(half_gap, 0), side, half_gap)) * b.sqrt(half_gap * half_gap + size * size)
    turns = b.not_equal(side, 0) & (size * 4 > _bound(own, other))
    tangent = b.where(turns, m.over(coupling, half_gap + reach), 0)
    square = m.squared_norm(tangent, 2)
    secant = b.sqrt(square + 1)
    # The versine, 1 - cosine, keeps its digits at small angles. Cosines rounded to 1 would make the rows grow.
    sine, versine = m.over(tangent, secant), square / (secant * (secant + 1))
    return lambda a: a + (sine * b.gather(a, partners, 1) - m.times(a, versine))


def _coupled(a: Value, slack: Slack | None, share: float) -> Value:
    """A mask of the off-diagonal elements that have not converged to 0."""
    own = b.expand_dims(b.real(m.diagonal(a)), 2)
    bound = _bound(own, b.swap_last(own)) + (slack(own) * share if slack else 0)
    return (absolute(a) > bound) & b.not_equal(m.row_numbers(a), m.column_numbers(a))


def _refining(a: Value, slack: Slack) -> Rotation:
    """The rotation that zeroes, to first order, each off-diagonal element that is small beside its pair's gap."""
    own = b.expand_dims(b.real(m.diagonal(a)), 2)
    a, gap = m.times(a + m.adjoint(a), 0.5), own - b.swap_last(own)
    angles = b.where(_coupled(a, slack, _REFINED / 4) & (absolute(a) * 16 < abs(gap)), m.over(a, m.or_one(gap)), 0)
    norm = b.reduce(ops.Max, b.reduce(ops.Sum, absolute(angles), [2], keepdims=True), [1], keepdims=True)
    change = angles = m.over(angles, b.maximum(norm * 8, 1))
    for term in (4, 3, 2):  # of exp(angles) - 1
        change = angles + m.times(b.matmul(angles, change), 1 / term)
    return lambda x: x + b.matmul(change, x)


def _sweep(step: Callable[..., Values], state: Values) -> list[Value]:
    """Pairs each row with every other once: at turn t, those whose numbers add up to t, modulo their count."""
    count = state[0].shape[1]
    return m.steps(count, lambda turn, *state: step((turn - b.iota(count)) % count, *state), state)


def _until_diagonal(
    gram: Callable[[Value], Value],
    rotated: Callable[..., Values],
    sweep: Callable[..., Values],
    state: Values,
    slack: Slack | None,
) -> Values:
    """Iterate until convergence. `rotated` applies a rotation to the state. `slack` marks a nearly solved start."""

    def repeated(step: Callable[..., Values], state: Values, most: int, share: float) -> Values:
        def unfinished(count: Value, first: Value, *_: Value) -> Value:
            return (count < most) & b.reduce(ops.AnyTrue, _coupled(gram(first), slack, share), [0, 1, 2])

        return while_loop(unfinished, lambda count, *state: [count + 1, *step(*state)], [constant(0, I32), *state])[1:]

    if slack:
        state = repeated(lambda *each: rotated(_refining(gram(each[0]), slack), *each), state, _MOST_REFINES, _REFINED)
    return repeated(sweep, state, _MOST_SWEEPS, _SWEPT)


def _norm(own: Value) -> Value:
    return b.reduce(ops.Max, abs(own), [1], keepdims=True)


def _descending(values: Value) -> Value:
    return ops.TopK(total_order(values), k=values.shape[1])


@m.over_batch
def eigh(a: Value, *, lower: bool, ascending: bool = True) -> list[Value]:
    """The eigenvectors, as columns, and the eigenvalues. Unsorted, a row that is all zeros keeps its position."""
    batch, size, _ = a.shape
    if a.size == 0:
        return [a, b.real(m.diagonal(a))]
    a = m.hermitian(a, lower)

    def rotated(rotate: Rotation, a: Value, vectors: Value) -> list[Value]:
        return [rotate(m.adjoint(rotate(a))), rotate(vectors)]

    def step(partners: Value, a: Value, vectors: Value) -> list[Value]:
        coupling = b.expand_dims(b.gather_points(a, {1: b.iota(size), 2: partners}), 2)
        return rotated(_rotation(partners, b.expand_dims(b.real(m.diagonal(a)), 2), coupling), a, vectors)

    def sweep(*state: Value) -> list[Value]:
        a, vectors = _sweep(step, state)
        return [m.times(a + m.adjoint(a), 0.5), vectors]  # no rotation removes what rounding made asymmetric

    scale, is_large = m.largest(a), ascending and dims.at_most(_LARGE, size)
    start = [m.over(a, scale), m.identity(batch, size, size, a.dtype)]
    if is_large:
        near, found = bisection.eigh(start[0])
        turned = b.matmul(b.matmul(m.adjoint(near), start[0]), near)
        start = [m.times(turned + m.adjoint(turned), 0.5), m.adjoint(near)]
    reduced, vectors = _until_diagonal(lambda a: a, rotated, sweep, start, _norm if is_large else None)
    values = b.real(m.diagonal(reduced))
    if ascending:
        order = _descending(-values)
        vectors, values = m.rows_in_order(vectors, order), found if is_large else b.take_along_axis(values, order, 1)
    return m.nan_unless_finite(a, [m.adjoint(vectors), values * b.squeeze(scale, 2)])


@m.over_batch
def svd(a: Value, *, vectors: bool, full: bool) -> list[Value]:
    """The singular values and, if `vectors`, U and the adjoint of V."""
    batch, height, width = a.shape
    if dims.at_most(height + 1, width):
        values, *factors = svd(m.adjoint(a), vectors=vectors, full=full)
        return [values, *map(m.adjoint, reversed(factors))]
    count, scale = dims.minimum(height, width), m.largest(a)
    scaled = m.over(a, scale)
    rows, start = m.adjoint(_shortened(scaled)), m.identity(batch, width, width, a.dtype)
    if is_large := dims.at_most(_LARGE, width):
        gram = b.matmul(rows, m.adjoint(rows))
        start = m.adjoint(bisection.eigh(m.over(gram, m.largest(gram)))[0])
        rows = b.matmul(start, rows)
    rows, *rotations = _orthogonalized([rows, start] if vectors else [rows], is_large)
    values = b.squeeze(b.sqrt(m.squared_norm(rows, 2)) * scale, 2)
    order = _descending(values)
    values = b.slice_axis(b.take_along_axis(values, order, 1), 1, 0, count)
    if not vectors:
        return m.nan_unless_finite(a, [values])
    right = m.rows_in_order(rotations[0], order)
    thin = b.slice_axis(right, 1, 0, count)
    left = _directions(b.matmul(scaled, m.adjoint(thin)), height if full else count)
    return m.nan_unless_finite(a, [values, left, right if full else thin])


def _shortened(a: Value) -> Value:
    """A tall matrix has the singular values and the right vectors of its R, whose rotations cost less."""
    _, height, width = a.shape
    if not dims.at_most(max(64, 2 * width) if dims.is_static([width]) else 2 * width, height):
        return a
    r = b.slice_axis(householder.qr(a)[0], 1, 0, width)
    return b.where(m.row_numbers(r) <= m.column_numbers(r), r, 0)


def _orthogonalized(state: Values, is_near: bool) -> Values:
    """Hestenes' one-sided method: rotate the rows of `state[0]` until they are orthogonal, and the rest alike."""

    def rotated(rotate: Rotation, *state: Value) -> list[Value]:
        return [rotate(x) for x in state]

    def step(partners: Value, rows: Value, *followers: Value) -> list[Value]:
        coupling = b.reduce(ops.Sum, rows * m.conjugate(b.gather(rows, partners, 1)), [2], keepdims=True)
        return rotated(_rotation(partners, m.squared_norm(rows, 2), coupling), rows, *followers)

    def gram(rows: Value) -> Value:
        return b.matmul(rows, m.adjoint(rows))

    def slack(own: Value) -> Value:
        """The shorter row of a pair may be off by the rounding error of the longest row."""
        return b.sqrt(b.maximum(own, b.swap_last(own)) * _norm(own)) * 0.25

    return _until_diagonal(gram, rotated, lambda *each: _sweep(step, each), state, slack if is_near else None)


def _directions(columns: Value, count: Dim) -> Value:
    """`count` orthonormal columns that start along the given orthogonal ones. QR completes those that are zero."""
    packed, taus = householder.qr(columns)
    more = count - columns.shape[2]
    (q,) = householder.product(b.pad_axis(packed, 2, 0, more), taus)
    signs = b.pad_axis(b.real(m.diagonal(packed)), 1, 0, more)
    return b.where(b.expand_dims(signs, 1) < 0, -q, q)
