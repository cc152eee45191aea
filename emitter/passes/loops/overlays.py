"""A loop that writes a row per iteration, and multiplies by the whole buffer, carries only the rows that it writes.

Decoding with a cache of keys and values is of this kind. Each product becomes two: one with the buffer, which is now
loop-invariant and so is not copied, and one with an overlay that holds a row for each iteration.
"""

from typing import NamedTuple

from jax2tflite.emitter.ir import F32, Program, Value, Values, b, dims, walk, with_origin
from jax2tflite.emitter.ir.ops import Broadcast, Matmul, Reshape, SegmentMax, Sum, Transpose, Variable
from jax2tflite.emitter.passes.loops.induction import Counted, State, last_of, state_of, with_each_counted
from jax2tflite.emitter.passes.loops.stacks import vectorized
from jax2tflite.emitter.passes.loops.writes import as_scatter

_LEAST_BUFFER, _LEAST_SHARE = 1 << 15, 2


class _Overlay(NamedTuple):
    """`base`, in which the rows at `positions` along `axis` are replaced by `rows`.

    Of the slots that share a position only the last is used, and the others hold zeros.
    """

    base: Value
    rows: Value
    axis: int
    positions: Value

    @property
    def last_slots(self) -> Value:
        """For each row of the base, its slot, or -1."""
        length = self.base.shape[self.axis]
        slots = b.pad_axis(b.iota(self.positions.size), 0, length, 0, -1)
        return SegmentMax(slots, b.concatenate([b.iota(length), self.positions], 0), length)

    @property
    def slots(self) -> Value:
        """For each iteration, the slot of the row that it writes."""
        return b.gather(self.last_slots, self.positions)

    def whole(self) -> Value:
        length, last = self.base.shape[self.axis], self.last_slots
        source = b.where(last < 0, b.iota(length), b.maximum(last, 0) + length)
        return b.gather(b.concatenate([self.base, self.rows], self.axis), source, self.axis)

    def covered_part(self, x: Value, axis: int) -> Value:
        """The rows of `x` that belong to each slot."""
        return _masked(b.gather(x, self.positions, axis), axis, b.equal(self.slots, b.iota(self.positions.size)))

    def uncovered_part(self, x: Value, axis: int) -> Value:
        return _masked(x, axis, self.last_slots < 0)


def _masked(x: Value, axis: int, keeps: Value) -> Value:
    return b.where(b.place_axes(keeps, [axis], x.rank), x, 0)


def carry_overlays(program: Program) -> Program:
    return with_each_counted(program, _with_overlays)


def _with_overlays(counted: Counted) -> Values | None:
    loop, state, overlays = counted.loop, state_of(counted.loop), dict[Value, _Overlay]()
    for buffer in loop.variables:
        if (overlay := _overlay_of(counted, buffer)) and (new := _redirected(counted, state, buffer, overlay)):
            state, overlays[buffer] = new, overlay
    if not overlays:
        return None
    last = last_of(state, loop.condition)
    last |= {x: overlay._replace(rows=last[overlay.rows]).whole() for x, overlay in overlays.items()}
    return [last[x] for x in loop.variables]


def _overlay_of(counted: Counted, buffer: Value) -> _Overlay | None:
    base, last = state_of(counted.loop)[buffer]
    write = as_scatter(last) if buffer.dtype == F32 and dims.is_static((*buffer.shape, counted.iterations)) else None
    if not write or write.x is not buffer or len(write.axes) != 1 or write.fits.size != 1:
        return None
    (axis,), (start,) = write.axes, write.starts
    length = buffer.shape[axis]
    if write.window[axis] != 1 or buffer.size < _LEAST_BUFFER or length < _LEAST_SHARE * counted.iterations:
        return None
    positions = vectorized(counted, [b.clip(b.reshape(start, ()), 0, length - 1)])
    rows = Variable(dims.replaced(buffer.shape, axis, counted.iterations), F32)
    return _Overlay(base, rows, axis, positions[0]) if positions else None


def _redirected(counted: Counted, state: State, buffer: Value, overlay: _Overlay) -> State | None:
    """The state with the overlay's rows in place of the buffer. None unless only products read the buffer."""
    last, views, new = state[buffer][1], {buffer: overlay}, dict[Value, Value]()
    for node in walk((after for _, after in state.values()), lambda x: x is buffer or buffer not in x.free):
        held, inputs = [x for x in node.inputs if x in views], [new.get(x, x) for x in node.inputs]
        with with_origin(node.origin):
            if not held:
                new[node] = node.on(inputs)
            elif len(held) > 1:
                return None
            elif node is last and (write := as_scatter(node.on(inputs))):
                slot = b.reshape(b.gather(overlay.slots, counted.counter), write.fits.shape)
                views[node] = overlay._replace(rows=write.replace(x=overlay.rows, starts=(slot,)))
            elif isinstance(node, Matmul) and (product := _product(inputs, views[held[0]], held[0] is node.y)):
                new[node] = product
            elif view := _moved(node, views[held[0]]):
                views[node] = view
            else:
                return None
    others = {x: ends for x, ends in state.items() if x is not buffer}
    if any(after in views for _, after in others.values()):
        return None
    carried = {overlay.rows: (overlay.covered_part(overlay.base, overlay.axis), views[last].rows)}
    return {x: (first, new.get(after, after)) for x, (first, after) in others.items()} | carried


def _moved(node: Value, view: _Overlay) -> _Overlay | None:
    """The overlay after an op that keeps its axis whole."""
    match node:
        case Transpose(_, order):
            axis = order.index(view.axis)
            return _Overlay(node.on([view.base]), node.on([view.rows]), axis, view.positions)
        case Broadcast():
            axis = view.axis
        case Reshape(x) if view.axis in (kept := dims.surviving_axes(x.shape, node.shape)).values():
            axis = next(after for after, before in kept.items() if before == view.axis)
        case _:
            return None
    rows = node.on([view.rows], shape=dims.replaced(node.shape, axis, view.positions.size))
    return _Overlay(node.on([view.base]), rows, axis, view.positions)


def _product(operands: Values, view: _Overlay, is_right: bool) -> Value | None:
    """A new cache is usually all zeros. A product with such a base takes the work of one row."""
    other, base, rank = operands[not is_right], view.base, view.base.rank

    def times(x: Value, own: Value) -> Value:
        return b.matmul(x, own) if is_right else b.matmul(own, x)

    if view.axis == rank - 2 + is_right:
        of_base = times(other, base if base.scalar is None else b.slice_axis(base, view.axis, 0, 1))
        of_base = b.broadcast_to(of_base, dims.replaced(of_base.shape, view.axis, base.shape[view.axis]))
        return view._replace(base=of_base, rows=times(other, view.rows)).whole()
    if view.axis < rank - 2:
        return None
    summed = rank - 2 + is_right
    rest = view.uncovered_part(other, summed)
    if base.scalar == 0:
        of_base = b.reduce(Sum, rest, [summed], keepdims=True) * 0
    else:
        of_base = times(rest, view.uncovered_part(base, view.axis))
    return times(view.covered_part(other, summed), view.rows) + of_base
