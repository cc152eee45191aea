"""Inserts copies where the GPU accelerator would misread an operand. For programs whose tensors have four axes."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Program, Rules, Uses, Value, b, constant, dims, ops, rule, with_origin
from jax2tflite.emitter.passes.legalize.decompositions import EXACT_IN_FLOAT32
from jax2tflite.emitter.targets.gpu.images import AXES, can_lift
from jax2tflite.emitter.targets.gpu.rewrites import LANES

_COPIED_TYPES = ("float32", "int32", "bool")
_Unbounded = ops.Log | ops.Sqrt | ops.Rsqrt | ops.Exp | ops.Pow | ops.Softmax | ops.Bitcast | ops.Atan2


class _Copy(ops.Select):
    """A select on a constant condition. These passes, the converter and the accelerator all leave it unfolded."""


_Copy.is_evaluable = False


def copied(x: Value) -> Value:
    """A copy of `x`. The copy of a constant is a computed tensor."""
    if x.dtype.name not in _COPIED_TYPES or not can_lift([x]):
        return x
    return b.reshape(_Copy(constant(True), b.with_rank(x, AXES), constant(0, x.dtype)), x.shape)


def separate_operands(program: Program) -> Program:
    program = Rules(_computed_operands, once=True)(program)
    # The accelerator fuses an op into the one before, even if the tensor between them is an output.
    outputs = dict(program.outputs)
    for name, x in outputs.items():
        made = x.x if isinstance(x, ops.Reshape) else x
        if made.inputs and max(program.uses[x], program.uses[made]) > 1:
            with with_origin(x.origin):
                outputs[name] = copied(x)
    return dataclasses.replace(program, outputs=outputs)


@rule
def _computed_operands(node: Value, *, uses: Uses) -> Value | None:
    if isinstance(node, ops.Control | ops.Result):
        return None
    if isinstance(node, ops.Bitcast):  # the shader of a bitcast and another op does not compile
        return alone(node.replace(x=alone(copied(node.x) if node.x.is_constant else node.x)))
    inputs = list(node.inputs)
    for position, x in enumerate(inputs):
        is_repeated = x in inputs[:position] and not (x.is_constant or isinstance(node, ops.Add | ops.Mul))
        # With parts on the CPU, any tensor that has several readers may be an output of the GPU's part.
        is_merged = isinstance(node, ops.Arithmetic | ops.Activated) and x.is_constant
        is_merged = is_merged and any(isinstance(each, ops.Layer) and uses(each) > 1 for each in inputs)
        if is_repeated or is_merged or (x.is_constant and _misreads(node, position)) or _is_merged_padding(node, x):
            inputs[position] = copied(x if x.rank or isinstance(node, ops.Reshape) else b.with_rank(x, node.rank))
    return node.on(inputs)


def alone(x: Value) -> Value:
    """A copy that shares no shader with its neighbours."""
    axes = [axis for axis, size in enumerate(x.shape) if not dims.is_symbolic(size)]
    if not axes or x.dtype.name not in _COPIED_TYPES:
        return x
    return b.gather(x, copied(b.vector(range(x.shape[axes[0]]))), axes[0])


def _misreads(node: Value, position: int) -> bool:
    """Whether the op must not have a constant there."""
    match node:
        case ops.Select():
            return False
        case ops.UpdateSlice():
            return True
        case ops.Binary():
            x, other = node.inputs[position], node.inputs[1 - position]
            if other.is_constant:
                return not position
            if x.size == 1:  # a scalar is passed to the shader as a float
                return x.dtype != F32 and (x.dtype != I32 or abs(x.scalar) > EXACT_IN_FLOAT32)
            is_swapped = x.dtype != F32 and not position and not node.is_commutative
            return is_swapped or (x.rank == AXES and x.shape[0] != 1 and other.shape[:1] != x.shape[:1])
        case ops.Gather() if position:  # the build in LiteRT.js 2.5 fails on them
            return node.index.size != 1
        case ops.Concatenate() | ops.Gather():
            return not position and all(x.is_constant for x in node.inputs)
    return not position


def _is_merged_padding(node: Value, x: Value) -> bool:
    """The accelerator fuses a pad, or a concatenation with zeros, into a pool, which then ignores the padding."""
    is_padded = isinstance(x, ops.Pad) or (isinstance(x, ops.Concatenate) and any(y.is_constant for y in x.parts))
    return isinstance(node, ops.Pool) and is_padded


def clear_padding_lanes(program: Program) -> Program:
    """Ops also compute on the padding lanes past the last channel, which a sum or a layer only multiplies by 0.

    So log(0) or 0 / 0 there would make its result NaN.
    """
    tainted: dict[Value, bool] = {}
    for node in program.values:
        channels = node.shape[-1] if node.rank else 1
        spreads = isinstance(node, ops.Elementwise) and channels != 1
        sources = [x for x in node.inputs if not (spreads and x.shape[-1:] == (1,))]
        inherits = any(tainted[x] for x in sources) and not isinstance(node, ops.Dense | ops.Conv)
        has_padding_lanes = dims.is_symbolic(channels) or channels % LANES or not node.rank
        tainted[node] = bool(has_padding_lanes) and node.dtype == F32 and (inherits or _taints(node))
    return Rules(_with_clear_lanes, once=True)(program, tainted=tainted)


def _taints(node: Value) -> bool:
    """Whether it may give NaN or infinity where its operands are finite."""
    match node:
        case ops.Constant():
            return node.size == 1 and not abs(node.scalar) < 1e30
        case ops.Div(_, y) | ops.FloorDiv(_, y) | ops.FloorMod(_, y) | ops.Activated(_, y, ops.Div):
            return y.scalar is None and (y.shape[-1:] != (1,) or node.shape[-1:] == (1,))
    return isinstance(node, _Unbounded)


@rule
def _with_clear_lanes(
    node: ops.Reduction | ops.Layer | ops.Matmul | ops.Softmax, *, original: Value, tainted: Mapping[Value, bool]
) -> Value | None:
    if isinstance(node, ops.DepthwiseConv) or (isinstance(node, ops.Reduction) and node.rank - 1 not in node.axes):
        return None
    count = 2 if isinstance(node, ops.Convolution | ops.TransposedConv) else 1
    cleared = [_cleared(x) if tainted[old] else x for x, old in zip(node.inputs[:count], original.inputs)]
    return node.on([*cleared, *node.inputs[count:]])


def _cleared(x: Value) -> Value:
    """Selects on a mask, whose padding lanes are false. A mask of one channel would be broadcast to those lanes."""
    if dims.is_symbolic(channels := x.shape[-1]):
        return x
    if channels == 1:
        return b.gather(x, b.vector([0]), -1)
    return _Copy(b.with_rank(constant(np.ones(channels, bool)), x.rank), x, constant(0, F32))
