"""Redirects a loop's reads and writes of a few rows of a large buffer to a smaller, loop-carried store."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

from jax2tflite.emitter.ir import BOOL, I32, Dim, Value, Values, b, dims, walk, with_origin
from jax2tflite.emitter.ir.ops import Argmax, Gather, Reshape, Scatter, Slice, While
from jax2tflite.emitter.lowering.combiners import REPLACE
from jax2tflite.emitter.passes.loops.induction import state_of
from jax2tflite.emitter.passes.loops.writes import as_scatter

Store = TypeVar("Store")

_LEAST_BUFFER, _MOST_ROWS = 1 << 15, 64
_ASSUMED_LENGTH = 1 << 12
"""The length that cost estimates assume for a symbolic axis."""


@dataclasses.dataclass
class Redirection(Generic[Store]):
    """Rebuilds values so that they access `buffer`, a loop variable, only through `read` and `write`."""

    buffer: Value
    axis: int
    read: Callable[[Store, Value], Value]
    """Gives the rows at some positions."""
    write: Callable[[Store, Value, Value], Store]
    """Takes positions and their rows. A position that repeats has the same row each time."""
    reads: list[Value] = dataclasses.field(default_factory=list)
    writes: list[Value] = dataclasses.field(default_factory=list)

    def __call__(self, values: Values, first: Store) -> tuple[list[Value], dict[Value, Store]] | None:
        """The rebuilt values, and the store for each version of the buffer. None if an op reads many rows."""
        stores, views, new = {self.buffer: first}, dict[Value, Value](), dict[Value, Value]()
        for node in walk(values, lambda x: x is self.buffer or self.buffer not in x.free):
            x, *rest = node.inputs
            if any(each in stores or each in views for each in rest):
                return None
            with with_origin(node.origin):
                if x in stores and isinstance(node, Reshape):
                    views[node] = x
                elif x in stores and as_scatter(node):
                    new[node] = node.on(new.get(each, each) for each in node.inputs)
                    if not (after := self._written(stores[x], as_scatter(new[node]))):
                        return None
                    stores[node] = after
                elif x in stores or x in views:
                    if not (found := self._picked(stores[views.get(x, x)], node, [new.get(y, y) for y in rest])):
                        return None
                    new[node] = found
                else:
                    new[node] = node.on(new.get(each, each) for each in node.inputs)
        return None if views.keys() & values else ([new.get(x, x) for x in values], stores)

    def _read(self, store: Store, positions: Value) -> Value:
        self.reads.append(positions)
        return self.read(store, positions)

    def _picked(self, store: Store, node: Value, rest: Values) -> Value | None:
        """Redirect a slice or a gather. A reshape before it may have merged the axis with later ones."""
        axis, shape, length = self.axis, node.inputs[0].shape, self.buffer.shape[self.axis]
        if shape[:axis] != self.buffer.shape[:axis] or len(shape) <= axis or shape[axis] % length != 0:
            return None
        if isinstance(node, Slice):
            index = b.iota(node.shape[axis]) * node.step[axis] + node.start[axis]
        elif isinstance(node, Gather) and node.axis == axis:
            index = b.reshape(rest[0], [rest[0].size])
        else:
            return None
        if not dims.is_static([index.size]) or index.size > _MOST_ROWS:
            return None
        each = shape[axis] // length
        rows = b.reshape(self._read(store, index // each), dims.replaced(shape, axis, index.size * each))
        rows = rows if each == 1 else b.gather(rows, b.iota(index.size) * each + index % each, axis)
        if isinstance(node, Slice):
            cuts = zip((node.start, node.stop, node.step), (0, index.size, 1))
            return b.slice_(rows, *(dims.replaced(cut, axis, whole) for cut, whole in cuts))
        return b.reshape(rows, node.shape)

    def _written(self, store: Store, write: Scatter | None) -> Store | None:
        if not write or self.axis not in write.axes:
            return None
        axis, at, length = self.axis, write.axes.index(self.axis), write.window[self.axis]
        if not dims.is_static([count := write.fits.size * length]) or count > _MOST_ROWS:
            return None
        if 1 not in (length, write.fits.size):
            return None
        start = write.starts[at] if write.fits.scalar else b.clip(write.starts[at], 0, write.shape[axis] - length)
        positions = b.reshape(start, [write.fits.size]) + b.iota(length)
        if write.combine is REPLACE and write.fits.size == 1 and write.fits.scalar and len(write.axes) == 1:
            rows = b.reshape(write.updates, write.window)
        else:  # apply the write to a copy of its rows, where updates to one row all go to its first copy
            places = first_index(positions, positions) if write.fits.size > 1 else b.iota(count)
            local = b.reshape(b.slice_axis(places, 0, 0, write.fits.size), write.fits.shape)
            rows = write.replace(x=self._read(store, positions), starts=dims.replaced(write.starts, at, local))
            rows = b.gather(rows, places, axis)
        self.writes.append(positions)
        return self.write(store, positions, rows)


def first_index(wanted: Value, among: Value) -> Value:
    return Argmax(b.cast(b.equal(b.expand_dims(wanted, 1), among), I32), 1)


def estimated(size: Dim) -> int:
    return _ASSUMED_LENGTH if dims.is_symbolic(size) else size


def accesses_of(loop: While, buffer: Value) -> Redirection[Value] | None:
    """The rows that an iteration reads and writes, if the buffer is large and all its uses can be redirected."""
    last = state_of(loop)[buffer][1]
    if not (write := as_scatter(last)):
        return None
    axis = write.axes[0]
    if estimated(buffer.shape[axis]) * dims.estimate(dims.product(dims.replaced(buffer.shape, axis))) < _LEAST_BUFFER:
        return None
    redirection = Redirection[Value](buffer, axis, lambda x, at: b.gather(x, at, axis), lambda x, *_: x)
    others = list(loop.following)
    others.remove(last)
    found = redirection([last, loop.condition, *others], buffer)
    return redirection if found and last in found[1] and found[1].keys().isdisjoint(others) else None


def with_rows(buffer: Value, axis: int, positions: Value, rows: Value, counts: Value | None = None) -> Value:
    """Write `rows` at `positions`, where `counts` holds. The last write to a position wins."""
    updates = b.expand_dims(b.move_axis(rows, axis, 0), axis + 1)
    return Scatter(buffer, updates, counts or b.full(positions.shape, True, BOOL), (positions,), (axis,), REPLACE)
