"""What smoothing and the hazard analyses both ask of a value."""

from collections import defaultdict

from jax2tflite.emitter.ir import F32, Value, Values, ops

_Copying = ops.Reshape | ops.Transpose | ops.Slice | ops.Broadcast | ops.Gather | ops.Concatenate | ops.Pad
Moving = _Copying | ops.Select | ops.Maximum | ops.Pool | ops.ResizeImage
"""Ops that copy or average their operands."""


def kind_of(node: Value) -> type[Value]:
    """Its op, without a fused activation."""
    return node.arithmetic if isinstance(node, ops.Activated) else type(node)


def activation_of(node: Value) -> type[Value] | None:
    return getattr(node, "activation", None)


def float_operands(node: Value) -> list[Value]:
    """Those that are not constants."""
    return [x for x in node.inputs if x.dtype == F32 and not x.is_constant]


def readers_of(values: Values) -> dict[Value, list[Value]]:
    readers = defaultdict(list)
    for node in values:
        for x in node.inputs:
            readers[x].append(node)
    return readers


def is_channelwise(node: Value) -> bool:
    """For an op whose operands are as wide as its result: whether scaling a channel scales only the same channel."""
    match node:
        case ops.Sum(x, axes) | ops.Mean(x, axes):
            return x.rank - 1 not in axes
        case ops.Transpose(x, order):
            return order[-1] == x.rank - 1
        case ops.Gather(x, _, axis):
            return axis != x.rank - 1
    return isinstance(node, Moving | ops.Relu | ops.LeakyRelu)
