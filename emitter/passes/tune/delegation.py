"""Replaces ops that XNNPACK does not delegate with ones that it does or, failing that, with faster builtins."""

from collections.abc import Set

import numpy as np

from jax2tflite.emitter.ir import SMALL, Program, Rules, Shape, Value, b, constant, dims, fusion, rule, with_origin
from jax2tflite.emitter.ir.dtypes import CARRIERS, F32
from jax2tflite.emitter.ir.ops import Broadcast, Elementwise, Mean, Pad, Reshape, Slice, Sum, Tile

_LONG_ROW = 16


def _is_small(shape: Shape) -> bool:
    return dims.is_static(shape) and 0 < dims.product(shape) <= SMALL


@rule
def broadcast_by_ones(node: Broadcast) -> Value | None:
    is_worth_it = node.dtype == F32 and not node.x.is_constant and _is_small(node.repeats)
    return node.x * constant(np.ones(node.repeats, F32)) if is_worth_it else None


@rule
def pad_by_concatenation(node: Pad) -> Value | None:
    """Padding with anything but zeros is a concatenation with constants."""
    return joined_with_fill(node) if node.dtype == F32 and not node.x.is_constant and node.fill.scalar else None


def joined_with_fill(node: Pad) -> Value | None:
    """None if the constants would be large."""
    x, fill = node.sources
    for axis, amounts in enumerate(zip(node.low, node.high)):
        shapes = [dims.replaced(x.shape, axis, amount) for amount in amounts]
        if not all(_is_small(shape) or amount == 0 for shape, amount in zip(shapes, amounts)):
            return None
        low, high = ([constant(np.full(shape, fill.data))] if shape[axis] != 0 else [] for shape in shapes)
        x = b.concatenate([*low, x, *high], axis) if low or high else x
    return x


@rule
def slice_by_gather(node: Slice) -> Value | None:
    """With a dynamic end, STRIDED_SLICE copies one element at a time, whereas GATHER copies rows."""
    x, count = node.x, node.shape[0]
    if x.is_fixed or node.shape[1:] != x.shape[1:] or (node.start[0], node.step[0]) != (0, 1):
        return None
    is_computed = dims.is_symbolic(count) and dims.is_symbolic(x.shape[0] - count) and dims.at_most(1, count)
    return b.gather(x, b.iota(count)) if is_computed and dims.at_most(_LONG_ROW, dims.product(x.shape[1:])) else None


def tile_broadcasts(program: Program) -> Program:
    """BROADCAST_TO computes each element's index by division. TILE copies runs, and for a constant only once."""
    # These feed kernels that cannot broadcast, but the TFLite converter would still drop a TILE before them.
    kept = {x for node in program.values if isinstance(node, Elementwise) for x in node.inputs}
    return Rules(_tiled, once=True)(program, kept=kept)


@rule
def _tiled(node: Broadcast, *, original: Value, kept: Set[Value]) -> Value | None:
    is_free = node.dtype in CARRIERS and node.rank and original not in kept
    return Tile(b.reshape(node.x, node.compact), node.shape) if is_free else None


@fusion
def reduce_without_reshape(node: Reshape) -> Value | None:
    """The kernel can drop the reduced axes itself, which saves a small model a percent or two."""
    match node.x:
        case Sum(keepdims=True) | Mean(keepdims=True) as reduced if node.dtype == F32:
            for axes in (reduced.axes, tuple(axis for axis, size in enumerate(reduced.shape) if size == 1)):
                if node.shape == tuple(size for axis, size in enumerate(reduced.shape) if axis not in axes):
                    with with_origin(reduced.origin):
                        return reduced.replace(axes=axes, keepdims=False)
