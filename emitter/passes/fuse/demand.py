"""Computes only demanded elements, by moving slices, strides and gathers up through ops that work row by row.

Before: dense(norm(mlp(x)))[:, -1]   After: dense(norm(mlp(x[:, -1])))
"""

from collections.abc import Sequence

from jax2tflite.emitter.ir import Program, Uses, Value, b, dims, rule, walk
from jax2tflite.emitter.ir.ops import Concatenate, Elementwise, Gather, Iota, Reshape, Sizes, Transpose
from jax2tflite.emitter.passes.fuse.boxes import boxes_of, compute_parts, rowwise_axes

_Cheap = Elementwise | Reshape | Transpose


def compute_only_demanded(program: Program) -> Program:
    values = program.values
    boxes = boxes_of(values, {x: {} for x in program.outputs.values()})
    # A gather that moves up needs its indices sooner.
    picks = {rows for box in boxes.values() for rows in box.values() if isinstance(rows, Value)}
    parts = compute_parts(walk([*(x for x in values if x in picks), *values]), boxes)
    return program.with_values({node: x for node, x in parts.items() if not boxes[node]})


@rule
def rows_of_a_computed_table(node: Gather) -> Value | None:
    """Compute only the gathered rows of a constant expression, such as a causal mask for the longest sequence."""
    table, index, axis = node.x, node.index, node.axis
    if not isinstance(table, _Cheap) or axis not in rowwise_axes(table):
        return None
    is_few = table.is_fixed and dims.at_most(2 * index.size, table.shape[axis])
    if not is_few and not (dims.is_symbolic(table.shape[axis]) and index.rank == 1 and _is_generated(table)):
        return None
    return b.reshape(compute_parts([table], {table: {axis: index}})[table], node.shape)


def _is_generated(table: Value) -> bool:
    """Whether it is computed from ranges and scalars alone, as a sliding window's mask over a symbolic cache is."""
    sources = (y for x in walk([table], lambda x: not isinstance(x, _Cheap)) for y in x.inputs)
    return all(isinstance(x, _Cheap | Iota | Sizes) or (x.is_constant and x.size == 1) for x in sources)


@rule
def one_concatenation(node: Concatenate, *, uses: Uses) -> Value:
    """Flatten nested concatenations. Reflection padding adds one edge at a time, and each would copy the tensor."""

    def parts(x: Value) -> Sequence[Value]:
        return x.parts if isinstance(x, Concatenate) and x.axis == node.axis and uses(x) == 1 else [x]

    return node.replace(parts=tuple(part for x in node.parts for part in parts(x)))
