"""Computes only what is used: slices move towards the inputs, through every op that treats an axis row by row.

Before: dense(norm(mlp(x)))[:, -1]   After: dense(norm(mlp(x[:, -1])))

Going backwards, each value learns the box that holds all that is asked of it. Going forwards, it is built for that box.
"""

from __future__ import annotations

from collections.abc import Mapping

from emitter.ir import builder as b
from emitter.ir import dims
from emitter.ir.dims import Dim
from emitter.ir.dtypes import CARRIERS
from emitter.ir.graph import Value, on_behalf_of
from emitter.ir.ops import REDUCTIONS
from emitter.ir.rewrite import Program, rebuild
from emitter.passes.carriers import is_plain_elementwise

Span = tuple[Dim, Dim]
Box = dict[int, Span]
"""The axes of which only a part is wanted."""


def compute_only_demanded(program: Program) -> Program:
    values = program.values()
    boxes: dict[Value, Box] = {x: {} for x in program.outputs.values()}
    asked: dict[Value, list[Box]] = {}
    for node in reversed(values):
        axes = _rowwise_axes(node)
        boxes[node] = {axis: span for axis, span in boxes[node].items() if axis in axes}
        asked[node] = _asked_of_inputs(node, boxes[node], axes)
        for x, box in zip(node.inputs, asked[node]):
            boxes[x] = _hull(boxes[x], box) if x in boxes else box

    new: dict[Value, Value] = {}
    for node in values:
        with on_behalf_of(node.origin):
            inputs = [_cut(new[x], boxes[x], box) for x, box in zip(node.inputs, asked[node])]
            new[node] = _built(node, boxes[node], inputs)
    return program.with_values({node: x for node, x in new.items() if not boxes[node]})


def _rowwise_axes(node: Value) -> Mapping[int, list[int | None]]:
    """For each axis along which the result's rows come from the same rows of the inputs: each input's axis, if any."""
    every, x = range(node.rank), node.inputs[0] if node.inputs else node
    if x.dtype not in CARRIERS:
        return {}
    if node.op == "broadcast" or is_plain_elementwise(node):
        return {axis: [axis if each.rank and each.shape[axis] != 1 else None for each in node.inputs] for axis in every}
    if node.op in REDUCTIONS or node.op in ("mean", "slice"):
        return {axis: [axis] for axis in every if node.op != "slice" or node.attrs["step"][axis] == 1}
    match node.op:
        case "softmax" | "log_softmax":
            return {axis: [axis] for axis in every[:-1]}
        case "dense":
            return {axis: [axis, None, None] for axis in every[:-1]}
        case "transpose":
            return {axis: [source] for axis, source in enumerate(node.attrs["order"])}
        case "reshape":
            return {axis: [source] for axis, source in dims.surviving_axes(x.shape, node.shape).items()}
        case "concatenate":
            return {axis: [axis] * len(node.inputs) for axis in every if axis != node.attrs["axis"]}
        case "gather":
            return {node.attrs["axis"] + axis: [None, axis] for axis in range(node.inputs[1].rank)}
        case "matmul" if not node.attrs:
            batch = {axis: [axis if each.shape[axis] != 1 else None for each in node.inputs] for axis in every[:-2]}
            columns = {} if node.inputs[1].is_constant else {every[-1]: [None, every[-1]]}
            return {**batch, every[-2]: [every[-2], None], **columns}
    return {}


def _asked_of_inputs(node: Value, box: Box, axes: Mapping[int, list[int | None]]) -> list[Box]:
    if node.op == "slice":
        start, stop = node.attrs["start"], node.attrs["stop"]
        spans = dict(enumerate(zip(start, stop))) | {
            i: (start[i] + low, start[i] + high) for i, (low, high) in box.items()
        }
        return [{axis: span for axis, span in spans.items() if span != (0, node.inputs[0].shape[axis])}]
    return [
        {own: span for axis, span in box.items() if (own := axes[axis][i]) is not None} for i in range(len(node.inputs))
    ]


def _hull(first: Box, second: Box) -> Box:
    hull = {}
    for axis in first.keys() & second.keys():
        (low, high), (other_low, other_high) = first[axis], second[axis]
        if first[axis] == second[axis]:
            hull[axis] = first[axis]
        elif dims.is_static((low, high, other_low, other_high)):
            hull[axis] = min(low, other_low), max(high, other_high)
    return hull


def _cut(x: Value, held: Box, wanted: Box) -> Value:
    start, stop = [0] * x.rank, list(x.shape)
    for axis, (low, high) in wanted.items():
        offset = held[axis][0] if axis in held else 0
        start[axis], stop[axis] = low - offset, high - offset
    return b.slice_(x, start, stop) if wanted else x


def _built(node: Value, box: Box, inputs: list[Value]) -> Value:
    if node.op == "slice":
        return b.slice_(inputs[0], [0] * node.rank, inputs[0].shape, node.attrs["step"])
    if node.op in ("reshape", "broadcast") and box:
        shape = tuple(box[axis][1] - box[axis][0] if axis in box else size for axis, size in enumerate(node.shape))
        return rebuild(node, inputs, shape=shape)
    return rebuild(node, inputs)
