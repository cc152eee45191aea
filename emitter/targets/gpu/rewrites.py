"""Decompositions of the ops that LiteRT's GPU accelerator lacks or computes wrongly. Each fault was measured."""

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, I32, Analysis, Value, b, constant, dims, ops, rule
from jax2tflite.emitter.ir.dtypes import CARRIERS
from jax2tflite.emitter.passes.fuse.products import dense, is_weights
from jax2tflite.emitter.passes.legalize import decompositions
from jax2tflite.emitter.targets.gpu import images

LANES = 4
"""The accelerator computes on this many channels at a time."""

_LOWEST_POOLED = -10_000


@rule
def plain_product(node: ops.MatrixProduct) -> Value:
    """The accelerator does not broadcast batch axes."""
    x, y = node.x, b.swap_last(node.y) if isinstance(node, ops.MatmulTransposed) else node.y
    if is_weights(x):
        return b.swap_last(dense(b.swap_last(y), x))
    if is_weights(y):
        return dense(x, b.swap_last(y))
    return ops.Matmul(*(b.broadcast_to(each, node.shape[:-2] + each.shape[-2:]) for each in (x, y)))


@rule
def signed_power(node: ops.Pow) -> Value | None:
    """The accelerator's POW is NaN for any negative base, and 0 for 0 ** 0."""
    x, y = node.inputs
    if node.dtype != F32 or (y.scalar is not None and y.scalar % 1) or (x.scalar or 0) > 0:
        return None
    size = b.where(b.equal(y, 0) | b.equal(abs(x), 1), 1, b.power(abs(x), y))
    signed = b.where(b.floor(y * 0.5) < y * 0.5, -size, size)
    return b.where(x < 0, b.where(b.equal(b.floor(y), y), signed, np.nan), size)


@rule
def clamped_update(node: ops.UpdateSlice) -> Value | None:
    """The accelerator does not clamp the start indices."""
    x, update, start = node.inputs
    room = [whole - part for whole, part in zip(x.shape, update.shape)]
    if not images.can_lift(node.inputs) or not dims.is_static(room):
        return None
    start, added = b.clip(start, 0, b.vector(room)), images.AXES - x.rank
    start = b.concatenate([b.vector([0] * added), start], 0) if added else start
    return b.reshape(node.on([b.with_rank(x, images.AXES), b.with_rank(update, images.AXES), start]), node.shape)


ONCE = (plain_product, signed_power, clamped_update)
"""These rules emit the op that they match, so each is applied only once."""


@rule
def _log_softmax(node: ops.LogSoftmax) -> Value:
    shifted = node.x - b.reduce(ops.Max, node.x, [-1], keepdims=True)
    return shifted - b.log(b.reduce(ops.Sum, b.exp(shifted), [-1], keepdims=True))


@rule
def _unequal_floats(node: ops.NotEqual) -> Value | None:
    """On the accelerator, NaN is neither equal nor unequal. The TFLite converter would undo a `Not`."""
    if node.x.dtype != F32:
        return None
    is_equal = abs(node.x) >= 0 if node.x is node.y else b.equal(node.x, node.y)
    return b.where(is_equal, False, True, BOOL)


@rule
def _reverse(node: ops.Reverse) -> Value | None:
    """The accelerator would reverse the padding lanes too."""
    length = node.shape[node.axis]
    return None if dims.is_symbolic(length) else b.gather(node.x, b.vector(range(length)[::-1]), node.axis)


@rule
def _strided_booleans(node: ops.Slice) -> Value | None:
    is_plain = set(node.step) == {1} and dims.is_static(node.x.shape)
    return decompositions.as_numbers(node) if node.dtype == BOOL and not is_plain else None


@rule
def _packed_constant(node: ops.Cast) -> Value | None:
    """The accelerator would treat a constant of a narrow integer type as quantized."""
    return constant(node.evaluate(node.x.data)) if node.x.is_constant and node.x.dtype not in CARRIERS else None


@rule
def _integer_pad(node: ops.Pad) -> Value | None:
    if node.dtype != I32 or not dims.is_static(node.shape):
        return None
    x = node.x
    for axis, amounts in enumerate(zip(node.low, node.high)):
        low, high = ([b.broadcast_to(node.fill, dims.replaced(x.shape, axis, n))] if n else [] for n in amounts)
        x = b.concatenate([*low, x, *high], axis) if low or high else x
    return x


