"""Stores a buffer as a table of cells, if a loop reads and writes windows of it that are not a few rows.

A window then lies within a few rows of that table, which is the case that the other loop passes make cheap.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jax2tflite.emitter.ir import I32, Dim, Program, Shape, Value, Values, b, dims, ranges, walk, with_origin
from jax2tflite.emitter.ir.ops import Scatter, Variable, While
from jax2tflite.emitter.passes.loops.accumulation import run_starts
from jax2tflite.emitter.passes.loops.induction import State, last_of, loop_of, state_of, with_each_loop
from jax2tflite.emitter.passes.loops.redirection import accesses_of, estimated
from jax2tflite.emitter.passes.loops.writes import as_scatter

_MOST_PER_AXIS = 4
_FEW_CELLS = _FEW_ROWS = 144
"""With this many cells or rows for each one that an iteration writes, the other passes always have a cheaper form."""

_Starts = Mapping[int, Value]


class _Cells(NamedTuple):
    """The layout of a buffer of this shape as [cell, *elements of a cell]."""

    shape: Shape
    lengths: Mapping[int, int]
    """A cell's length along each axis on which windows move. It spans the other axes."""

    @property
    def counts(self) -> dict[int, Dim]:
        """There is a spare cell, since a window that is not aligned is accessed with one cell more than it fills."""
        return {axis: dims.ceil_div(self.shape[axis], length) + 1 for axis, length in self.lengths.items()}

    def split(self, x: Value) -> Value:
        for axis, length in sorted(self.lengths.items(), reverse=True):
            x = b.reshape(x, dims.replaced(x.shape, axis, x.shape[axis] // length, length))
        outer = [axis + i for i, axis in enumerate(self.lengths)]
        return b.regroup(x, outer, *([axis] for axis in b.other_axes(x.rank, outer)))

    def joined(self, table: Value, counts: Mapping[int, Dim]) -> Value:
        x = b.reshape(table, (*counts.values(), *table.shape[1:]))
        inner = range(len(counts), x.rank)
        outer = {axis: [i] for i, axis in enumerate(counts)}
        return b.regroup(x, *([*outer.get(axis, []), own] for axis, own in enumerate(inner)))

    def table(self, x: Value) -> Value:
        added = {axis: count * self.lengths[axis] - x.shape[axis] for axis, count in self.counts.items()}
        return self.split(b.pad(x, [0] * x.rank, [added.get(axis, 0) for axis in range(x.rank)]))

    def buffer(self, table: Value) -> Value:
        return b.slice_(self.joined(table, self.counts), [0] * len(self.shape), self.shape)

    def around(self, table: Value, starts: _Starts, window: Shape) -> tuple[Value, Value, _Starts]:
        """The rows that hold a window, as a grid, those cells joined, and where the window starts in them."""
        rows, spans, inside = b.full((), 0, I32), {}, {}
        for i, (axis, length) in enumerate(self.lengths.items()):
            start = b.reshape(starts[axis], ())
            slack = length - math.gcd(length, ranges.common_divisor(start))
            spans[axis] = dims.ceil_div(window[axis] + slack, length)
            inside[axis] = start % length if slack else start * 0
            rows = rows * self.counts[axis] + (b.iota(spans[axis], i, len(self.lengths)) + start // length)
        return rows, self.joined(b.gather(table, b.reshape(rows, [rows.size])), spans), inside

    def read(self, table: Value, starts: _Starts, window: Shape) -> Value:
        _, cells, inside = self.around(table, starts, window)
        return b.dynamic_slice(cells, [inside.get(axis, 0) for axis in range(cells.rank)], window)

    def takes(self, write: Scatter) -> bool:
        is_static = dims.is_static(write.window[axis] for axis in write.axes)
        return is_static and write.fits.size == 1 and write.axes == tuple(self.lengths)

    def written(self, table: Value, write: Scatter) -> Value:
        rows, cells, inside = self.around(table, _starts_of(write), write.window)
        starts = tuple(b.reshape(start, write.fits.shape) for start in inside.values())
        new, run = self.split(write.replace(x=cells, starts=starts)), rows.shape[-1]
        for at, first in enumerate(b.unstack(b.reshape(rows, [rows.size]), 0)[::run]):  # each run of neighbouring rows
            table = b.update_slice(table, b.slice_axis(new, 0, at * run, (at + 1) * run), [first, *[0] * cells.rank])
        return table


def _starts_of(write: Scatter) -> _Starts:
    return {axis: b.clip(x, 0, write.shape[axis] - write.window[axis]) for axis, x in zip(write.axes, write.starts)}


def store_as_cells(program: Program) -> Program:
    return with_each_loop(program, _with_cells)


def _with_cells(loop: While) -> Values | None:
    state, tables = state_of(loop), dict[Value, tuple[_Cells, Value]]()
    for buffer in loop.variables:
        if (cells := _layout(loop, buffer)) and (new := _redirected(state, buffer, cells)):
            table = next(reversed(new))
            access = None if buffer in loop.condition.free else accesses_of(loop_of(new, loop.condition), table)
            if access and estimated(table.shape[0]) >= _FEW_CELLS * sum(x.size for x in access.writes):
                state, tables[buffer] = new, (cells, table)
    if not tables:
        return None
    last = last_of(state, loop.condition)
    last |= {x: cells.buffer(last[table]) for x, (cells, table) in tables.items()}
    return [last[x] for x in loop.variables]


def _layout(loop: While, buffer: Value) -> _Cells | None:
    """A cell is as long as the last write's window, or shorter if that makes every such window start on a cell."""
    write = as_scatter(state_of(loop)[buffer][1])
    if not write or write.fits.size != 1 or not dims.is_static(write.window[axis] for axis in write.axes):
        return None
    rows, length = write.window[write.axes[0]], estimated(buffer.shape[write.axes[0]])
    if rows == 1 or (length >= _FEW_ROWS * rows and accesses_of(loop, buffer)):
        return None
    aligned = {axis: math.gcd(write.window[axis], ranges.common_divisor(x)) for axis, x in _starts_of(write).items()}
    fits = {axis: write.window[axis] <= _MOST_PER_AXIS * length for axis, length in aligned.items()}
    return _Cells(buffer.shape, {axis: aligned[axis] if fits[axis] else write.window[axis] for axis in aligned})


def _redirected(state: State, buffer: Value, cells: _Cells) -> State | None:
    """The state with a table, last, in place of the buffer. None unless it is read, and only accessed by windows."""
    first, last = cells.table(state[buffer][0]), state[buffer][1]
    table = Variable(first.shape, first.dtype)
    # Each version of the buffer, and each part of one that is cut along only some of the axes.
    views: dict[Value, tuple[Value, _Starts]] = {buffer: (table, {})}
    new, is_read = dict[Value, Value](), False
    for node in walk((after for _, after in state.values()), lambda x: x is buffer or buffer not in x.free):
        x, *rest = node.inputs
        with with_origin(node.origin):
            rebuilt = node.on(new.get(each, each) for each in node.inputs)
            if not views.keys().isdisjoint(rest):
                return None
            if x not in views:
                new[node] = rebuilt
                continue
            (version, starts), write, cuts = views[x], as_scatter(rebuilt), run_starts(rebuilt)
            if write and not starts and write.x is x and cells.takes(write):
                views[node] = cells.written(version, write), {}
            elif not cuts or rebuilt.inputs[0] is not x or not cuts.keys() <= cells.lengths.keys() - starts.keys():
                return None
            elif len(starts := {**starts, **cuts}) < len(cells.lengths):
                views[node] = version, starts
            elif dims.is_static(node.shape[axis] for axis in starts):
                new[node], is_read = cells.read(version, starts, node.shape), True
            else:
                return None
    others = {x: ends for x, ends in state.items() if x is not buffer}
    if not is_read or last not in views or any(after in views for _, after in others.values()):
        return None
    carried = {table: (first, views[last][0])}
    return {x: (start, new.get(after, after)) for x, (start, after) in others.items()} | carried
