"""Replaces float kernels with faster equivalents, on x86-64 and on ARM64. benchmarks/kernels.py measures each."""

import itertools
from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.ir import F32, Dim, Value, b, constant, dims, fusion, ops, rule
from jax2tflite.emitter.ir.ops import Activated, Add, Mul, Sub
from jax2tflite.emitter.passes.fuse.layers import per_channel
from jax2tflite.emitter.passes.fuse.resizing import nearest_pixels

_LARGE_PATCH, _COLOURS = 64, 4
_DEPTHWISE_TAPS = 25
_FEW_CHANNELS = 32
_MOST_CANCELLED = 64
"""Folding a mean into a shift may cost this many times the rounding error: 6 of float32's 24 bits."""


@rule
def patches_as_rows(node: ops.Conv) -> Value | None:
    """A convolution over patches that do not overlap is a `Dense`, whose kernel reads each patch in one run."""
    if not node.weights.is_constant or node.dilations != (1, 1):
        return None
    (x, filters, bias), (batch, rows, columns, outputs) = node.inputs, node.shape
    _, height, width, channels = filters.shape
    tiles = node.strides == (height, width) and x.shape[1:] == (rows * height, columns * width, channels)
    if not tiles or height * width < _LARGE_PATCH or channels > _COLOURS:
        return None
    patches = b.transpose(b.reshape(x, (batch * rows, height, columns, width * channels)), (0, 2, 1, 3))
    flat = b.reshape(filters, (outputs, height * width * channels))
    return ops.Dense(b.reshape(patches, (batch, rows, columns, flat.shape[1])), flat, bias, node.activation)


@rule
def depthwise_in_pieces(node: ops.DepthwiseConv) -> Value | None:
    """Split a filter over 25 taps, such as ConvNeXt's 7 x 7, for which XNNPACK takes one channel at a time."""
    if not node.weights.is_constant or node.channels != node.x.shape[3]:
        return None
    (x, filters, bias), moves, window = node.inputs, [node.slide(1), node.slide(2)], node.window
    if dims.product(window) <= _DEPTHWISE_TAPS or not dims.is_static(move.low for move in moves):
        return None
    width = min(window[1], _DEPTHWISE_TAPS)
    piece, parts = (_DEPTHWISE_TAPS // width, width), list[Value]()
    for first in itertools.product(*(range(0, size, step) for size, step in zip(window, piece))):
        last = [min(size, start + step) for size, start, step in zip(window, first, piece)]
        low = [move.low - start * move.dilation for move, start in zip(moves, first)]
        high = [move.high - (move.size - stop) * move.dilation for move, stop in zip(moves, last)]
        taps = b.slice_(filters, (0, *first, 0), (1, *last, node.shape[3]))
        shift = constant(np.zeros_like(bias.data)) if parts else bias
        parts.append(node.on([_padded(x, (0, *low, 0), (0, *high, 0)), taps, shift], activation=None, padding="VALID"))
    total = sum(parts[1:-1], parts[0])
    return Activated(total, parts[-1], Add, node.activation) if node.activation else total + parts[-1]


def _padded(x: Value, low: Sequence[Dim], high: Sequence[Dim]) -> Value:
    """Crop by the negative amounts first, if any rows remain, since XNNPACK fuses a pad only into the next op."""
    before, after = ([dims.minimum(amount, 0) for amount in side] for side in (low, high))
    if not all(dims.at_most(1, sum(each)) for each in zip(x.shape, before, after)):
        return b.pad(x, low, high)
    return b.pad(b.pad(x, before, after), *([dims.maximum(amount, 0) for amount in side] for side in (low, high)))


@rule
def nearest_by_gathers(node: ops.ResizeNearest) -> Value | None:
    """RESIZE_NEAREST_NEIGHBOR computes each pixel's index. Of two gathers, the second copies whole rows."""
    return by_gathers(node) if dims.at_most(node.shape[3], _FEW_CHANNELS - 1) else None


def by_gathers(node: ops.ResizeNearest) -> Value:
    x = node.x
    for axis in (2, 1):
        if x.shape[axis] != node.shape[axis]:
            x = b.gather(x, b.vector(nearest_pixels(x.shape[axis], node.shape[axis])), axis)
    return x


@fusion
def batch_norm_in_one_pass(node: Add | Activated) -> Value | None:
    """A batch norm that was not folded into a layer, as after a concatenation, becomes a depthwise convolution."""
    match node.x:
        case Mul(x, scale):
            return _as_depthwise(node, x, constant(0, F32), scale)


@fusion
def centred_batch_norm(node: Add | Activated) -> Value | None:
    match node.x:
        case Mul(Sub(x, mean), scale):
            return _as_depthwise(node, x, mean, scale)


def _as_depthwise(node: Add | Activated, x: Value, centre: Value, factor: Value) -> Value | None:
    """`node` is (x - centre) * factor + a shift."""
    op, activation = (node.arithmetic, node.activation) if isinstance(node, Activated) else (Add, None)
    if op is not Add or node.dtype != F32 or node.rank != 4 or x.shape != node.shape or node.is_small:
        return None
    mean, scale, shift = (per_channel(each, node.shape[3]) for each in (centre, factor, node.y))
    if mean is None or scale is None or shift is None or node.shape[3] < _FEW_CHANNELS or not factor.rank:
        return None
    # x * scale is rounded at the size of mean * scale. The program's own last sum is rounded at the size of the shift.
    if np.abs(mean * scale).max() > _MOST_CANCELLED * np.abs(shift).mean() or dims.is_symbolic(node.shape[2]):
        return None
    # XNNPACK would pad a single tap with zero taps on the same pixel, and 0 * inf is NaN. These two lie off the image.
    taps = constant(np.pad(scale.reshape(1, 1, 1, -1), [(0, 0), (0, 0), (1, 1), (0, 0)]))
    bias = constant(shift - mean * scale)
    return ops.DepthwiseConv(x, taps, bias, activation, dilations=(1, node.shape[2]), padding="SAME")
