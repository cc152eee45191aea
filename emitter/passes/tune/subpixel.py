"""Sub-pixel convolution: a large transposed convolution becomes ordinary ones, with each block's pixels as channels.

XNNPACK's TRANSPOSE_CONV multiplies by the zeros between the input's pixels: at a stride of 2, 4 times the work.
Along an axis, result[q * stride + phase] is the sum over j of x[q - j] * filter[j * stride + phase].
"""

from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import Value, b, constant, dims, rule
from jax2tflite.emitter.ir.ops import Conv, TransposedConv

_MIN_MULTIPLICATIONS = 1 << 22


class _Phases(NamedTuple):
    """Neighbouring phases that have the same number of taps, and so can share a convolution."""

    taps: np.ndarray
    """Indices into the filter, by phase and in the order that the convolution reads them."""
    low: int
    high: int


def _phases(length: int, window: int, stride: int, blocks: range) -> list[_Phases]:
    found = []
    for phases in (np.arange(window % stride), np.arange(window % stride, stride)):
        if phases.size:
            count = dims.ceil_div(window - int(phases[0]), stride)
            taps = phases[:, None] + stride * np.arange(count)[::-1]
            found.append(_Phases(taps, count - 1 - blocks.start, blocks.stop - length))
    return found


@rule
def transposed_conv_by_phases(node: TransposedConv) -> Value | None:
    is_large = node.weights.is_constant and dims.product(node.x.shape[:3]) * node.weights.size >= _MIN_MULTIPLICATIONS
    return by_phases(node) if is_large else None


def by_phases(node: TransposedConv) -> Value:
    (x, filters, bias), strides, size = node.inputs, node.strides, node.image
    windows = filters.shape[1:3]
    skipped = [(window - stride) // 2 * (node.padding == "SAME") for window, stride in zip(windows, strides)]
    blocks = [
        range(start // stride, dims.ceil_div(start + n, stride)) for start, n, stride in zip(skipped, size, strides)
    ]

    def convolved(rows: _Phases, columns: _Phases) -> Value:
        own = b.gather(b.gather(filters, b.vector(columns.taps.ravel()), 2), b.vector(rows.taps.ravel()), 1)
        own = b.reshape(own, (filters.shape[0], *rows.taps.shape, *columns.taps.shape, filters.shape[3]))
        own, biases = b.regroup(own, [1, 3, 0], [2], [4], [5]), np.tile(bias.data, len(rows.taps) * len(columns.taps))
        padded = b.pad(x, [0, rows.low, columns.low, 0], [0, rows.high, columns.high, 0])
        result = Conv(padded, own, constant(biases), node.activation)
        return b.reshape(result, (*result.shape[:3], len(rows.taps), result.shape[3] // len(rows.taps)))

    all_rows, all_columns = map(_phases, x.shape[1:3], windows, strides, blocks)
    joined = b.concatenate([b.concatenate([convolved(rows, each) for each in all_columns], 4) for rows in all_rows], 3)
    whole = (x.shape[0], *(len(each) * stride for each, stride in zip(blocks, strides)), filters.shape[0])
    start = [0, *(each % stride for each, stride in zip(skipped, strides)), 0]
    stop = [first + n for first, n in zip(start, node.shape)]
    return b.slice_(b.reshape(b.transpose(joined, (0, 1, 3, 2, 4)), whole), start, stop)
