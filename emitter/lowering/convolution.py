"""Convolution of any rank, layout and grouping.

Inside, data is [batch, *space, channel] and filters are [out, *space, in].
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import I32, Value, b, constant, dims, dtypes, ops
from jax2tflite.emitter.ir.windows import Slide
from jax2tflite.emitter.lowering.dot import accumulator
from jax2tflite.emitter.lowering.registry import Types, lowers, sizes_of
from jax2tflite.emitter.lowering.window import padded, padded_for_kernel, slides, unfold, windows


@lowers("convolution", "dynamic_conv")
def convolution(
    x: Value,
    filters: Value,
    *computed_padding: Value,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    types: Types,
    window_strides: Any = None,
    padding: Any = None,
    lhs_dilation: Any = None,
    rhs_dilation: Any = None,
    window_reversal: Sequence[bool] = (),
) -> Value:
    n, dtype = dimension_numbers, types[0].dtype
    x = b.transpose(x, [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension])
    order = [n.kernel_output_feature_dimension, *n.kernel_spatial_dimensions, n.kernel_input_feature_dimension]
    filters = b.transpose(filters, order)
    filters = b.reverse(filters, *(axis for axis, flag in enumerate(window_reversal, 1) if flag))
    padding = sizes_of(computed_padding[0]) if computed_padding else padding
    moves = slides(filters.shape[1:-1], window_strides, padding, rhs_dilation, lhs_dilation)
    if batch_group_count > 1:  # groups of the batch become groups of channels
        x = b.reshape(x, (batch_group_count, x.shape[0] // batch_group_count, *x.shape[1:]))
        x = b.regroup(x, *([axis] for axis in range(1, x.rank - 1)), [0, x.rank - 1])

    x, filters = (b.cast(each, accumulator(dtype)) for each in (x, filters))
    result = _convolved(x, filters, moves, feature_group_count * batch_group_count)
    order = [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension]
    return b.transpose(b.cast(result, dtype), b.inverse(order))


def _convolved(x: Value, filters: Value, moves: Sequence[Slide], groups: int) -> Value:
    shape = (x.shape[0], *(move.count(length) for move, length in zip(moves, x.shape[1:])), filters.shape[0])
    if 0 in (*shape, *x.shape, *filters.shape):
        return b.full(shape, 0, x.dtype)
    for axis in range(1, x.rank - 1) if not _suits_transposed(x, moves, groups) else ():
        if phased := _polyphase(x, filters, moves, groups, axis):
            return phased
    if not dtypes.is_float(x.dtype) or not dims.is_static(filters.shape):
        return b.reshape(_im2col(x, filters, moves, groups), shape)
    if len(moves) < 2:
        taller = _convolved(b.expand_dims(x, 1), b.expand_dims(filters, 1), [Slide(), *moves], groups)
        return b.squeeze(taller, 1)
    if len(moves) > 2:
        return b.reshape(_without_first_axis(x, filters, moves, groups), shape)
    if _suits_transposed(x, moves, groups):
        return _transposed(x, filters, moves, shape[1:3])
    return _by_kernel(x, filters, moves, groups)


def _polyphase(x: Value, filters: Value, moves: Sequence[Slide], groups: int, axis: int) -> Value | None:
    """Polyphase decomposition: on a dilated input, each output uses only some taps, in a pattern that repeats.

    The outputs of one cycle become the channels of an ordinary convolution, which never sees the inserted zeros.
    """
    move, up = moves[axis - 1], moves[axis - 1].base_dilation
    if up == 1 or not dims.is_static((up, move.size, move.stride, move.low, move.dilation)):
        return None
    phases, stride = (each // math.gcd(up, move.stride) for each in (up, move.stride))
    first, last = -(move.low // up), ((phases - 1) * move.stride - move.low + move.extent - 1) // up
    width = last - first + 1
    if not 0 < width * (1.5 if groups == 1 else 8) <= move.size:
        return None
    offsets = np.arange(first, last + 1) * up + move.low - np.arange(phases)[:, None] * move.stride
    meets = (offsets % move.dilation == 0) & (offsets >= 0) & (offsets < move.extent)
    indices = constant(np.where(meets, offsets // move.dilation, move.size), I32)
    taps = b.gather(b.pad_axis(filters, axis, 0, 1), indices, axis)
    taps = b.regroup(taps, [0, axis], *([each] for each in b.other_axes(taps.rank, [0, axis])))
    count = move.count(x.shape[axis])
    cycles = dims.maximum(dims.ceil_div(count, phases), 1)
    x = b.pad_axis(x, axis, -first, first + (cycles - 1) * stride + width - x.shape[axis])
    y = _convolved(x, taps, dims.replaced(tuple(moves), axis - 1, Slide(width, stride)), groups)
    y = b.reshape(y, (*dims.replaced(y.shape, axis, cycles)[:-1], filters.shape[0], phases))
    y = b.regroup(y, *([each, y.rank - 1] if each == axis else [each] for each in range(x.rank)))
    return b.slice_axis(y, axis, 0, count)


def _im2col(x: Value, filters: Value, moves: Sequence[Slide], groups: int) -> Value:
    """The general form, as a matrix product in which each window is a row."""
    patches = windows(x, [Slide(), *moves, Slide()], 0)
    area, outputs, inputs = patches.shape[0], filters.shape[0] // groups, filters.shape[-1]
    patches = b.reshape(patches, (area, dims.product(patches.shape[1:-1]), groups, inputs))
    weights = b.transpose(b.reshape(filters, (groups, outputs, area * inputs)), (0, 2, 1))
    return b.transpose(b.matmul(b.regroup(patches, [2], [1], [0, 3]), weights), (1, 0, 2))


def _without_first_axis(x: Value, filters: Value, moves: Sequence[Slide], groups: int) -> Value:
    """Remove the first spatial axis: its windows join the batch, and their offsets join each group's channels."""
    first, *rest = moves
    x = unfold(padded(x, [Slide(), first, *[Slide()] * (len(rest) + 1)], 0), 1, first, first.count(x.shape[1]))
    x = b.reshape(x, (*x.shape[:-1], groups, filters.shape[-1]))
    x = b.regroup(x, [0, 1], *([3 + i] for i in range(len(rest))), [x.rank - 2, 2, x.rank - 1])
    filters = b.regroup(filters, [0], *([2 + i] for i in range(len(rest))), [1, filters.rank - 1])
    return _convolved(x, filters, rest, groups)


