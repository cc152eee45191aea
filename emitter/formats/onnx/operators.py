"""The ONNX operators, of opset 18, for each op of the graph."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from jax2tflite.emitter.formats.onnx.graph import Graph, Tensor
from jax2tflite.emitter.formats.onnx.rewrites import Atan
from jax2tflite.emitter.ir import BOOL, F32, I32, I64, Dim, Value, b, dims, dtypes, ops
from jax2tflite.emitter.ir.dtypes import U32, U64
from jax2tflite.emitter.ir.windows import Slide

_NAMESAKES = (
    *(ops.Abs, ops.Neg, ops.Sign, ops.Floor, ops.Ceil, ops.Round, ops.Sqrt, ops.Exp, ops.Log, ops.Sin, ops.Cos, Atan),
    *(ops.Tanh, ops.Relu, ops.Elu, ops.HardSwish, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow, ops.Not, ops.And),
    *(ops.Or, ops.Equal, ops.Less, ops.Softmax, ops.LogSoftmax),
)
_SAME_OPERANDS: dict[type[Value], str] = {
    **{op: op.__name__ for op in _NAMESAKES},
    ops.Logistic: "Sigmoid",
    ops.Maximum: "Max",
    ops.Minimum: "Min",
    ops.LessEqual: "LessOrEqual",
    ops.Xor: "BitwiseXor",
    ops.Matmul: "MatMul",
}
_REDUCTIONS: dict[Any, str] = {
    **{op: f"Reduce{op.__name__}" for op in (ops.Sum, ops.Max, ops.Min, ops.Mean)},
    ops.Product: "ReduceProd",
    ops.AnyTrue: "ReduceMax",
    ops.AllTrue: "ReduceMin",
}
_COMBINERS: dict[Any, str] = {ops.Add: "add", ops.Mul: "mul", ops.Maximum: "max", ops.Minimum: "min"}
_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def translate(g: Graph, node: Value) -> Tensor:
    if name := _SAME_OPERANDS.get(type(node)):
        return g.add(name, *node.inputs)
    match node:
        case ops.Activated(x, y):
            return _activated(g, node.activation, g.add(node.arithmetic.__name__, x, y))
        case ops.Layer():
            return _activated(g, node.activation, _layer(g, node))
        case ops.Elementwise():
            return _elementwise(g, node)
        case ops.Movement():
            return _movement(g, node)
        case ops.Bitcast():
            return _integer_bitcast(g, node)
        case ops.ShapeOf(x):
            return g.cast(g.add("Shape", x), I32)
        case ops.Iota(length):
            return g.add("Range", g.literal(0, I32), b.constant(length, I32), g.literal(1, I32))
        case ops.MatmulTransposed(x, y):
            return g.add("MatMul", x, g.transposed(y, *range(y.rank - 2), y.rank - 1, y.rank - 2))
        case ops.Pool() | ops.ResizeBilinear() | ops.DepthToSpace():
            return g.transposed(_on_an_image(g, node, g.transposed(node.x, *_CHANNELS_FIRST)), *_CHANNELS_LAST)
        case ops.Reduction(x, axes):
            operand = g.cast(x, I32) if x.dtype == BOOL else x
            result = g.add(
                _REDUCTIONS[type(node)], operand, g.literal(axes), keepdims=node.keepdims, noop_with_empty_axes=1
            )
            return g.add("Greater", result, g.literal(0, I32)) if x.dtype == BOOL else result
        case ops.Position(x, axis):
            return g.cast(g.add("ArgMax" if isinstance(node, ops.Argmax) else "ArgMin", x, axis=axis, keepdims=0), I32)
        case ops.Cumsum(x, axis):
            return g.add("CumSum", x, g.literal(axis), reverse=node.reverse)
        case ops.TopK(x, k):
            return g.cast(g.add("TopK", x, g.sizes([k]), outputs=2)[1], I32)
        case ops.Segments(x, segments):
            start = g.add("Expand", g.literal(ops.identity(node.repeats, x.dtype), x.dtype), g.sizes(node.shape))
            return _scattered(g, start, segments, x, x.shape, 0, reduction=_COMBINERS[node.repeats])
    raise NotImplementedError(node)


def _activated(g: Graph, activation: type[Value] | None, x: Tensor) -> Tensor:
    if activation is ops.Relu6:
        return g.add("Clip", x, g.literal(0, F32), g.literal(6, F32))
    return g.add("Relu", x) if activation else x


def _elementwise(g: Graph, node: ops.Elementwise) -> Tensor:
    def number(value: float) -> Tensor:
        return g.literal(value, node.dtype)

    match node:
        case ops.Relu6(x):
            return _activated(g, ops.Relu6, g.tensor(x))
        case ops.Square(x):
            return g.add("Mul", x, x)
        case ops.Rsqrt(x):
            return g.add("Reciprocal", g.add("Sqrt", x))
        case ops.LeakyRelu(x):
            return g.add("LeakyRelu", x, alpha=float(node.alpha))
        case ops.Gelu(x) if node.approximate:
            return g.tensor(x * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5)
        case ops.Gelu(x):  # in the form that ONNX Runtime fuses
            shifted = g.add("Add", g.add("Erf", g.add("Div", x, number(math.sqrt(2)))), number(1))
            return g.add("Mul", g.add("Mul", x, shifted), number(0.5))
        case ops.NotEqual(x, y):
            return g.add("Not", g.add("Equal", x, y))
        case ops.Cast(x):
            return g.cast(x, node.dtype)
        case ops.Select(condition, yes, no) if node.dtype == BOOL:
            return g.tensor((condition & yes) | (~condition & no))
        case ops.Select():
            return g.add("Where", *node.inputs)
        case ops.FloorDiv(x, y) if node.dtype == F32:
            return g.add("Floor", g.add("Div", x, y))
        case ops.FloorDiv(x, y):  # Div truncates
            return g.tensor(x / y - b.cast(b.not_equal(x % y, 0) & b.not_equal(x < 0, y < 0), node.dtype))
        case ops.FloorMod(x, y) if node.dtype == F32:  # of floats, Mod takes the dividend's sign
            rest = g.add("Mod", x, y, fmod=1)
            has_other_sign = g.add("Less", g.add("Mul", rest, b.sign(y)), number(0))
            return g.add("Where", has_other_sign, g.add("Add", rest, y), rest)
        case ops.FloorMod(x, y):
            return g.add("Mod", x, y)
        case ops.ShiftRight(x, y):  # BitShift takes only unsigned integers, so a negative one is inverted meanwhile
            sign = -b.cast(x < 0, I32)
            shifted = g.add("BitShift", g.cast(x ^ sign, U32), g.cast(y, U32), direction="RIGHT")
            return g.add("BitwiseXor", g.cast(shifted, I32), sign)
    raise NotImplementedError(node)


def _integer_bitcast(g: Graph, node: ops.Bitcast) -> Tensor:
    """A cast between integers keeps the low bits."""
    x, (before, after) = node.x, map(dtypes.bits, (node.x.dtype, node.dtype))
    if before == after:
        return g.cast(x, node.dtype)
    bits, last = g.cast(g.cast(x, dtypes.integer(before, signed=False)), U64), g.literal([-1])
    shifts = g.literal(range(0, max(before, after), min(before, after)), U64)
    if before > after:
        return g.cast(g.add("BitShift", g.add("Unsqueeze", bits, last), shifts, direction="RIGHT"), node.dtype)
    placed = g.add("BitShift", bits, shifts, direction="LEFT")
    parts = (g.add("Gather", placed, g.literal(i), axis=-1) for i in range(after // before))
    return g.cast(reduce(lambda p, q: g.add("BitwiseOr", p, q), parts), node.dtype)


def _movement(g: Graph, node: ops.Movement) -> Tensor:
    match node:
        case ops.Reshape(x):
            return g.reshaped(x, node.shape)
        case ops.Broadcast(x):
            return g.add("Expand", x, g.sizes(node.shape))
        case ops.Transpose(x, order):
            return g.transposed(x, *order)
        case ops.Reverse(x, axis):
            return g.add("Slice", x, *(g.literal([n]) for n in (-1, np.iinfo(I64).min, axis, -1)))
        case ops.Slice(x, start, stop, step):
            ends = (np.iinfo(I32).max if end == size else end for end, size in zip(stop, x.shape))
            return g.add("Slice", x, g.sizes(start), g.sizes(ends), g.literal(range(x.rank)), g.literal(step))
        case ops.Pad(x, fill, low, high):
            return g.add("Pad", x, g.sizes((*low, *high)), fill)
        case ops.Concatenate(parts, axis):
            return g.add("Concat", *parts, axis=axis)
        case ops.Gather(x, index, axis):
            return g.add("Gather", x, index, axis=axis)
        case ops.UpdateSlice(x):
            return _updated(g, node, g.tensor(x), x.shape)
    raise NotImplementedError(node)


def _updated(g: Graph, node: ops.UpdateSlice, x: Tensor, shape: dims.Shape) -> Tensor:
    """Takes the covered part of `x` along one axis, updates that along the other axes, and writes it back."""
    update = node.update
    axis = next((axis for axis, size in enumerate(update.shape) if size != shape[axis]), None)
    if axis is None:
        return g.tensor(update)
    size, first = update.shape[axis], b.slice_axis(node.start, 0, axis, axis + 1)
    positions, part = b.clip(first, 0, shape[axis] - size) + ops.Iota(size), dims.replaced(shape, axis, size)
    written = update if part == update.shape else _updated(g, node, g.add("Gather", x, positions, axis=axis), part)
    return _scattered(g, x, positions, written, part, axis)


def _scattered(
    g: Graph, x: Tensor, positions: Value, updates: Tensor | Value, shape: dims.Shape, axis: int, **combining: str
) -> Tensor:
    """Not ScatterND, whose threads race in ONNX Runtime if an index repeats. `shape` is that of the updates."""
    column = g.reshaped(positions, dims.replaced((1,) * len(shape), axis, shape[axis]))
    return g.add("ScatterElements", x, g.add("Expand", column, g.sizes(shape)), updates, axis=axis, **combining)


def _layer(g: Graph, node: ops.Layer) -> Tensor:
    x, weights, bias = node.x, node.weights, node.bias
    if isinstance(node, ops.Dense):
        product = g.add("MatMul", x, g.transposed(weights, 1, 0))
        return g.add("Add", product, bias) if bias.known is None or bias.data.any() else product
    image, window = g.transposed(x, *_CHANNELS_FIRST), weights.shape[1:3]
    if isinstance(node, ops.TransposedConv):
        whole = g.add("ConvTranspose", image, g.transposed(weights, 3, 0, 1, 2), strides=node.strides)
        slides = [Slide(size, stride) for size, stride in zip(window, node.strides)]
        low = [-each.same(size).low if node.padding == "SAME" else 0 for each, size in zip(slides, node.image)]
        full = [(size - 1) * each.stride + each.size for each, size in zip(slides, x.shape[1:3])]
        high = [size - made - before for size, made, before in zip(node.image, full, low)]
        return g.add("Add", g.transposed(_padded(g, whole, [*low, *high]), *_CHANNELS_LAST), bias)
    assert isinstance(node, ops.Convolution)
    is_depthwise, pads = isinstance(node, ops.DepthwiseConv), _pads(node)
    filters = g.transposed(weights, *((3, 0, 1, 2) if is_depthwise else _CHANNELS_FIRST))
    if not dims.is_static(pads):
        image, pads = _padded(g, image, pads), [0] * 4
    groups = x.shape[3] if is_depthwise else x.shape[3] // weights.shape[3]
    result = g.add(
        "Conv", image, filters, bias, strides=node.strides, dilations=node.dilations, pads=pads, group=groups
    )
    return g.transposed(result, *_CHANNELS_LAST)


def _pads(node: ops.Windowed) -> list[Dim]:
    down, across = node.slide(1), node.slide(2)
    return [down.low, across.low, down.high, across.high]


def _padded(g: Graph, image: Tensor, pads: Sequence[Dim], fill: float = 0) -> Tensor:
    """A negative amount crops."""
    return g.add("Pad", image, g.sizes([0, 0, *pads[:2], 0, 0, *pads[2:]]), g.literal(fill, F32))


def _on_an_image(g: Graph, node: Value, image: Tensor) -> Tensor:
    """With channels first."""
    match node:
        case ops.DepthToSpace(block=block):
            return g.add("DepthToSpace", image, blocksize=block, mode="DCR")
        case ops.ResizeBilinear():
            return g.add("Resize", image, "", "", g.sizes(node.shape[axis] for axis in _CHANNELS_FIRST), mode="linear")
    assert isinstance(node, ops.Pool)
    name, pads, sliding = type(node).__name__, _pads(node), {"kernel_shape": node.window, "strides": node.strides}
    if dims.is_static(pads):
        return g.add(name, image, pads=pads, **sliding)
    if isinstance(node, ops.MaxPool):
        return g.add(name, _padded(g, image, pads, -np.inf), **sliding)
    ones = g.add("Expand", g.literal(1, F32), g.sizes((1, 1, *node.x.shape[1:3])))
    return g.add("Div", *(g.add(name, _padded(g, each, pads), **sliding) for each in (image, ones)))
