"""Sliding windows: pooling with any body, cumulative ops, and the gradient of pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import BOOL, I32, Dim, Operand, Shape, Value, Values, apply, b, dims, dtypes, ops
from jax2tflite.emitter.ir.windows import Slide
from jax2tflite.emitter.lowering import reduction
from jax2tflite.emitter.lowering.combiners import REPLACE, Combiner, simple_ops, traced
from jax2tflite.emitter.lowering.registry import Regions, lowers, sizes_of
from jax2tflite.emitter.lowering.scatter import scatter_rows

_SHIFTED_COPIES = 4


def slides(sizes: Shape, strides: Any, padding: Any, dilations: Any = None, base_dilations: Any = None) -> list[Slide]:
    """From an op's attributes, of which any but the sizes may be missing."""
    amounts = [0] * 2 * len(sizes) if padding is None else np.asarray(padding, object).ravel().tolist()
    strides, dilations, base_dilations = (each or [1] * len(sizes) for each in (strides, dilations, base_dilations))
    return [Slide(*each) for each in zip(sizes, strides, amounts[::2], amounts[1::2], dilations, base_dilations)]


def padded(x: Value, moves: Sequence[Slide], fill: Operand) -> Value:
    x = b.dilate(x, [move.base_dilation for move in moves], fill)
    return b.pad(x, [move.low for move in moves], [move.high for move in moves], fill)


def padded_for_kernel(x: Value, moves: Sequence[Slide], fill: Operand) -> tuple[Value, str]:
    """The image with any padding that the kernel cannot apply, and the kernel's padding mode: SAME or VALID."""
    x = b.dilate(x, [1, *(move.base_dilation for move in moves), 1], fill)
    if any(move.low != 0 or move.high != 0 for move in moves) and all(map(Slide.is_same, moves, x.shape[1:3])):
        return x, "SAME"
    return b.pad(x, [0, *(move.low for move in moves), 0], [0, *(move.high for move in moves), 0], fill), "VALID"


