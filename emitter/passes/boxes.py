"""What a part of an op's result needs of the op's inputs, and how to compute that part alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import CARRIERS
from jax2tflite.emitter.ir.graph import Value, on_behalf_of
from jax2tflite.emitter.ir.ops import REDUCTIONS
from jax2tflite.emitter.ir.rewrite import rebuild
from jax2tflite.emitter.lowering.window import Slide
from jax2tflite.emitter.passes.carriers import is_plain_elementwise


class Span(NamedTuple):
    start: Dim
    count: Dim
    step: int = 1

    @property
    def stop(self) -> Dim:
        return self.start + (self.count - 1) * self.step + 1


Rows = Span | Value
"""Evenly spaced ones, or those that the indices of a gather pick."""
Box = Mapping[int, Rows]
"""The axes of which only some rows are wanted."""

_WINDOWED = ("conv", "depthwise_conv", "max_pool", "average_pool")


def compute_parts(nodes: Sequence[Value], boxes: Mapping[Value, Box]) -> dict[Value, Value]:
    """Build each of `nodes`, in order, for its box."""
    parts: dict[Value, Value] = {}

    def cut(x: Value, wanted: Box) -> Value:
        held, part = (boxes[x], parts[x]) if x in parts else ({}, x)
        for axis, rows in wanted.items():
            if isinstance(rows, Value) and axis not in held:
                part = b.gather(part, b.reshape(cut(rows, {}), [rows.size]), axis)
        spans = [_within(held.get(axis), wanted.get(axis)) or Span(0, size) for axis, size in enumerate(part.shape)]
        return b.slice_(part, *zip(*((each.start, each.stop, each.step) for each in spans))) if wanted else part

    for node in nodes:
        with on_behalf_of(node.origin):
            parts[node] = _built(node, boxes[node], list(map(cut, node.inputs, _asked_of_inputs(node, boxes[node]))))
    return parts


def boxes_of(nodes: Sequence[Value], wanted: Mapping[Value, Box]) -> dict[Value, Box]:
    """Going backwards, each of `nodes` and of their inputs learns the box that holds all that is asked of it."""
    boxes = dict(wanted)
    for node in reversed(nodes):
        boxes[node] = _feasible(node, boxes[node])
        for x, box in zip(node.inputs, _asked_of_inputs(node, boxes[node])):
            boxes[x] = _hull(boxes[x], box) if x in boxes else box
    return boxes


def rowwise_axes(node: Value) -> Mapping[int, list[int | None]]:
    """For each axis along which the result's rows come from certain rows of the inputs: each input's axis, if any."""
    every, x = range(node.rank), node.inputs[0] if node.inputs else node
    if x.dtype not in CARRIERS:
        return {}
    if node.op == "broadcast" or is_plain_elementwise(node):
        return {axis: [axis if each.rank and each.shape[axis] != 1 else None for each in node.inputs] for axis in every}

    def of_the_first(axes: range) -> dict[int, list[int | None]]:
        return {axis: [axis, *[None] * (len(node.inputs) - 1)] for axis in axes}

    if node.op == "slice" and any(step != 1 and dims.is_symbolic(n) for step, n in zip(node.attrs["step"], node.shape)):
        return {}  # it may keep no row, and then a span has no stop
    if node.op in (*REDUCTIONS, "mean", "slice", "pad"):
        return of_the_first(every)
    if node.op in _WINDOWED:
        pads_with_zeros = "conv" in node.op or node.attrs["padding"] == "VALID"
        return of_the_first(range(3 if pads_with_zeros and dims.is_static(x.shape[1:3]) else 1))
    match node.op:
        case "softmax" | "log_softmax" | "dense":
            return of_the_first(every[:-1])
        case "transpose":
            return {axis: [source] for axis, source in enumerate(node.attrs["order"])}
        case "reshape":
            return {axis: [source] for axis, source in dims.surviving_axes(x.shape, node.shape).items()}
        case "concatenate":
            return {axis: [axis] * len(node.inputs) for axis in every if axis != node.attrs["axis"]}
        case "gather":
            at, rank = node.attrs["axis"], node.inputs[1].rank
            kept = [] if x.is_constant else b.other_axes(x.rank, [at])  # a part of a weight would be a second copy
            return {at + axis: [None, axis] for axis in range(rank)} | {
                axis if axis < at else axis + rank - 1: [axis, None] for axis in kept
            }
        case "matmul" if not node.attrs:
            batch = {axis: [axis if each.shape[axis] != 1 else None for each in node.inputs] for axis in every[:-2]}
            columns = {} if node.inputs[1].is_constant else {every[-1]: [None, every[-1]]}
            return {**batch, every[-2]: [every[-2], None], **columns}
    return {}


def _feasible(node: Value, box: Box) -> Box:
    """`box`, without the axes that `node` can only compute whole."""
    axes = rowwise_axes(node) if box else {}

    def passes(axis: int, rows: Rows) -> bool:
        if (move := slide_along(node, axis)) == Slide() and node.op != "slice":
            return True
        length = node.inputs[0].shape[axis]
        if isinstance(rows, Value):
            return node.op == "slice" and node.shape[axis] == length
        if node.op == "slice" or move.low == move.high == 0:
            return True
        read = _under(move, rows)
        return dims.is_static((*read, length)) and read.step == 1 and read.start < length and read.stop > 0

    return {axis: rows for axis, rows in box.items() if axis in axes and passes(axis, rows)}


def slide_along(node: Value, axis: int) -> Slide:
    """Slices and pads have windows of one element."""
    attrs = node.attrs
    if node.op == "slice":
        return Slide(stride=attrs["step"][axis], low=-attrs["start"][axis])
    if node.op == "pad":
        return Slide(low=attrs["low"][axis], high=attrs["high"][axis])
    if node.op not in _WINDOWED or axis not in (1, 2):
        return Slide()
    size = attrs["window"][axis - 1] if "window" in attrs else node.inputs[1].shape[axis]
    stride, dilation = attrs["strides"][axis - 1], attrs.get("dilations", (1, 1))[axis - 1]
    missing = (node.shape[axis] - 1) * stride + (size - 1) * dilation + 1 - node.inputs[0].shape[axis]
    total = dims.maximum(missing, 0) if attrs["padding"] == "SAME" else 0
    return Slide(size, stride, total // 2, total - total // 2, dilation)


def _under(move: Slide, rows: Span) -> Span:
    """The rows under these windows. Those in the padding count too, from below 0."""
    start, step = rows.start * move.stride - move.low, rows.step * move.stride if rows.count != 1 else 1
    return Span(start, rows.count, step) if move.size == 1 else Span(start, (rows.count - 1) * step + move.extent)


def _reads(node: Value, box: Box) -> dict[int, tuple[Span, Dim, Dim]]:
    """For each axis of which a sliding op reads only a part: the rows, and how much padding around them."""
    reads = {}
    for axis in rowwise_axes(node) if node.op in ("slice", "pad", *_WINDOWED) else ():
        move, length = slide_along(node, axis), node.inputs[0].shape[axis]
        skips = node.op == "slice" or move.size == 1 < move.stride
        rows = box.get(axis, Span(0, node.shape[axis]) if skips else None)
        if isinstance(rows, Span):
            read = _under(move, rows)
            is_padded = node.op != "slice" and not move.low == move.high == 0
            low, high = (max(0, -read.start), max(0, read.stop - length)) if is_padded else (0, 0)
            reads[axis] = Span(read.start + low, read.count - low - high, read.step), low, high
    return reads


def _asked_of_inputs(node: Value, box: Box) -> list[Box]:
    axes = rowwise_axes(node) if box else {}
    asked = [
        {own: rows for axis, rows in box.items() if (own := axes[axis][i]) is not None} for i in range(len(node.inputs))
    ]
    for axis, (rows, _, _) in _reads(node, box).items():
        asked[0][axis] = rows
    if _picks_few(node, box):
        asked[0][node.attrs["axis"]] = node.inputs[1]
    return [
        {axis: rows for axis, rows in each.items() if rows != Span(0, x.shape[axis])}
        for x, each in zip(node.inputs, asked)
    ]


def _picks_few(node: Value, box: Box) -> bool:
    """A loop that reads a row on each trip reads them all, and those are better computed at once."""
    if node.op != "gather" or node.inputs[0].is_constant:
        return False
    (x, index), axis = node.inputs, node.attrs["axis"]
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
    """Where the wanted rows lie among those that are held, unless they are all of them."""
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
    if (node.op == "slice" and reads) or _picks_few(node, box):
        return b.reshape(inputs[0], shape)
    if node.op in ("reshape", "broadcast") and box:
        return rebuild(node, inputs, shape=tuple(shape))
    if not reads or (node.op != "pad" and reads.keys() == {0}):
        return rebuild(node, inputs)
    moves = [slide_along(node, axis) for axis in range(node.rank)]
    low, high = zip(*(reads[axis][1:] if axis in reads else (move.low, move.high) for axis, move in enumerate(moves)))
    if node.op == "pad":
        return rebuild(node, inputs, low=low, high=high)
    x, strides = b.pad(inputs[0], low, high), []
    for axis in (1, 2):
        wanted, move = box.get(axis), moves[axis]
        stride = move.stride * (wanted.step if isinstance(wanted, Span) else 1)
        if move.size == 1 and axis in reads:
            x, stride = _without_step(x, axis) if "conv" in node.op else (x, 1)
        strides.append(stride)
    return rebuild(node, [x, *inputs[1:]], strides=tuple(strides), padding="VALID")


def _without_step(x: Value, axis: int) -> tuple[Value, int]:
    """If `x` is a slice that skips rows: the one that keeps them, and the stride with which a kernel skips them."""
    if x.op != "slice":
        return x, 1
    start, stop, step = (x.attrs[name] for name in ("start", "stop", "step"))
    length = x.inputs[0].shape[axis]
    end = stop[axis] if dims.is_symbolic(length) else min(length, start[axis] + x.shape[axis] * step[axis])
    return b.slice_(x.inputs[0], start, dims.replaced(stop, axis, end), dims.replaced(step, axis, 1)), step[axis]
