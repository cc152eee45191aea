"""Unrolls loops of fixed length. Calibration cannot see into a loop, and an NPU does not run one."""

from collections import defaultdict
from collections.abc import Container

from jax2tflite.emitter.ir import Program, Rules, Value, Values, b, dims, loops, ops, rule
from jax2tflite.emitter.passes.loops.cleanup import merge_gate_additions
from jax2tflite.emitter.passes.loops.inlining import MOST_OPS, inline_control_flow

_MOST_WEIGHTS = 1 << 27
"""Over all iterations, since XNNPACK packs a layer's weights again for each op that reads them."""


def unroll_loops(program: Program) -> Program:
    return inline_control_flow(Rules(merge_gate_additions)(program), _unrolled)


def _unrolled(loop: Value) -> Values | None:
    if not isinstance(loop, ops.While):
        return None
    body = loops.body_of(loop)
    weights = sum(x.weights.size for x in body if isinstance(x, ops.Layer) and x.weights.is_constant)
    return loops.unrolled(loop, min(MOST_OPS // len(body), _MOST_WEIGHTS // weights)) if weights else None


def batch_steps(program: Program) -> Program:
    """One layer that reads each step of a sequence reads several at once, so that its weights are fetched less often.

    It takes as many as need no more memory than the sequence does, and at least two.
    """
    groups = defaultdict(list)
    for node in program.values:
        if isinstance(node, ops.Dense) and (found := _step_of(node)):
            groups[found[0].x, found[1], node.weights, node.bias, node.activation].append(node)
    batched = {x for (sequence, axis, *_), each in groups.items() if len(each) == sequence.shape[axis] for x in each}
    return Rules(_step_of_a_batch, once=True)(program, batched=batched)


def _step_of(layer: ops.Dense) -> tuple[ops.Slice, int] | None:
    """The slice of one step that it reads, and the axis of the steps."""
    step = layer.x.x if isinstance(layer.x, ops.Reshape) else layer.x
    if not isinstance(step, ops.Slice) or not dims.is_static(step.x.shape) or step.x.shape[-1] != layer.x.shape[-1]:
        return None
    axes = [axis for axis, size in enumerate(step.shape) if size != step.x.shape[axis]]
    return (step, axes[0]) if len(axes) == 1 and axes[0] < step.rank - 1 and step.shape[axes[0]] == 1 else None


@rule
def _step_of_a_batch(node: ops.Dense, *, original: Value, batched: Container[Value]) -> Value | None:
    if original not in batched or not (found := _step_of(node)):
        return None
    step, axis = found
    count = max(2, step.x.size // node.size)
    first, place = step.start[axis] // count * count, step.start[axis] % count
    batch = node.replace(x=b.slice_axis(step.x, axis, first, min(first + count, step.x.shape[axis])))
    return b.reshape(b.slice_axis(batch, axis, place, place + 1), node.shape)
