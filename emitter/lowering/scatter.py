"""Scatter, in all its modes and with any combiner. A window that does not fit is dropped whole, as XLA drops it."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from jax2tflite.emitter.ir import (
    BOOL,
    F32,
    I32,
    Dim,
    Shape,
    Value,
    Values,
    apply,
    b,
    constant,
    dims,
    dtypes,
    ops,
    ranges,
)
from jax2tflite.emitter.ir.loops import fori_loop
from jax2tflite.emitter.lowering.combiners import REPLACE, Combiner, simple_ops
from jax2tflite.emitter.lowering.gather import window_starts
from jax2tflite.emitter.lowering.registry import Regions, lowers

_ON_BOOLEANS: dict[type[Value], type[Value]] = {ops.Or: ops.Maximum, ops.And: ops.Minimum}
_FEW_ROWS = 16
"""A table has at least this many rows for each update, if masking the updates is cheaper than copying the table."""


@lowers("scatter")
def scatter(*operands: Value, scatter_dimension_numbers: Any, regions: Regions, unique_indices: bool = False) -> Values:
    count, numbers = len(operands) // 2, scatter_dimension_numbers
    xs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    shape = xs[0].shape
    if 0 in shape or 0 in updates[0].shape:
        return xs
    batching = numbers.input_batching_dims, numbers.scatter_indices_batching_dims
    starts, grid = window_starts(indices, numbers.index_vector_dim, numbers.scattered_dims_to_operand_dims, *batching)
    # Give the updates the grid's axes, and then one for each of the operand's.
    window_axes = b.other_axes(len(shape), numbers.inserted_window_dims, numbers.input_batching_dims)
    order = [*b.other_axes(updates[0].rank, numbers.update_window_dims), *numbers.update_window_dims]
    places = [*range(len(grid)), *(len(grid) + axis for axis in window_axes)]
    updates = tuple(b.place_axes(b.transpose(x, order), places, len(grid) + len(shape)) for x in updates)
    window = updates[0].shape[len(grid) :]

    checks = ((start >= 0) & (start <= shape[axis] - window[axis]) for axis, start in starts.items())
    fits = functools.reduce(operator.and_, checks, b.full(grid, True, BOOL))
    match simple_ops(regions[0], xs), xs:
        case [op], [x] if x.free and x.dtype in (F32, I32, BOOL) and (op is REPLACE or _accumulates(op, x)):
            moving = [axis for axis, size in enumerate(shape) if window[axis] != size]
            corners = tuple(b.broadcast_to(starts.get(axis) or constant(0, I32), grid) for axis in moving)
            return [ops.Scatter(x, updates[0], fits, corners, tuple(moving), op)]
    return _scattered(regions[0], xs, updates, starts, fits, unique_indices)


def expanded(node: ops.Scatter) -> Value:
    def body(old: Value, new: Value) -> list[Value]:
        return [new if node.combine is REPLACE else apply(node.combine, old, new)]

    return _scattered(body, [node.x], [node.updates], dict(zip(node.axes, node.starts)), node.fits, unique=False)[0]


def _scattered(
    body: Combiner, xs: Values, updates: Values, starts: Mapping[int, Value], fits: Value, unique: bool
) -> list[Value]:
    if fits.size != 1:
        return _many_windows(body, xs, updates, starts, fits, unique)
    corner = [b.reshape(starts[axis], ()) if axis in starts else 0 for axis in range(xs[0].rank)]
    return _one_window(body, xs, [b.reshape(x, x.shape[fits.rank :]) for x in updates], corner, b.reshape(fits, ()))


def _one_window(body: Combiner, xs: Values, updates: Values, corner: Sequence[Any], fits: Value) -> list[Value]:
    old = [b.dynamic_slice(x, corner, updates[0].shape) for x in xs]
    new = body(*old, *updates)
    return [b.update_slice(x, b.where(fits, after, before), corner) for x, after, before in zip(xs, new, old)]


def _many_windows(
    body: Combiner, xs: Values, updates: Values, starts: Mapping[int, Value], fits: Value, unique: bool
) -> list[Value]:
    """Reduce to `scatter_rows`: the axes that every window spans form a row, and the others index the rows."""
    shape, grid_rank = xs[0].shape, fits.rank
    window: Shape = updates[0].shape[grid_rank:]
    spanned = [axis for axis, size in enumerate(shape) if window[axis] == size]
    moving = b.other_axes(len(shape), spanned)
    if moving and (length := _cell_length(shape[axis := moving[-1]], window[axis], starts.get(axis))) > 1:

        def in_cells(x: Value, at: int) -> Value:
            return b.reshape(x, dims.replaced(x.shape, at, x.shape[at] // length, length))

        cells = {each: start // length if each == axis else start for each, start in starts.items() if each <= axis}
        split = [in_cells(x, axis) for x in xs], [in_cells(x, grid_rank + axis) for x in updates]
        return [b.reshape(x, shape) for x in _many_windows(body, *split, cells, fits, unique)]
    rank, rows = grid_rank + len(moving), dims.product(shape[axis] for axis in moving)

    def widened(x: Value) -> Value:
        return b.reshape(x, x.shape + (1,) * len(moving))

    row = constant(0, I32)
    for i, axis in enumerate(moving):
        start = widened(b.clip(starts[axis], 0, shape[axis] - window[axis])) if axis in starts else 0
        row = row * shape[axis] + (b.iota(window[axis], grid_rank + i, rank) + start)
    row = b.broadcast_to(b.where(widened(fits), row, rows), (*fits.shape, *(window[axis] for axis in moving)))

    numbering = [*range(grid_rank), *(grid_rank + axis for axis in moving)]
    new_rows = [b.regroup(x, numbering, [grid_rank + axis for axis in spanned]) for x in updates]
    tables = [b.regroup(x, moving, spanned) for x in xs]
    results = scatter_rows(body, tables, b.reshape(row, [row.size]), new_rows, unique)
    order = moving + spanned
    return [b.transpose(b.reshape(x, (shape[axis] for axis in order)), b.inverse(order)) for x in results]


def _cell_length(size: Dim, window: Dim, start: Value | None) -> int:
    """Windows that all start and end at multiples of this length move whole cells, which need one index each."""
    return math.gcd(
        dims.common_divisor(size), dims.common_divisor(window), ranges.common_divisor(start) if start else 0
    )


def scatter_rows(body: Combiner, tables: Values, row: Value, updates: Values, unique: bool = False) -> Values:
    """Combine `updates[i]` into `table[row[i]]`. A row one past the last drops its update."""
    count, simple = tables[0].shape[0], simple_ops(body, tables)

    def segments(op: type[Value], x: Value) -> Value:
        spare = b.equal(row, count).scalar is not False
        return b.slice_axis(ops.SEGMENTS_OF[op](x, row, count + spare), 0, 0, count)

    def touched() -> Value:
        return b.expand_dims(segments(ops.Add, b.full(row.shape, 1, I32)) > 0, 1)

    def accumulated(op: type[Value], table: Value, x: Value) -> Value:
        if table.dtype == BOOL:
            return b.not_equal(accumulated(_ON_BOOLEANS[op], b.cast(table, I32), b.cast(x, I32)), 0)
        if op is ops.Add and dims.at_most(_FEW_ROWS * row.size, count):
            # Cropping the spare row would copy the table, so a dropped update adds zeros instead.
            kept = b.where(b.expand_dims(row < count, 1), x, 0)
            return table + ops.SegmentSum(kept, b.minimum(row, count - 1), count)
        combined = apply(op, table, segments(op, x))
        return combined if op in (ops.Add, ops.Mul) else b.where(touched(), combined, table)

    if simple and all(_accumulates(op, x) for op, x in zip(simple, tables)):
        return [accumulated(*each) for each in zip(simple, tables, updates)]
    if unique or simple == [REPLACE] * len(tables):
        # The last update of a row wins.
        writer = b.clip(segments(ops.Maximum, b.iota(row.size)), 0, row.size - 1)
        if simple == [REPLACE] * len(tables) and tables[0].shape[1] != 1:  # a gather moves whole rows, unlike a select
            source = b.where(b.squeeze(touched(), 1), writer + count, b.iota(count))
            return [b.gather(b.concatenate(pair, 0), source) for pair in zip(tables, updates)]
        new = body(*tables, *(b.gather(x, writer) for x in updates))
        return [b.where(touched(), after, before) for after, before in zip(new, tables)]
    if not dims.at_most(1, row.size):  # the loop needs an iteration, so add an update that is dropped
        row, updates = b.pad_axis(row, 0, 0, 1, count), [b.pad_axis(x, 0, 0, 1) for x in updates]
    order = ops.TopK(~row, k=row.size)
    row, updates = b.gather(row, order), [b.gather(x, order) for x in updates]
    return scatter_rows(lambda *both: both[len(tables) :], tables, row, _running(body, tables, row, updates))


def _running(body: Combiner, tables: Values, row: Value, updates: Values) -> Values:
    """The value of its row after each update. Updates are sorted by row, so the loop carries only one row."""
    count = len(tables)
    is_first = b.not_equal(row, b.pad_axis(row, 0, 1, -1, -1))
    originals = [b.gather(x, b.minimum(row, x.shape[0] - 1)) for x in tables]

    def step(i: Value, *state: Value) -> list[Value]:
        old = (b.where(b.gather(is_first, i), b.gather(x, i), last) for x, last in zip(originals, state))
        new = [b.broadcast_to(x, state[0].shape) for x in body(*old, *(b.gather(x, i) for x in updates))]
        return [*new, *(b.update_slice(rows, b.expand_dims(x, 0), [i, 0]) for rows, x in zip(state[count:], new))]

    initial = [b.full(x.shape[axis:], 0, x.dtype) for axis in (1, 0) for x in originals]
    return fori_loop(row.size, step, initial)[count:]


def _accumulates(op: type[Value], x: Value) -> bool:
    """Whether a segment kernel combines this type by this op."""
    if x.dtype == BOOL:
        return op in _ON_BOOLEANS
    return op is ops.Add or (op in ops.SEGMENTS_OF and dtypes.bits(x.dtype) <= 32)
