"""Sliding windows: pooling with any body, cumulative ops, and the gradient of pooling."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims, dtypes
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import BOOL, I32
from jax2tflite.emitter.ir.graph import Operand, Value, apply, make
from jax2tflite.emitter.ir.ops import identity
from jax2tflite.emitter.lowering import reduction
from jax2tflite.emitter.lowering.combiners import REPLACE, Combiner, simple_ops, traced
from jax2tflite.emitter.lowering.registry import Region, lowers, sizes_of
from jax2tflite.emitter.lowering.scatter import scatter_rows

_SHIFTED_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    size: Dim = 1
    stride: int = 1
    low: Dim = 0
    high: Dim = 0
    dilation: int = 1
    base_dilation: int = 1

    @property
    def extent(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:
        dilated = (length - 1) * self.base_dilation + 1 if length != 0 else 0
        return dims.maximum((dilated + self.low + self.high - self.extent) // self.stride + 1, 0)

    def is_same(self, length: Dim) -> bool:
        """Whether the padding is what the kernels call SAME."""
        total = dims.maximum((dims.ceil_div(length, self.stride) - 1) * self.stride + self.extent - length, 0)
        return dims.agree(self.low, total // 2) and dims.agree(self.high, total - total // 2)


def slides(sizes: Shape, strides: Any, padding: Any, dilations: Any = None, base_dilations: Any = None) -> list[Slide]:
    """From an op's attributes, of which any but the sizes may be missing."""
    amounts = [0] * 2 * len(sizes) if padding is None else np.asarray(padding, object).ravel().tolist()
    strides, dilations, base_dilations = (each or [1] * len(sizes) for each in (strides, dilations, base_dilations))
    return [Slide(*each) for each in zip(sizes, strides, amounts[::2], amounts[1::2], dilations, base_dilations)]


def padded(x: Value, moves: Sequence[Slide], fill: Operand) -> Value:
    x = b.dilate(x, [move.base_dilation for move in moves], fill)
    return b.pad(x, [move.low for move in moves], [move.high for move in moves], fill)


def padded_for_kernel(x: Value, moves: Sequence[Slide], fill: Operand) -> tuple[Value, str]:
    """An image with as much padding as a kernel cannot do itself, and the kernel's own."""
    x = b.dilate(x, [1, *(move.base_dilation for move in moves), 1], fill)
    if any(move.low != 0 or move.high != 0 for move in moves) and all(map(Slide.is_same, moves, x.shape[1:3])):
        return x, "SAME"
    return b.pad(x, [0, *(move.low for move in moves), 0], [0, *(move.high for move in moves), 0], fill), "VALID"


def unfold(x: Value, axis: int, move: Slide, count: Dim) -> Value:
    """Of an axis that is already padded, make two: the window, and the place in it."""
    return b.gather(x, b.iota(count, 0, 2) * move.stride + b.iota(move.size, 1, 2) * move.dilation, axis)


def windows(x: Value, moves: Sequence[Slide], fill: Operand) -> Value:
    """The elements of each window, along a new first axis."""
    counts = [move.count(length) for move, length in zip(moves, x.shape)]
    x = padded(x, moves, fill)
    sliding = [axis for axis, move in enumerate(moves) if move.size != 1]
    for axis in reversed(range(len(moves))):
        x = unfold(x, axis, moves[axis], counts[axis])
        x = x if axis in sliding else b.squeeze(x, axis + 1)
    places = [axis + i + 1 for i, axis in enumerate(sliding)]
    return b.regroup(x, places, *([axis] for axis in b.other_axes(x.rank, places)))