@rule
def _filled_pad(node: ops.Pad) -> Value | None:
    """The accelerator fuses a pad into the next op as if the fill were 0, and fails on an infinite one."""
    sides = zip(node.low, node.high)
    lengths = [size if any(amounts) else 1 for size, amounts in zip(node.x.shape, sides)]
    is_zero = node.fill.is_constant and not any(node.fill.data.tobytes())
    if node.dtype != F32 or is_zero or not dims.is_static((*lengths, *node.low, *node.high)):
        return None
    is_inside = constant(np.pad(np.ones(lengths, BOOL), list(zip(node.low, node.high))))
    return b.where(is_inside, node.replace(fill=constant(0, F32)), node.fill)


@rule
def _max_pool_of_anything(node: ops.MaxPool, *, facts: Analysis) -> Value | None:
    """The accelerator's max pool starts each window at -10,000, and so is wrong for lower values."""
    x, moves = node.x, {axis: node.slide(axis) for axis in (1, 2)}
    if facts(x).low >= _LOWEST_POOLED or (node.padding == "SAME" and not dims.is_static(x.shape[1:3])):
        return None
    for axis, move in moves.items():
        length, reach = x.shape[axis], (node.shape[axis] - 1) * move.stride + 1
        if node.padding == "VALID":
            taps = [b.slice_axis(x, axis, tap, tap + reach, move.stride) for tap in range(move.size)]
        else:
            places = np.arange(0, reach, move.stride) - move.low
            taps = [b.gather(x, b.vector(np.clip(places + tap, 0, length - 1)), axis) for tap in range(move.size)]
        if move.size > 1 or move.stride > 1:
            x = taps[0]
            for tap in taps[1:]:
                x = b.maximum(x, tap)
    return x


@rule
def _groups_apart(node: ops.Conv) -> Value | None:
    """The accelerator takes only groups that fill its lanes."""
    inputs = node.weights.shape[3]
    groups = node.x.shape[3] // inputs
    fills_lanes = node.weights.is_constant and inputs % LANES == node.channels // groups % LANES == 0
    return None if groups == 1 or fills_lanes else decompositions.split_groups(node)


@rule
def _repeated_channels(node: ops.DepthwiseConv) -> Value | None:
    """The accelerator crashes on a computed filter with a depth multiplier above 1."""
    times = node.channels // node.x.shape[3]
    if times == 1 or node.weights.is_constant:
        return None
    return node.replace(x=b.gather(node.x, b.vector(np.arange(node.channels) // times), 3))


@rule
def _transposed_conv(node: ops.TransposedConv) -> Value | None:
    """The GPU kernel has no activation, and crops an odd margin at the wrong end. A RELU could be fused again."""
    if node.activation:
        plain = node.replace(activation=None)
        return b.maximum(plain, 0) if node.activation is ops.Relu else b.clip(plain, 0, 6)
    axes = list(zip(node.x.shape[1:3], node.strides, node.weights.shape[1:3], node.image))
    margins = [dims.maximum((length - 1) * stride + window - size, 0) for length, stride, window, size in axes]
    is_whole = all(size == length * stride for length, stride, _, size in axes)
    if node.padding == "VALID" or (is_whole and not any(margin % 2 for margin in margins)):
        return None
    whole = node.replace(padding="VALID", image=tuple(map(sum, zip(node.image, margins))))
    start = (0, *(margin // 2 for margin in margins), 0)
    return b.slice_(whole, start, map(sum, zip(start, node.shape))) if any(margins) else whole


MISSING = (
    *(_log_softmax, _unequal_floats, _reverse, _strided_booleans, _packed_constant, _integer_pad),
    *(
        _filled_pad,
        _max_pool_of_anything,
        decompositions.depth_to_space,
        _groups_apart,
        _repeated_channels,
        _transposed_conv,
    ),
)


@rule
def whole_choices(node: ops.Select) -> Value:
    """The accelerator broadcasts only the condition, and constant scalars."""
    choices = (x if x.is_constant and not x.rank else b.broadcast_to(x, node.shape) for x in (node.yes, node.no))
    return node.on([node.condition, *choices])


@rule
def broadcast_by_products(node: ops.Broadcast) -> Value | None:
    """Multiplies by ones, an axis at a time to keep the constants small. The TFLite converter would drop a TILE."""
    if node.dtype not in (F32, I32, BOOL) or not dims.is_static(node.repeats):
        return None
    if node.x.is_constant and node.is_small:
        return constant(node.data)
    x = b.cast(b.reshape(node.x, node.compact), F32 if node.dtype == BOOL else node.dtype)
    for axis, times in enumerate(node.repeats):
        x = x * constant(np.ones(dims.replaced((1,) * x.rank, axis, times), x.dtype)) if times != 1 else x
    return x > 0 if node.dtype == BOOL else x
