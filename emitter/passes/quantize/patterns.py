"""Properties of ops and weights that both the passes and the quantizer test for."""

import numpy as np

from jax2tflite.emitter.ir import Array, Value, b, ops
from jax2tflite.emitter.ir.grids import exact_scales

INT4_BLOCK = 32
FEW_CHANNELS = 4
"""An int8 convolution on up to so many input channels mostly multiplies by padding."""
_Copying = ops.Reshape | ops.Transpose | ops.Slice | ops.Broadcast | ops.Gather | ops.Concatenate | ops.Pad
_Choosing = ops.Select | ops.Maximum | ops.Minimum | ops.Max | ops.Min
Moving = _Copying | ops.Reverse | ops.DepthToSpace | _Choosing | ops.Pool | ops.ResizeImage
"""Ops that copy or average their operands."""
SMALL_INTEGERS = ("uint8", "int8", "int16")
"""The types of inputs that integer ops can read as they are."""
MASKED = -1e4
"""A logit at or below this is masked out."""


def kind_of(node: Value) -> type[Value]:
    """Its op, without a fused activation."""
    return node.arithmetic if isinstance(node, ops.Activated) else type(node)


def with_activation(x: Value, like: Value) -> Value:
    """`x` with the activation that is fused into `like`, if any."""
    if not (activation := getattr(like, "activation", None)):
        return x
    return ops.Activated(x.x, x.y, type(x), activation) if isinstance(x, ops.Arithmetic) else activation(x)


def is_channelwise(node: Value) -> bool:
    """For an op whose operands are as wide as its result: whether scaling a channel scales only the same channel."""
    match node:
        case ops.Sum(x, axes) | ops.Mean(x, axes) | ops.Max(x, axes) | ops.Min(x, axes):
            return x.rank - 1 not in axes
        case ops.Transpose(x, order):
            return order[-1] == x.rank - 1
        case ops.Gather(x, _, axis) | ops.Reverse(x, axis):
            return axis != x.rank - 1
    return isinstance(node, Moving | ops.Relu | ops.LeakyRelu)


def is_on_a_grid(layer: ops.Layer) -> bool:
    """Whether its weights are integers times scales, which rescaling would destroy."""
    weights, axes = layer.weights.data, tuple(b.other_axes(layer.weights.rank, [layer.output_axis]))
    return exact_scales(weights, axes) is not None or exact_int4_scales(weights) is not None


def exact_int4_scales(weights: Array) -> Array | None:
    """The scales, as [rows, blocks], of weights that have been rounded to int4 before. None for other weights."""
    if weights[0].size % INT4_BLOCK:
        return None
    blocks = weights.reshape(len(weights), -1, INT4_BLOCK)
    for axes in ((1, 2), (2,)):
        if (scales := exact_scales(blocks, axes)) is not None and (np.abs(blocks / scales + 0.5) < 8).all():
            return np.broadcast_to(scales[..., 0], blocks.shape[:2])
    return None
