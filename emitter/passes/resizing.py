"""Finds what `jax.image.resize` and pixel shuffles leave: products with interpolation matrices, gathers, transposes."""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.graph import Array, Value, evaluate, make
from jax2tflite.emitter.ir.rewrite import Uses
from jax2tflite.emitter.passes.products import is_float_product

_LARGEST_MATRIX = 1 << 24


def _resized(x: Value, axis: int, size: int, method: str) -> Value:
    return make("resize", x, shape=dims.replaced(x.shape, axis % x.rank, size), method=method)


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


def linear_resize(node: Value, _: Uses) -> Value | None:
    if not is_float_product(node):
        return None
    x, y = node.inputs
    if y.is_fixed and _interpolates(y):
        return _resized(x, -1, y.shape[-1], "bilinear")
    return _resized(y, -2, x.shape[-2], "bilinear") if x.is_fixed and _interpolates(b.swap_last(x)) else None


def nearest_resize(node: Value, _: Uses) -> Value | None:
    if node.op != "gather" or node.dtype != F32 or node.rank < 3:
        return None
    (x, index), axis = node.inputs, node.attrs["axis"]
    if not index.is_constant or index.rank != 1 or dims.is_symbolic(x.shape[axis]) or index.size <= x.shape[axis]:
        return None
    is_nearest = np.array_equal(nearest_pixels(x.shape[axis], index.size), index.data)
    return _resized(x, axis, index.size, "nearest") if is_nearest else None


def nearest_pixels(before: int, after: int) -> Array:
    """As the kernel computes them, in float32."""
    centres = (np.arange(after, dtype=F32) + np.float32(0.5)) * (np.float32(before) / np.float32(after))
    return np.floor(centres).astype(int)


def merged_resizes(node: Value, _: Uses) -> Value | None:
    if node.op != "resize" or (x := node.inputs[0]).op != "resize" or x.attrs["method"] != node.attrs["method"]:
        return None
    first, second = _changed_axes(x), _changed_axes(node)
    return make("resize", x.inputs[0], **node.attrs) if len({*first, *second}) == len(first + second) == 2 else None


def _changed_axes(resize: Value) -> list[int]:
    return [axis for axis, size in enumerate(resize.shape) if size != resize.inputs[0].shape[axis]]


def resize_by_kernel(node: Value, _: Uses) -> Value | None:
    if node.op != "resize":
        return None
    axes = _changed_axes(node)
    size = (1, *(node.shape[axis] for axis in axes))[-2:]
    return b.as_image(node.inputs[0], axes, lambda image: make(f"resize_{node.attrs['method']}", image, size=size))


def depth_to_space(node: Value, _: Uses) -> Value | None:
    if node.op != "transpose" or node.attrs["order"] != (0, 1, 3, 2, 4, 5) or node.dtype != F32:
        return None
    (x,) = node.inputs
    *image, block, other, channels = x.shape
    if block != other or not dims.is_static((block, channels)) or x.op != "reshape":
        return None
    if x.inputs[0].shape != (*image, block * block * channels):
        return None
    return b.reshape(make("depth_to_space", x.inputs[0], block=block), node.shape)


RULES = (linear_resize, nearest_resize, depth_to_space)
