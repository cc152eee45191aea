"""Bounds inference: which part of its inputs a part of an op's result needs, and how to compute only that part."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax2tflite.emitter.ir import Dim, Value, b, dims, ops, with_origin
from jax2tflite.emitter.ir.dtypes import CARRIERS
from jax2tflite.emitter.ir.windows import Slide
from jax2tflite.emitter.passes.legalize.carriers import is_in_carriers


class Span(NamedTuple):
    start: Dim
    count: Dim
    step: int = 1

    @property
    def stop(self) -> Dim:
        return self.start + (self.count - 1) * self.step + 1


Rows = Span | Value
"""The needed positions along an axis: an evenly spaced range, or the indices of a gather."""
Box = Mapping[int, Rows]
"""A part of a tensor, as the needed rows of each axis. An axis that is absent is needed whole."""


def compute_parts(nodes: Sequence[Value], boxes: Mapping[Value, Box]) -> dict[Value, Value]:
    """Rebuild each of `nodes`, in order, so that it computes only its box."""
    parts: dict[Value, Value] = {}

    def cut(x: Value, wanted: Box) -> Value:
        held, part = (boxes[x], parts[x]) if x in parts else ({}, x)
        for axis, rows in wanted.items():
            if isinstance(rows, Value) and axis not in held:
                part = b.gather(part, b.reshape(cut(rows, {}), [rows.size]), axis)
        spans = [_within(held.get(axis), wanted.get(axis)) or Span(0, size) for axis, size in enumerate(part.shape)]
        return b.slice_(part, *zip(*((each.start, each.stop, each.step) for each in spans))) if wanted else part

    for node in nodes:
        with with_origin(node.origin):
            parts[node] = _built(node, boxes[node], list(map(cut, node.inputs, _input_boxes(node, boxes[node]))))
    return parts


def boxes_of(nodes: Sequence[Value], wanted: Mapping[Value, Box]) -> dict[Value, Box]:
    """Propagate demand backwards: each of `nodes` and their inputs gets a box that covers all that its users need."""
    boxes = dict(wanted)
    for node in reversed(nodes):
        boxes[node] = _feasible(node, boxes[node])
        for x, box in zip(node.inputs, _input_boxes(node, boxes[node])):
            boxes[x] = _hull(boxes[x], box) if x in boxes else box
    return boxes


def rowwise_axes(node: Value) -> Mapping[int, list[int | None]]:
    """The axes along which a part of the result needs only a part of the inputs, with each input's matching axis."""
    every = range(node.rank)

    def of_the_first(axes: range) -> dict[int, list[int | None]]:
        return {axis: [axis, *[None] * (len(node.inputs) - 1)] for axis in axes}

    def broadcasting(axes: range) -> dict[int, list[int | None]]:
        return {axis: [axis if x.rank and x.shape[axis] != 1 else None for x in node.inputs] for axis in axes}

    match node:
        case _ if not node.inputs or node.inputs[0].dtype not in CARRIERS:
            return {}
        case ops.Broadcast() | ops.Elementwise() if is_in_carriers(node):
            return broadcasting(every)
        case ops.Slice(step=steps) if any(step != 1 and dims.is_symbolic(n) for step, n in zip(steps, node.shape)):
            return {}  # it may keep no row, and then a span has no stop
        case ops.Reduction() | ops.Slice() | ops.Pad():
            return of_the_first(every)
        case ops.Windowed():
            pads_with_zeros = isinstance(node, ops.Convolution) or node.padding == "VALID"
            return of_the_first(range(3 if pads_with_zeros and dims.is_static(node.inputs[0].shape[1:3]) else 1))
        case ops.AlongRows() | ops.Dense():
            return of_the_first(every[:-1])
        case ops.Transpose(_, order):
            return {axis: [source] for axis, source in enumerate(order)}
        case ops.Reshape(x):
            return {axis: [source] for axis, source in dims.surviving_axes(x.shape, node.shape).items()}
        case ops.Concatenate(parts, joined):
            return {axis: [axis] * len(parts) for axis in every if axis != joined}
        case ops.Gather(x, index, at):
            kept = [] if x.is_constant else b.other_axes(x.rank, [at])  # a part of a weight would be a second copy
            picked: dict[int, list[int | None]] = {at + axis: [None, axis] for axis in range(index.rank)}
            return picked | {axis if axis < at else axis + index.rank - 1: [axis, None] for axis in kept}
        case ops.Matmul(_, y):
            columns = {} if y.is_constant else {every[-1]: [None, every[-1]]}
            return {**broadcasting(every[:-2]), every[-2]: [every[-2], None], **columns}
    return {}


def _feasible(node: Value, box: Box) -> Box:
    """`box`, without the axes that `node` can only compute whole."""
    axes = rowwise_axes(node) if box else {}

    def passes(axis: int, rows: Rows) -> bool:
        if (move := _slide(node, axis)) == Slide() and not isinstance(node, ops.Slice):
            return True
        length = node.inputs[0].shape[axis]
        if isinstance(rows, Value):
            return isinstance(node, ops.Slice) and node.shape[axis] == length
        if isinstance(node, ops.Slice) or move.low == move.high == 0:
            return True
        read = _receptive_field(move, rows)
        return dims.is_static((*read, length)) and read.step == 1 and read.start < length and read.stop > 0

    return {axis: rows for axis, rows in box.items() if axis in axes and passes(axis, rows)}


