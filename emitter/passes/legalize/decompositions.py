"""Decompositions of ops into simpler ones. No rule creates the op that it replaces, so rewriting terminates."""

import math

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, I32, Dim, DType, Value, b, constant, dims, ops, rule

EXACT_IN_FLOAT32 = 2**24
MOST_PAIRS = 1 << 24
"""The largest all-pairs comparison table that a sort or a scatter may build."""


def _places(length: int, axis: int, rank: int) -> Value:
    return constant(np.arange(length, dtype=I32).reshape(dims.replaced((1,) * rank, axis, length)))


def _fits(*sizes: Dim) -> bool:
    return dims.is_static(sizes) and dims.product(sizes) <= MOST_PAIRS


@rule
def constant_iota(node: ops.Iota) -> Value | None:
    return None if dims.is_symbolic(node.length) else _places(node.length, 0, 1)


@rule
def first_extreme(node: ops.Position) -> Value | None:
    """Argmax or argmin, as the least index that the extreme does not beat. One exists even among NaN."""
    x, axis = node.x, node.axis
    if dims.is_symbolic(length := x.shape[axis]):
        return None
    best = b.reduce(node.finds, x, [axis], keepdims=True)
    is_beaten = x < best if isinstance(node, ops.Argmax) else best < x
    return b.reduce(ops.Min, b.cast(is_beaten, I32) * length + _places(length, axis, x.rank), [axis])


@rule
def top_k_by_ranking(node: ops.TopK) -> Value | None:
    """Rank each element by counting those that sort before it."""
    rows, length = dims.product(node.x.shape[:-1]), node.x.shape[-1]
    if dims.is_symbolic(node.k) or not _fits(length, length, 1 if dims.is_symbolic(rows) else rows):
        return None
    own, other = b.reshape(node.x, (rows, length, 1)), b.reshape(node.x, (rows, 1, length))
    is_earlier = b.cast(_places(length, 2, 3) < _places(length, 1, 3), I32)
    is_before = b.cast(own < other, I32) + b.cast(b.equal(own, other), I32) * is_earlier
    ranks = b.reshape(b.reduce(ops.Sum, is_before, [2], keepdims=True), (rows, 1, length))
    places = b.cast(b.equal(ranks, _places(node.k, 1, 3)), I32) * _places(length, 2, 3)
    return b.reshape(b.reduce(ops.Sum, places, [2], keepdims=True), node.shape)


@rule
def segments_by_masks(node: ops.Segments) -> Value | None:
    rows, width = node.x.shape[0], dims.product(node.x.shape[1:])
    if not _fits(node.count, rows, width):
        return None
    belongs = b.equal(_places(node.count, 0, 3), b.reshape(node.segments, (1, rows, 1)))
    spread = b.where(belongs, b.reshape(node.x, (1, rows, width)), ops.identity(node.repeats, node.dtype))
    return b.reshape(b.reduce(ops.REDUCTION_OF[node.repeats], spread, [1], keepdims=True), node.shape)


@rule
def flipped_low_bits(node: ops.Xor) -> Value | None:
    """`x ^ 0x7FFFFFFF`, which a sort uses to order floats, is a subtraction."""
    return node.y - node.x if node.dtype == I32 and node.y.scalar == 2**31 - 1 else None


@rule
def forward_cumsum(node: ops.Cumsum) -> Value | None:
    return b.reverse(ops.Cumsum(b.reverse(node.x, node.axis), node.axis, False), node.axis) if node.reverse else None


@rule
def integer_cumsum(node: ops.Cumsum) -> Value | None:
    """A Hillis-Steele scan: each round adds the elements twice as far back."""
    x, axis, length = node.x, node.axis, node.shape[node.axis]
    if node.dtype != I32 or node.reverse or dims.is_symbolic(length):
        return None
    for step in (1 << power for power in range((length - 1).bit_length())):
        sums = b.slice_axis(x, axis, step, length) + b.slice_axis(x, axis, 0, length - step)
        x = b.concatenate([b.slice_axis(x, axis, 0, step), sums], axis)
    return x


@rule
def depth_to_space(node: ops.DepthToSpace) -> Value:
    batch, height, width, channels = node.x.shape
    blocks = b.reshape(node.x, (batch * height, width, node.block, channels // node.block))
    return b.reshape(b.transpose(blocks, (0, 2, 1, 3)), node.shape)


FOR_DEVICES = (constant_iota, top_k_by_ranking, segments_by_masks, flipped_low_bits, forward_cumsum, integer_cumsum)
"""The rules that every target with a reduced set of kernels needs."""


def as_numbers(node: ops.Movement, dtype: DType = F32) -> Value:
    """Apply a data movement op to booleans by way of `dtype`."""
    assert node.dtype == BOOL
    return node.on([*(b.cast(x, dtype) for x in node.sources), *node.inputs[len(node.sources) :]]) > 0


def tanh_gelu(x: Value, is_wide: bool = False) -> Value:
    """GELU's tanh approximation, with a logistic function in place of (1 + tanh) / 2."""
    slope, near = math.sqrt(8 / math.pi), b.clip(x, -6, 6) if is_wide else x
    return x * ops.Logistic(near * b.polynomial(near * near, [0.044715 * slope, slope]))


def split_groups(node: ops.Conv) -> Value:
    """A grouped convolution as one convolution for each group."""
    groups = node.x.shape[3] // node.weights.shape[3]

    def part(whole: Value, axis: int, group: int) -> Value:
        size = whole.shape[axis] // groups
        return b.slice_axis(whole, axis, group * size, (group + 1) * size)

    return b.concatenate([node.on(map(part, node.inputs, (3, 0, 0), [i] * 3)) for i in range(groups)], 3)
