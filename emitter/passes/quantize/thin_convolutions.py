"""Partial im2col for int8 convolutions on a few channels, such as an image's colours.

XNNPACK's int8 kernels pad each tap's channels to 4 or 8. With a row of the window as the channels of one tap, they
multiply far fewer zeros.

Before: conv(x[n, h, w, 3], filters[o, 7, 7, 3])   After: conv(rows[n, h, w', 21], filters[o, 7, 1, 21])
"""

from jax2tflite.emitter.ir import Value, b, dims, ops, rule, with_origin
from jax2tflite.emitter.passes.quantize.patterns import FEW_CHANNELS

_MIN_MULTIPLICATIONS, _MOST_PHASES = 1 << 20, 16


@rule
def window_rows_as_channels(node: ops.Conv) -> Value | None:
    (x, filters, bias), move = node.inputs, node.slide(2)
    (batch, height, width, channels), columns = x.shape, node.shape[2]
    is_thin = filters.is_constant and channels == filters.shape[3] and channels <= FEW_CHANNELS
    # XNNPACK does not reshape to two symbolic sizes.
    if not is_thin or dims.is_symbolic(width) or (dims.is_symbolic(batch) and dims.is_symbolic(height)):
        return None
    phases = dims.ceil_div(move.size, move.stride)
    is_large = dims.estimate(node.size * node.fan_in) >= _MIN_MULTIPLICATIONS
    if not is_large or move.size == 1 or move.dilation > 1 or phases > _MOST_PHASES:
        return None
    # The windows of one phase do not overlap, so one slice holds them all, and it copies long runs.
    count, step = dims.ceil_div(columns, phases), move.stride * channels
    needed = ((count + 1) * phases - 1) * move.stride
    flat = b.reshape(x, (batch, height, width * channels))  # first, since PAD copies one last axis at a time
    flat = b.pad(flat, (0, 0, move.low * channels), (0, 0, (needed - move.low - width) * channels))
    parts = [b.slice_axis(flat, 2, phase * step, (phase + count * phases) * step) for phase in range(phases)]
    joined = b.concatenate([b.reshape(part, (batch, height, count, phases * step)) for part in parts], 3)
    rows = b.reshape(joined, (batch, height, count * phases, phases * step))
    rows = b.slice_(rows, (0, 0, 0, 0), (batch, height, columns, move.size * channels))
    with with_origin(filters.origin):
        filters = b.reshape(filters, (*filters.shape[:2], 1, move.size * channels))
    return node.on([rows, filters, bias], strides=(node.strides[0], 1))