def _by_kernel(x: Value, filters: Value, moves: Sequence[Slide], groups: int) -> Value:
    moves = [dataclasses.replace(move, dilation=1) if move.size == 1 else move for move in moves]
    x, padding = padded_for_kernel(x, moves, 0)
    bias = constant(np.zeros(filters.shape[0]), x.dtype)
    strides, dilations = tuple(move.stride for move in moves), tuple(move.dilation for move in moves)
    if groups > 1 and filters.shape[3] == 1:
        filters = b.transpose(filters, (3, 1, 2, 0))
        return ops.DepthwiseConv(x, filters, bias, strides=strides, dilations=dilations, padding=padding)
    return ops.Conv(x, filters, bias, strides=strides, dilations=dilations, padding=padding)


def _suits_transposed(x: Value, moves: Sequence[Slide], groups: int) -> bool:
    plain = all(move.stride == move.dilation == 1 and dims.at_most(move.base_dilation, move.size) for move in moves)
    is_dilated = any(move.base_dilation != 1 for move in moves)
    return groups == 1 and is_dilated and plain and len(moves) <= 2 and dims.is_static(x.shape)


def _transposed(x: Value, filters: Value, moves: Sequence[Slide], size: dims.Shape) -> Value:
    """A dilated input is mostly zeros, which TRANSPOSE_CONV skips."""
    strides = tuple(move.base_dilation for move in moves)
    # The kernel's VALID gives the result for a padding of size - 1 on both sides. Its SAME cuts that evenly.
    before = [move.size - 1 - move.low for move in moves]
    after = [move.size - 1 - move.high for move in moves]
    excess = [move.size - move.base_dilation for move in moves]
    same = before == [each // 2 for each in excess] and after == [each - each // 2 for each in excess]
    whole = tuple(size) if same else tuple(n + low + high for n, low, high in zip(size, before, after))
    bias = constant(np.zeros(filters.shape[0]), x.dtype)
    padding = "SAME" if same else "VALID"
    result = ops.TransposedConv(x, b.reverse(filters, 1, 2), bias, image=whole, strides=strides, padding=padding)
    return result if same else b.pad(result, [0, *(-n for n in before), 0], [0, *(-n for n in after), 0])