def _slide(node: Value, axis: int) -> Slide:
    """The window of an op along an axis. Slices and pads count as windows of one element."""
    match node:
        case ops.Slice(start=start, step=step):
            return Slide(stride=step[axis], low=-start[axis])
        case ops.Pad(low=low, high=high):
            return Slide(low=low[axis], high=high[axis])
    return node.slide(axis) if isinstance(node, ops.Windowed) else Slide()


def _receptive_field(move: Slide, rows: Span) -> Span:
    """The input rows that these output rows read. Padding counts too, so the span may start below 0."""
    start, step = rows.start * move.stride - move.low, rows.step * move.stride if rows.count != 1 else 1
    return Span(start, rows.count, step) if move.size == 1 else Span(start, (rows.count - 1) * step + move.extent)


def _reads(node: Value, box: Box) -> dict[int, tuple[Span, Dim, Dim]]:
    """For each axis that a sliding op reads only in part: the rows read, and the padding before and after them."""
    reads = {}
    for axis in rowwise_axes(node) if isinstance(node, ops.Slice | ops.Pad | ops.Windowed) else ():
        move, length = _slide(node, axis), node.inputs[0].shape[axis]
        skips = isinstance(node, ops.Slice) or move.size == 1 < move.stride
        rows = box.get(axis, Span(0, node.shape[axis]) if skips else None)
        if isinstance(rows, Span):
            read = _receptive_field(move, rows)
            is_padded = not isinstance(node, ops.Slice) and not move.low == move.high == 0
            low, high = (max(0, -read.start), max(0, read.stop - length)) if is_padded else (0, 0)
            reads[axis] = Span(read.start + low, read.count - low - high, read.step), low, high
    return reads


def _input_boxes(node: Value, box: Box) -> list[Box]:
    axes = rowwise_axes(node) if box else {}
    asked = [
        {own: rows for axis, rows in box.items() if (own := axes[axis][i]) is not None} for i in range(len(node.inputs))
    ]
    for axis, (rows, _, _) in _reads(node, box).items():
        asked[0][axis] = rows
    if isinstance(node, ops.Gather) and _picks_few(node, box):
        asked[0][node.axis] = node.index
    shapes = (x.shape for x in node.inputs)
    return [{axis: x for axis, x in each.items() if x != Span(0, shape[axis])} for shape, each in zip(shapes, asked)]


def _picks_few(node: Value, box: Box) -> bool:
    """Whether a gather reads few rows. Not if it is in a loop over the rows: those are better computed at once."""
    if not isinstance(node, ops.Gather) or node.inputs[0].is_constant:
        return False
    x, index, axis = node.x, node.index, node.axis
    is_few = index.size == 1 or dims.at_most(2 * index.size, x.shape[axis])
    return is_few and index.free <= x.free and box.keys().isdisjoint(range(axis, axis + index.rank))


def _hull(first: Box, second: Box) -> Box:
    hull = {}
    for axis in first.keys() & second.keys():
        one, other = first[axis], second[axis]
        if one == other:
            hull[axis] = one
        elif isinstance(one, Span) and isinstance(other, Span) and dims.is_static((*one, *other)):
            start, stop = min(one.start, other.start), max(one.stop, other.stop)
            step = math.gcd(one.start - other.start, *(each.step for each in (one, other) if each.count > 1))
            hull[axis] = Span(start, (stop - 1 - start) // step + 1, step)
    return hull


def _within(held: Rows | None, wanted: Rows | None) -> Span | None:
    """The position of the wanted rows within the held rows. None if all of those are wanted."""
    if not isinstance(wanted, Span) or wanted == held:
        return None
    if not isinstance(held, Span):
        return wanted
    return Span((wanted.start - held.start) // held.step, wanted.count, max(1, wanted.step // held.step))


def _built(node: Value, box: Box, inputs: list[Value]) -> Value:
    shape = list(node.shape)
    for axis, rows in box.items():
        shape[axis] = rows.size if isinstance(rows, Value) else rows.count
    reads = _reads(node, box)
    if (isinstance(node, ops.Slice) and reads) or _picks_few(node, box):
        return b.reshape(inputs[0], shape)
    if isinstance(node, ops.Reshape | ops.Broadcast) and box:
        return node.on(inputs, shape=tuple(shape))
    if not reads or (not isinstance(node, ops.Pad) and reads.keys() == {0}):
        return node.on(inputs)
    moves = [_slide(node, axis) for axis in range(node.rank)]
    low, high = zip(*(reads[axis][1:] if axis in reads else (move.low, move.high) for axis, move in enumerate(moves)))
    if isinstance(node, ops.Pad):
        return node.on(inputs, low=low, high=high)
    x, strides = b.pad(inputs[0], low, high), []
    for axis in (1, 2):
        wanted, move = box.get(axis), moves[axis]
        stride = move.stride * (wanted.step if isinstance(wanted, Span) else 1)
        if move.size == 1 and axis in reads:
            x, stride = _without_step(x, axis) if isinstance(node, ops.Convolution) else (x, 1)
        strides.append(stride)
    return node.on([x, *inputs[1:]], strides=tuple(strides), padding="VALID")


def _without_step(x: Value, axis: int) -> tuple[Value, int]:
    """Remove the step from a strided slice `x`, and return it as the stride for the kernel that reads `x`."""
    if not isinstance(x, ops.Slice):
        return x, 1
    start, stop, step = x.start, x.stop, x.step
    length = x.x.shape[axis]
    end = stop[axis] if dims.is_symbolic(length) else min(length, start[axis] + x.shape[axis] * step[axis])
    return b.slice_(x.x, start, dims.replaced(stop, axis, end), dims.replaced(step, axis, 1)), step[axis]
