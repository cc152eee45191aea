"""Computes only what is used: slices, strides and gathers move towards the inputs, through ops that go row by row.

Before: dense(norm(mlp(x)))[:, -1]   After: dense(norm(mlp(x[:, -1])))
"""

from __future__ import annotations

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.graph import Value, walk
from jax2tflite.emitter.ir.rewrite import Program, Uses
from jax2tflite.emitter.passes.boxes import Box, boxes_of, compute_parts, rowwise_axes
from jax2tflite.emitter.passes.carriers import is_plain_elementwise


def compute_only_demanded(program: Program) -> Program:
    values = program.values()
    boxes = boxes_of(values, {x: {} for x in program.outputs.values()})
    # A gather that moves up needs its indices sooner.
    picks = {rows for box in boxes.values() for rows in box.values() if isinstance(rows, Value)}
    parts = compute_parts(walk([*(x for x in values if x in picks), *values]), boxes)
    return program.with_values({node: x for node, x in parts.items() if not boxes[node]})


def rows_of_a_computed_table(node: Value, _: Uses) -> Value | None:
    """A causal mask for the longest sequence is never built: each reader computes its own rows, in a loop too."""
    if node.op != "gather" or (table := node.inputs[0]).is_constant or not table.is_fixed:
        return None
    index, axis = node.inputs[1], node.attrs["axis"]
    is_cheap = is_plain_elementwise(table) or table.op in ("reshape", "transpose")
    if not is_cheap or axis not in rowwise_axes(table) or not dims.at_most(2 * index.size, table.shape[axis]):
        return None
    box: Box = {axis: index}
    return b.reshape(compute_parts([table], {table: box})[table], node.shape)