@lowers("reduce_window")
def reduce_window(
    *operands: Value,
    regions: Sequence[Region],
    window_dimensions: Shape,
    window_strides: Any = None,
    padding: Any = None,
    window_dilations: Any = None,
    base_dilations: Any = None,
) -> Sequence[Value]:
    moves = slides(window_dimensions, window_strides, padding, window_dilations, base_dilations)
    return _reduce_windows(regions[0], operands[: len(operands) // 2], operands[len(operands) // 2 :], moves)


@lowers("stablehlo.dynamic_reduce_window")
def reduce_window_of_symbolic_size(
    *operands: Value, regions: Sequence[Region], types: Sequence[Any]
) -> Sequence[Value]:
    count = len(types)
    sizes, strides, base_dilations, dilations, padding = map(sizes_of, operands[2 * count : 2 * count + 5])
    moves = slides(sizes, strides, padding, dilations, base_dilations)
    return _reduce_windows(regions[0], operands[:count], operands[count : 2 * count], moves)


def _reduce_windows(
    body: Combiner, xs: Sequence[Value], initial: Sequence[Value], moves: Sequence[Slide]
) -> Sequence[Value]:
    """As XLA does on a CPU, the initial value counts once, and padding not at all."""
    shape = tuple(move.count(length) for move, length in zip(moves, xs[0].shape))
    if 0 in shape or 0 in xs[0].shape:
        return [b.broadcast_to(x, shape) for x in initial]
    if cumulative := _cumulative(moves, xs[0].shape):
        return [b.broadcast_to(x, shape) for x in body(*initial, *reduction.scan(body, xs, *cumulative))]
    ops = simple_ops(body, xs)
    if ops and REPLACE not in ops:
        return [apply(op, _pooled(op, x, moves), first) for op, x, first in zip(ops, xs, initial)]

    def step(*sides: Value) -> list[Value]:
        old, (_, *new, inside) = sides[: len(xs)], sides[len(xs) :]
        return [*(b.where(inside, after, before) for after, before in zip(body(*old, *new), old)), inside]

    real = windows(b.full(xs[0].shape, True, BOOL), moves, False)
    elements = [windows(x, moves, first) for x, first in zip(xs, initial)]
    return reduction.fold(step, [*elements, real], [*initial, b.full((), True, BOOL)])[:-1]


def _cumulative(moves: Sequence[Slide], shape: Shape) -> tuple[int, bool] | None:
    """If each window holds an element and all before it or after it, the axis, and whether it is after."""
    moving = [axis for axis, move in enumerate(moves) if move != Slide()]
    if len(moving) == 1:
        length = shape[moving[0]]
        for reverse, move in enumerate((Slide(length, low=length - 1), Slide(length, high=length - 1))):
            if moves[moving[0]] == move:
                return moving[0], bool(reverse)
    return None


def _pooled(op: str, x: Value, moves: Sequence[Slide]) -> Value:
    """A commutative op can take the axes separately."""
    moving = [axis for axis, move in enumerate(moves) if move != Slide()]
    has_kernel = dtypes.is_float(x.dtype) and op in ("add", "maximum", "minimum")
    plain = [axis for axis in moving if has_kernel and _fits_kernel(moves[axis])]
    for i in range(0, len(plain), 2):
        axes = plain[i : i + 2]
        x = b.as_image(x, axes, partial(_pooled_image, op, [moves[axis] for axis in axes]))
    for axis in moving:
        if axis not in plain:
            x = _pooled_along(op, x, axis, moves[axis])
    return x


def _fits_kernel(move: Slide) -> bool:
    return move.dilation == 1 and dims.is_static((move.size, move.stride)) and move.size > 1


def _pooled_along(op: str, x: Value, axis: int, move: Slide) -> Value:
    count = move.count(x.shape[axis])
    x = padded(x, dims.replaced((Slide(),) * x.rank, axis, move), identity(op, x.dtype))
    if dims.is_symbolic(move.size) or move.size > _SHIFTED_COPIES:
        return reduction.repeat(op, unfold(x, axis, move, count), [axis + 1])
    total = b.full((), identity(op, x.dtype), x.dtype)
    for start in range(0, move.extent, move.dilation):
        total = apply(op, b.gather(x, b.iota(count) * move.stride + start, axis), total)
    return total


def _pooled_image(op: str, moves: Sequence[Slide], image: Value) -> Value:
    if op == "minimum":
        return -_pooled_image("maximum", moves, -image)
    pair = [Slide(), *moves][-2:]
    window, strides = tuple(move.size for move in pair), tuple(move.stride for move in pair)
    if op == "add":
        image = padded(image, [Slide(), *pair, Slide()], 0)
        return make("average_pool", image, window=window, strides=strides, padding="VALID") * dims.product(window)
    image, padding = padded_for_kernel(image, pair, -np.inf)
    return make("max_pool", image, window=window, strides=strides, padding=padding)


@lowers("select_and_scatter")
def select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    *,
    regions: Sequence[Region],
    window_dimensions: Shape,
    window_strides: Any = None,
    padding: Any = None,
) -> Value:
    """Each window chooses an element, to which its own element of `source` goes."""
    keeps, combine = regions
    if 0 in x.shape or 0 in source.shape:
        return b.broadcast_to(initial, x.shape)
    moves = slides(window_dimensions, window_strides, padding)
    places = windows(b.reshape(b.iota(x.size), x.shape), moves, x.size)
    (old,), (new,), (test,) = traced(keeps, [x])
    if test.op == "less_equal" and set(test.inputs) == {old, new}:
        op, extreme = ("argmax", "maximum") if test.inputs[0] is new else ("argmin", "minimum")
        elements = windows(x, moves, identity(extreme, x.dtype))
        best = b.take_along_axis(elements, b.expand_dims(make(op, elements, axis=0), 0), 0)
        # Places rise within a window and padding has the highest, so the least is the first real one.
        chosen = b.reduce("min", b.where(b.equal(elements, best) | b.is_nan(elements), places, x.size), [0])
    else:

        def step(best: Value, place: Value, element: Value, at: Value) -> list[Value]:
            stays = b.equal(at, x.size) | (b.not_equal(place, x.size) & keeps(best, element)[0])
            return [b.where(stays, best, element), b.where(stays, place, at)]

        nothing = [b.full((), 0, x.dtype), b.full((), x.size, I32)]
        _, chosen = reduction.fold(step, [windows(x, moves, 0), places], nothing)
    table, updates = b.broadcast_to(initial, (x.size, 1)), b.reshape(source, (source.size, 1))
    (result,) = scatter_rows(combine, [table], b.reshape(chosen, [source.size]), [updates])
    return b.reshape(result, x.shape)
