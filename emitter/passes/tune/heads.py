"""Runs attention over a long sequence one head at a time, so that only one head's scores are in memory."""

from jax2tflite.emitter.ir import Value, b, dims, fusion, walk
from jax2tflite.emitter.ir.ops import Matmul, Softmax, Transpose
from jax2tflite.emitter.passes.fuse.boxes import Span, boxes_of, compute_parts

_LEAST_SCORES, _MOST_HEADS = 1 << 20, 32


@fusion
def head_by_head(node: Matmul) -> Value | None:
    axis, count = node.rank - 3, node.x.size
    if axis < 0 or not dims.is_static([heads := node.shape[axis]]) or not 1 < heads <= _MOST_HEADS:
        return None
    if not dims.at_most(heads * _LEAST_SCORES, count):
        return None
    # A head that is sliced before a transpose leaves that transpose little or nothing to move.
    steps = [*walk(node.inputs, lambda x: not x.inputs or not (x.size == count or isinstance(x, Transpose))), node]
    boxes = [boxes_of(steps, {node: {axis: Span(head, 1)}}) for head in range(heads)]
    if not any(isinstance(x, Softmax) for x in steps) or not all(boxes[0][x] for x in steps if x.size == count):
        return None
    return b.concatenate([compute_parts(steps, each)[node] for each in boxes], axis)
