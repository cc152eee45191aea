"""Finds what `jax.image.resize` and pixel shuffles leave: products with interpolation matrices, gathers, transposes."""

import numpy as np

from jax2tflite.emitter.ir import F32, Array, Value, b, dims, evaluate, ops, rule
from jax2tflite.emitter.ir.ops import Reshape, Resize, Transpose

_LARGEST_MATRIX = 1 << 24


def _resized(x: Value, axis: int, size: int, method: type[ops.ResizeImage]) -> Value:
    return Resize(x, dims.replaced(x.shape, axis % x.rank, size), method)


def _interpolates(matrix: Value) -> bool:
    """Whether the [before, after] matrix interpolates linearly between the centres of pixels."""
    before, after = matrix.shape[-2:]
    if not matrix.is_fixed or matrix.size != before * after or not 1 < before != after or matrix.size > _LARGEST_MATRIX:
        return False
    (corner,) = evaluate([b.slice_axis(b.slice_axis(matrix, -1, 0, 1), -2, 0, min(before, 8))], {})
    if np.count_nonzero(corner) > 2:
        return False  # ordinary weights, which need not be read in full
    centres = np.clip((np.arange(after) + 0.5) * before / after - 0.5, 0, before - 1)
    wanted = np.maximum(0, 1 - np.abs(centres - np.arange(before)[:, None]))
    return bool(np.allclose(evaluate([matrix], {})[0].reshape(before, after), wanted, rtol=0, atol=2e-7 * before))


@rule
def _linear_resize(node: ops.Matmul) -> Value | None:
    x, y = node.inputs
    if y.is_fixed and _interpolates(y):
        return _resized(x, -1, y.shape[-1], ops.ResizeBilinear)
    return _resized(y, -2, x.shape[-2], ops.ResizeBilinear) if x.is_fixed and _interpolates(b.swap_last(x)) else None


@rule
def _nearest_resize(node: ops.Gather) -> Value | None:
    x, index, before = node.x, node.index, node.x.shape[node.axis]
    if node.dtype != F32 or node.rank < 3 or not index.is_constant or index.rank != 1 or dims.is_symbolic(before):
        return None
    is_nearest = index.size > before and np.array_equal(nearest_pixels(before, index.size), index.data)
    return _resized(x, node.axis, index.size, ops.ResizeNearest) if is_nearest else None


def nearest_pixels(before: int, after: int) -> Array:
    """As the kernel computes them, in float32."""
    centres = (np.arange(after, dtype=F32) + np.float32(0.5)) * (np.float32(before) / np.float32(after))
    return np.floor(centres).astype(int)


@rule
def merged_resizes(node: Resize) -> Value | None:
    match node.x:
        case Resize(x, method=node.method) as inner:
            axes = _changed_axes(inner) + _changed_axes(node)
            return node.replace(x=x) if len(set(axes)) == len(axes) == 2 else None


def _changed_axes(resize: Resize) -> list[int]:
    return [axis for axis, size in enumerate(resize.shape) if size != resize.x.shape[axis]]


@rule
def resize_by_kernel(node: Resize) -> Value:
    axes = _changed_axes(node)
    size = (1, *(node.shape[axis] for axis in axes))[-2:]
    return b.as_image(node.x, axes, lambda image: node.method(image, size))


@rule
def _depth_to_space(node: Transpose) -> Value | None:
    match node:
        case Transpose(Reshape(x, [*image, block, other, channels]), (0, 1, 3, 2, 4, 5)) if node.dtype == F32:
            if block == other and dims.is_static((block, channels)) and x.shape == (*image, block * block * channels):
                return b.reshape(ops.DepthToSpace(x, block), node.shape)


SPELLINGS = (_linear_resize, _nearest_resize, _depth_to_space)
