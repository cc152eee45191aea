"""Swaps float kernels for equal ones that measured faster on a CPU. docs/performance.md has the ratios."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.graph import Value, apply, constant, make
from jax2tflite.emitter.ir.rewrite import Program, Uses, rewrite
from jax2tflite.emitter.passes.boxes import slide_along
from jax2tflite.emitter.passes.layers import PLAIN_WINDOWS, fused_activation, is_pointwise, per_channel
from jax2tflite.emitter.passes.resizing import nearest_pixels

_LARGE_PATCH, _COLOURS = 64, 4
_DEPTHWISE_TAPS = 25
_FEW_CHANNELS = 32
_FEW_ROWS, _LARGE_LAYER, _LARGE_MODEL = 64, 1 << 16, 1 << 21


def tune_kernels(program: Program) -> Program:
    program = rewrite(program, batch_norm_in_one_pass, patches_as_rows, depthwise_in_pieces, nearest_by_gathers)
    weights = sum(x.size for x in {node.inputs[1] for node in program.values() if is_pointwise(node)})
    return rewrite(program, streamed_weights) if dims.at_most(_LARGE_MODEL, weights) else program


def streamed_weights(node: Value, _: Uses) -> Value | None:
    """With few rows, a layer waits for its weights to come from memory, and a convolution's kernel waits less.

    XNNPACK would take a window of one pixel for a FULLY_CONNECTED again, so each row is folded into two pixels.
    """
    if not is_pointwise(node) or not (weights := node.inputs[1]).is_constant or weights.size < _LARGE_LAYER:
        return None
    x, bias, rows = node.inputs[0], node.inputs[2], dims.product(node.shape[:-1])
    if not dims.at_most(rows, _FEW_ROWS) or x.shape[-1] % 2 or x.shape[-1] != weights.shape[-1]:
        return None
    half = x.shape[-1] // 2
    pixels, filters = b.reshape(x, (1, rows, 2, half)), b.reshape(weights, (node.shape[-1], 1, 2, half))
    return b.reshape(make("conv", pixels, filters, bias, **PLAIN_WINDOWS, **fused_activation(node)), node.shape)


def patches_as_rows(node: Value, _: Uses) -> Value | None:
    """A convolution over patches that do not overlap is a `dense`, whose kernel reads each patch in one run."""
    if node.op != "conv" or not node.inputs[1].is_constant or node.attrs["dilations"] != (1, 1):
        return None
    (x, filters, bias), (batch, rows, columns, outputs) = node.inputs, node.shape
    _, height, width, channels = filters.shape
    tiles = node.attrs["strides"] == (height, width) and x.shape[1:] == (rows * height, columns * width, channels)
    if not tiles or height * width < _LARGE_PATCH or channels > _COLOURS:
        return None
    patches = b.transpose(b.reshape(x, (batch * rows, height, columns, width * channels)), (0, 2, 1, 3))
    flat = b.reshape(filters, (outputs, height * width * channels))
    return make(
        "dense", b.reshape(patches, (batch, rows, columns, flat.shape[1])), flat, bias, **fused_activation(node)
    )


def depthwise_in_pieces(node: Value, _: Uses) -> Value | None:
    """XNNPACK's depthwise kernels end at 25 taps. Past that it takes one channel at a time, as for ConvNeXt's 7 x 7."""
    if node.op != "depthwise_conv" or not node.inputs[1].is_constant or node.shape[3] != node.inputs[0].shape[3]:
        return None
    (x, filters, bias), moves = node.inputs, [slide_along(node, axis) for axis in (1, 2)]
    window = filters.shape[1:3]
    if dims.product(window) <= _DEPTHWISE_TAPS or not dims.is_static(move.low for move in moves):
        return None
    width = min(window[1], _DEPTHWISE_TAPS)
    piece, total = (_DEPTHWISE_TAPS // width, width), None
    for first in itertools.product(*(range(0, size, step) for size, step in zip(window, piece))):
        last = [min(size, start + step) for size, start, step in zip(window, first, piece)]
        low = [move.low - start * move.dilation for move, start in zip(moves, first)]
        high = [move.high - (move.size - stop) * move.dilation for move, stop in zip(moves, last)]
        taps = b.slice_(filters, (0, *first, 0), (1, *last, node.shape[3]))
        inputs = _padded(x, (0, *low, 0), (0, *high, 0)), taps, constant(np.zeros_like(bias.data)) if total else bias
        part = make(
            "depthwise_conv", *inputs, **PLAIN_WINDOWS | {name: node.attrs[name] for name in ("strides", "dilations")}
        )
        total = apply("add", total, part, **fused_activation(node) if last == list(window) else {}) if total else part
    return total


def _padded(x: Value, low: Sequence[Dim], high: Sequence[Dim]) -> Value:
    """Negative amounts are cut first, if any rows remain, since XNNPACK merges a pad only into the next op."""
    before, after = ([dims.minimum(amount, 0) for amount in side] for side in (low, high))
    if not all(dims.at_most(1, sum(each)) for each in zip(x.shape, before, after)):
        return b.pad(x, low, high)
    return b.pad(b.pad(x, before, after), *([dims.maximum(amount, 0) for amount in side] for side in (low, high)))


def nearest_by_gathers(node: Value, _: Uses) -> Value | None:
    """RESIZE_NEAREST_NEIGHBOR works out each pixel's place anew. The second of two gathers copies whole rows."""
    if node.op != "resize_nearest" or not dims.at_most(node.shape[3], _FEW_CHANNELS - 1):
        return None
    (x,) = node.inputs
    for axis in (2, 1):
        if x.shape[axis] != node.shape[axis]:
            x = b.gather(x, b.vector(nearest_pixels(x.shape[axis], node.shape[axis])), axis)
    return x


def batch_norm_in_one_pass(node: Value, uses: Uses) -> Value | None:
    """One that no layer took in, as after a concatenation, is a depthwise convolution of one pixel."""
    if node.op != "add" or node.dtype != F32 or node.rank != 4 or (scaled := node.inputs[0]).op != "mul":
        return None
    x, channels = scaled.inputs[0], node.shape[3]
    scale, shift = per_channel(scaled.inputs[1], channels), per_channel(node.inputs[1], channels)
    if scale is None or shift is None or scaled.attrs or uses(scaled) > 1 or x.shape != node.shape or node.is_small:
        return None
    if channels < _FEW_CHANNELS or not scaled.inputs[1].rank:
        return None
    is_centred = x.op == "sub" and not x.attrs and uses(x) == 1 and x.inputs[0].shape == x.shape
    if is_centred and (mean := per_channel(x.inputs[1], channels)) is not None:
        x, shift = x.inputs[0], shift - mean * scale
    return make(
        "depthwise_conv", x, constant(scale.reshape(1, 1, 1, -1)), constant(shift), **PLAIN_WINDOWS, **node.attrs
    )
