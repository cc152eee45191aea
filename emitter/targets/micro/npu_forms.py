"""Rewrites the integer ops that Vela would leave to the CPU of an Ethos-U55. The results suit a CPU too.

The limits are those of `vela --supported-ops-report`. A U65 has the same, and a U85 has fewer.
"""

import numpy as np

from jax2tflite.emitter.ir import F32, Value, b, constant, dims, ops, rule
from jax2tflite.emitter.passes.fuse.resizing import resize_matrix
from jax2tflite.emitter.passes.tune.delegation import joined_with_fill
from jax2tflite.emitter.passes.tune.subpixel import by_phases

_MOST_STRIDE, _MOST_AVERAGED, _MOST_SLICES = 3, 4095, 256


@rule
def long_stride(node: ops.Convolution | ops.Pool) -> Value | None:
    """It needs VALID padding. A depthwise or dilated layer cannot have it at all, and skips results instead."""
    if max(node.strides) <= _MOST_STRIDE or not dims.is_static(node.x.shape):
        return None
    skips = isinstance(node, ops.DepthwiseConv) or node.dilations != (1, 1)
    if node.padding == "SAME":
        moves = [node.slide(axis) for axis in range(4)]
        low, high = [move.low for move in moves], [move.high for move in moves]
        if isinstance(node, ops.AveragePool) and any(low + high):
            return None
        fill = -np.inf if isinstance(node, ops.MaxPool) else 0
        return node.replace(x=b.pad(node.x, low, high, fill), padding="VALID")
    if isinstance(node, ops.Conv) and isinstance(padded := node.x, ops.Pad) and padded.fill.is_constant:
        return node.replace(x=joined) if (joined := joined_with_fill(padded)) else None  # Vela would fuse it, and fail
    if not skips:
        return None
    strides = [max(n for n in range(1, _MOST_STRIDE + 1) if stride % n == 0) for stride in node.strides]
    dense = node.replace(strides=tuple(strides))
    return b.slice_(
        dense, (0,) * 4, dense.shape, (1, *(whole // part for whole, part in zip(node.strides, strides)), 1)
    )


@rule
def transposed_conv(node: ops.TransposedConv) -> Value | None:
    is_supported = node.strides in ((1, 1), (2, 2))
    return None if is_supported or not node.weights.is_constant else by_phases(node)


@rule
def mean_of_rows(node: ops.Mean) -> Value | None:
    """MEAN takes a batch of 1, and averages the last axis only if there are at most two."""
    shape, first, last = node.x.shape, min(node.axes), max(node.axes)
    long = [axis for axis, size in enumerate(shape) if size != 1]
    is_supported = (len(shape) < 4 or shape[0] == 1) and (last < len(shape) - 1 or len(long) < 3)
    parts = [dims.product(part) for part in (shape[:first], shape[first : last + 1], shape[last + 1 :])]
    if is_supported or len(node.axes) != last + 1 - first or not dims.at_most(parts[1], _MOST_AVERAGED):
        return None
    return b.reshape(ops.Mean(b.reshape(node.x, parts if parts[2] != 1 else parts[:2]), (1,)), node.shape)


@rule
def resize(node: ops.ResizeImage) -> Value | None:
    """Other factors become a dense layer along each axis."""
    factors = {after / before for before, after in zip(node.x.shape[1:3], node.image)}
    if len(factors) == 1 and factors <= ({2} if isinstance(node, ops.ResizeBilinear) else {2, 4, 8}):
        return None
    x = node.x
    for axis, size in zip((1, 2), node.image):
        if size != x.shape[axis]:
            weights = constant(resize_matrix(type(node), x.shape[axis], size).T)
            x = b.move_axis(ops.Dense(b.move_axis(x, axis, -1), weights, constant(np.zeros(size, F32))), -1, axis)
    return x


@rule
def reverse(node: ops.Reverse) -> Value | None:
    if node.dtype != F32 or not dims.at_most(length := node.shape[node.axis], _MOST_SLICES):
        return None
    return b.concatenate([b.slice_axis(node.x, node.axis, i, i + 1) for i in reversed(range(length))], node.axis)