def unfold(x: Value, axis: int, move: Slide, count: Dim) -> Value:
    """Split an axis that is already padded into two: the window, and the offset within it."""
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
    regions: Regions,
    window_dimensions: Shape,
    window_strides: Any = None,
    padding: Any = None,
    window_dilations: Any = None,
    base_dilations: Any = None,
) -> Values:
    moves = slides(window_dimensions, window_strides, padding, window_dilations, base_dilations)
    return _reduce_windows(regions[0], operands[: len(operands) // 2], operands[len(operands) // 2 :], moves)


@lowers("stablehlo.dynamic_reduce_window")
def reduce_window_of_symbolic_size(*operands: Value, regions: Regions, types: Sequence[Any]) -> Values:
    count = len(types)
    sizes, strides, base_dilations, dilations, padding = map(sizes_of, operands[2 * count : 2 * count + 5])
    moves = slides(sizes, strides, padding, dilations, base_dilations)
    return _reduce_windows(regions[0], operands[:count], operands[count : 2 * count], moves)


def _reduce_windows(body: Combiner, xs: Values, initial: Values, moves: Sequence[Slide]) -> Values:
    """As XLA does on a CPU, the initial value counts once, and padding not at all."""
    shape = tuple(move.count(length) for move, length in zip(moves, xs[0].shape))
    if 0 in shape or 0 in xs[0].shape:
        return [b.broadcast_to(x, shape) for x in initial]
    if cumulative := _cumulative(moves, xs[0].shape):
        return [b.broadcast_to(x, shape) for x in body(*initial, *reduction.scan(body, xs, *cumulative))]
    if (simple := simple_ops(body, xs)) and REPLACE not in simple:
        return [apply(op, _pooled(op, x, moves), first) for op, x, first in zip(simple, xs, initial)]

    def step(*sides: Value) -> list[Value]:
        old, (_, *new, inside) = sides[: len(xs)], sides[len(xs) :]
        return [*(b.where(inside, after, before) for after, before in zip(body(*old, *new), old)), inside]

    real = windows(b.full(xs[0].shape, True, BOOL), moves, False)
    elements = [windows(x, moves, first) for x, first in zip(xs, initial)]
    return reduction.fold(step, [*elements, real], [*initial, b.full((), True, BOOL)])[:-1]


def _cumulative(moves: Sequence[Slide], shape: Shape) -> tuple[int, bool] | None:
    """If the windows describe a cumulative op, its axis and whether it is reversed."""
    moving = [axis for axis, move in enumerate(moves) if move != Slide()]
    if len(moving) == 1:
        length = shape[moving[0]]
        for reverse, move in enumerate((Slide(length, low=length - 1), Slide(length, high=length - 1))):
            if moves[moving[0]] == move:
                return moving[0], bool(reverse)
    return None


def _pooled(op: type[Value], x: Value, moves: Sequence[Slide]) -> Value:
    """Pool by a commutative op, which is separable along the axes."""
    moving = [axis for axis, move in enumerate(moves) if move != Slide()]
    has_kernel = dtypes.is_float(x.dtype) and op in (ops.Add, ops.Maximum, ops.Minimum)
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


def _pooled_along(op: type[Value], x: Value, axis: int, move: Slide) -> Value:
    count = move.count(x.shape[axis])
    x = padded(x, dims.replaced((Slide(),) * x.rank, axis, move), ops.identity(op, x.dtype))
    if dims.is_symbolic(move.size) or move.size > _SHIFTED_COPIES:
        return reduction.repeat(op, unfold(x, axis, move, count), [axis + 1])
    total = b.full((), ops.identity(op, x.dtype), x.dtype)
    for start in range(0, move.extent, move.dilation):
        total = apply(op, b.gather(x, b.iota(count) * move.stride + start, axis), total)
    return total


def _pooled_image(op: type[Value], moves: Sequence[Slide], image: Value) -> Value:
    if op is ops.Minimum:
        return -_pooled_image(ops.Maximum, moves, -image)
    pair = [Slide(), *moves][-2:]
    window, strides = tuple(move.size for move in pair), tuple(move.stride for move in pair)
    if op is ops.Add:
        image = padded(image, [Slide(), *pair, Slide()], 0)
        return ops.AveragePool(image, window, strides=strides) * dims.product(window)
    image, padding = padded_for_kernel(image, pair, -np.inf)
    return ops.MaxPool(image, window, strides=strides, padding=padding)


@lowers("select_and_scatter")
def select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    *,
    regions: Regions,
    window_dimensions: Shape,
    window_strides: Any = None,
    padding: Any = None,
) -> Value:
    """Each window selects one of its elements, and scatters its own element of `source` there."""
    keeps, combine = regions
    if 0 in x.shape or 0 in source.shape:
        return b.broadcast_to(initial, x.shape)
    moves = slides(window_dimensions, window_strides, padding)
    places = windows(b.reshape(b.iota(x.size), x.shape), moves, x.size)
    (old,), (new,), (test,) = traced(keeps, [x])
    if isinstance(test, ops.LessEqual) and set(test.inputs) == {old, new}:
        op, extreme = (ops.Argmax, ops.Maximum) if test.x is new else (ops.Argmin, ops.Minimum)
        elements = windows(x, moves, ops.identity(extreme, x.dtype))
        best = b.take_along_axis(elements, b.expand_dims(op(elements, 0), 0), 0)
        # Indices rise within a window and padding has the highest, so the least is the first real element.
        chosen = b.reduce(ops.Min, b.where(b.equal(elements, best) | b.is_nan(elements), places, x.size), [0])
    else:

        def step(best: Value, place: Value, element: Value, at: Value) -> list[Value]:
            stays = b.equal(at, x.size) | (b.not_equal(place, x.size) & keeps(best, element)[0])
            return [b.where(stays, best, element), b.where(stays, place, at)]

        nothing = [b.full((), 0, x.dtype), b.full((), x.size, I32)]
        _, chosen = reduction.fold(step, [windows(x, moves, 0), places], nothing)
    table, updates = b.broadcast_to(initial, (x.size, 1)), b.reshape(source, (source.size, 1))
    (result,) = scatter_rows(combine, [table], b.reshape(chosen, [source.size]), [updates])
    return b.reshape(result, x.shape)
