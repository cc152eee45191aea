"""Recognizes decomposed `jax.image.resize` and pixel shuffles in matrix products, gathers and transposes."""

from collections.abc import Callable, Sequence

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Analysis, Array, Value, b, constant, dims, evaluate, ops, rule
from jax2tflite.emitter.ir.ops import Reshape, Resize, Transpose

_LARGEST_MATRIX, _BLOCK = 1 << 24, 16
_ROUNDING, _MOST_SHIFT = 2.0**-22, 2.0**-17
"""A few roundings of a weight, and the most that rounding may move a sample, in pixels."""


def _resized(x: Value, axis: int, size: int, method: type[ops.ResizeImage]) -> Value:
    return Resize(x, dims.replaced(x.shape, axis % x.rank, size), method)


def _interpolates(matrix: Value) -> bool:
    """Whether the [before, after] matrix interpolates linearly between the centres of pixels.

    Every weight is compared with the kernel's. Each column must sum to 1 and be exactly 0 away from its position, so
    the results differ by at most `_MOST_SHIFT` times the differences between neighbouring pixels, and by rounding.
    """
    before, after = matrix.shape[-2:]
    if not matrix.is_fixed or matrix.size != before * after or not 1 < before != after or matrix.size > _LARGEST_MATRIX:
        return False
    (corner,) = evaluate([b.slice_(matrix, (0,) * matrix.rank, (*matrix.shape[:-2], min(before, 8), 1))], {})
    if np.count_nonzero(corner) > 2:
        return False  # ordinary weights, which need not be read in full
    weights = evaluate([matrix], {})[0].reshape(before, after)
    positions = _positions(before, after)
    shift = np.minimum(_ROUNDING * (positions + 1), _MOST_SHIFT)
    nearness = 1 - np.abs(positions - np.arange(before)[:, None])
    is_alike = np.where(nearness > -shift, np.abs(weights - np.maximum(nearness, 0)) <= shift, weights == 0)
    return bool(is_alike.all() and np.all(np.abs(weights.sum(0, np.float64) - 1) <= _ROUNDING))


def _positions(before: int, after: int) -> Array:
    return np.asarray(np.clip(_centres(before, after) - np.float32(0.5), 0, before - 1))


def resize_matrix(method: type[ops.ResizeImage], before: int, after: int) -> Array:
    """The [before, after] matrix by which a kernel multiplies one axis."""
    positions = _positions(before, after) if method is ops.ResizeBilinear else nearest_pixels(before, after)
    return np.asarray(np.maximum(1 - np.abs(positions - np.arange(before)[:, None]), 0), F32)


def _centres(before: int, after: int) -> Array:
    """Where the centre of each new pixel lies among the old ones, as the kernels compute it, in float32."""
    return (np.arange(after, dtype=F32) + np.float32(0.5)) * (np.float32(before) / np.float32(after))


@rule
def _linear_resize(node: ops.Matmul) -> Value | None:
    x, y = node.inputs
    if y.is_fixed and _interpolates(y):
        return _resized(x, -1, y.shape[-1], ops.ResizeBilinear)
    if x.is_fixed and _interpolates(b.swap_last(x)):
        return _resized(y, -2, x.shape[-2], ops.ResizeBilinear)
    return None


def _spreading_nan(
    node: Value, x: Value, axes: Sequence[int], resize: Callable[[Value], Value], facts: Analysis
) -> Value:
    """JAX computes `node` as a product, where one NaN or infinity spreads over its row even through zero weights."""
    if facts(x).is_finite or not facts.shows_nan(facts.originals.get(node, node)):
        return resize(x)
    nan_or_zero = b.reduce(ops.Sum, x * 0, axes, keepdims=True)
    return resize(x + nan_or_zero) if dims.estimate(x.size) < dims.estimate(node.size) else resize(x) + nan_or_zero


@rule
def _banded_product(node: ops.Matmul, *, facts: Analysis) -> Value | None:
    """Store only the band of any other resize filter's matrix. Each call would otherwise compute the whole matrix."""
    x, y = node.inputs
    if x.is_fixed == y.is_fixed or x.is_constant or y.is_constant or node.dtype != F32:
        return None
    matrix, data = (x, y) if x.is_fixed else (b.swap_last(y), b.swap_last(x))
    if not (product := _by_band(matrix)):
        return None
    result = _spreading_nan(node, data, [-2], product, facts)
    return result if x.is_fixed else b.swap_last(result)


def _by_band(matrix: Value) -> Callable[[Value], Value] | None:
    """A function that multiplies by a banded matrix, in blocks of rows. None if the band is too wide."""
    after, before = matrix.shape[-2:]
    if not matrix.size == after * before <= _LARGEST_MATRIX:
        return None
    weights = np.pad(evaluate([matrix], {})[0].reshape(after, before), ((0, -after % _BLOCK), (0, 0)))
    blocks = weights.reshape(-1, _BLOCK, before)
    used = (blocks != 0).any(1)
    firsts = used.argmax(1)
    width = int(np.max(before - used[:, ::-1].argmax(1) - firsts, initial=1, where=used.any(1)))
    if 2 * width > before:
        return None
    rows = np.minimum(firsts, before - width)[:, None] + np.arange(width)
    bands = constant(np.take_along_axis(blocks, rows[:, None], 2))

    def product(x: Value) -> Value:
        rest = b.other_axes(x.rank, [x.rank - 2])
        windows = b.gather(b.regroup(x, [x.rank - 2], rest), constant(rows, I32))
        padded = b.reshape(b.matmul(bands, windows), (len(weights), *(x.shape[axis] for axis in rest)))
        return b.move_axis(b.slice_axis(padded, 0, 0, after), 0, -2)

    return product


@rule
def _nearest_resize(node: ops.Gather) -> Value | None:
    x, index, before = node.x, node.index, node.x.shape[node.axis]
    if node.dtype != F32 or node.rank < 3 or not index.is_constant or index.rank != 1 or dims.is_symbolic(before):
        return None
    is_nearest = index.size > before and np.array_equal(nearest_pixels(before, index.size), index.data)
    return _resized(x, node.axis, index.size, ops.ResizeNearest) if is_nearest else None


def nearest_pixels(before: int, after: int) -> Array:
    return np.floor(_centres(before, after)).astype(int)


@rule
def merged_resizes(node: Resize) -> Value | None:
    match node.x:
        case Resize(x, method=node.method) as inner:
            axes = _changed_axes(inner) + _changed_axes(node)
            return node.replace(x=x) if len(set(axes)) == len(axes) == 2 else None


def _changed_axes(resize: Resize) -> list[int]:
    return [axis for axis, size in enumerate(resize.shape) if size != resize.x.shape[axis]]


@rule
def resize_by_kernel(node: Resize, *, facts: Analysis) -> Value:
    axes = _changed_axes(node)
    size = (1, *(node.shape[axis] for axis in axes))[-2:]

    def resize(x: Value) -> Value:
        return b.as_image(x, axes, lambda image: node.method(image, size))

    return _spreading_nan(node, node.x, axes, resize, facts) if node.method is ops.ResizeBilinear else resize(node.x)


@rule
def _depth_to_space(node: Transpose) -> Value | None:
    match node:
        case Transpose(Reshape(x, [*image, block, other, channels]), (0, 1, 3, 2, 4, 5)) if node.dtype == F32:
            if block == other and dims.is_static((block, channels)) and x.shape == (*image, block * block * channels):
                return b.reshape(ops.DepthToSpace(x, block), node.shape)


PATTERNS = (_linear_resize, _banded_product, _nearest_resize, _depth_to_space)
