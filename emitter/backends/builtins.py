"""The builtin for each op of a finished program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.graph import Array, Value


class Builtin(NamedTuple):
    name: str
    inputs: Sequence[Value | Array]
    options: Any = None


def _ints(numbers: Any) -> Array:
    return np.array(numbers, np.int32)


def _fused(activation: str | None) -> dict[str, int]:
    return {"fusedActivationFunction": getattr(schema.ActivationFunctionType, (activation or "none").upper())}


def _sliding(padding: str, strides: Sequence[int], activation: str | None = None, **attrs: Any) -> dict[str, int]:
    fields = {"padding": getattr(schema.Padding, padding), "strideH": strides[0], "strideW": strides[1]}
    fields |= dict(zip(("dilationHFactor", "dilationWFactor"), attrs.get("dilations", ())))
    fields |= dict(zip(("filterHeight", "filterWidth"), attrs.get("window", ())))
    return fields | _fused(activation)


def _plain(name: str, options: Callable[..., Any] = lambda: None) -> Callable[..., Builtin]:
    """The inputs as they are, and options made from the attributes."""
    return lambda *inputs, **attrs: Builtin(name, inputs, options(**attrs))


def _sized(name: str) -> Callable[..., Builtin]:
    """The inputs say all that the attributes do."""
    return lambda *inputs, **_: Builtin(name, inputs)


def _arithmetic(name: str, options: Any) -> Callable[..., Builtin]:
    return _plain(name, lambda activation=None: options(**_fused(activation)))


def _reduction(name: str) -> Callable[..., Builtin]:
    return lambda x, axes, keepdims=True: Builtin(name, [x, _ints(axes)], schema.ReducerOptionsT(keepDims=keepdims))


def _position(name: str, options: Any) -> Callable[..., Builtin]:
    return lambda x, axis: Builtin(name, [x, _ints(axis)], options(outputType=schema.TensorType.INT32))


def _slice(
    x: Value, begin: Value, end: Value, start: dims.Shape, stop: dims.Shape, step: Sequence[int], end_mask: int = 0
) -> Builtin:
    if dims.is_static((*x.shape, *start, *stop)) and set(step) == {1}:
        return Builtin("SLICE", [x, begin, _ints(stop) - _ints(start)])
    return Builtin("STRIDED_SLICE", [x, begin, end, _ints(step)], schema.StridedSliceOptionsT(endMask=end_mask))


def _pad(x: Value, fill: Value, amounts: Value, **_: Any) -> Builtin:
    is_zero = fill.is_constant and not any(fill.data.tobytes())
    return Builtin("PAD", [x, amounts]) if is_zero else Builtin("PADV2", [x, amounts, fill])


def _depthwise(x: Value, filters: Value, bias: Value, **attrs: Any) -> Builtin:
    options = schema.DepthwiseConv2DOptionsT(depthMultiplier=filters.shape[3] // x.shape[3], **_sliding(**attrs))
    return Builtin("DEPTHWISE_CONV_2D", [x, filters, bias], options)


_NAMESAKES = (
    *("abs", "neg", "sign", "floor", "ceil", "round", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh"),
    *("logistic", "relu", "relu6", "elu", "hard_swish", "floor_div", "floor_mod", "pow", "atan2", "maximum", "minimum"),
    *("equal", "not_equal", "less", "less_equal", "real", "imag", "log_softmax", "cast", "bitcast", "reshape"),
)

BUILTINS: dict[str, Callable[..., Builtin]] = {
    **{name: _sized(name.upper()) for name in _NAMESAKES},
    "add": _arithmetic("ADD", schema.AddOptionsT),
    "sub": _arithmetic("SUB", schema.SubOptionsT),
    "mul": _arithmetic("MUL", schema.MulOptionsT),
    "div": _arithmetic("DIV", schema.DivOptionsT),
    "gelu": _plain("GELU", schema.GeluOptionsT),
    "leaky_relu": _plain("LEAKY_RELU", schema.LeakyReluOptionsT),
    "not": _plain("LOGICAL_NOT"),
    "and": _plain("LOGICAL_AND"),
    "or": _plain("LOGICAL_OR"),
    "xor": _plain("BITWISE_XOR"),
    "shift_right": _plain("RIGHT_SHIFT"),
    "select": _plain("SELECT_V2"),
    "shape": _plain("SHAPE", lambda: schema.ShapeOptionsT(outType=schema.TensorType.INT32)),
    "iota": lambda limit, size: Builtin("RANGE", [_ints(0), limit, _ints(1)]),
    "broadcast": _sized("BROADCAST_TO"),
    "tile": _sized("TILE"),
    "transpose": lambda x, order: Builtin("TRANSPOSE", [x, _ints(order)]),
    "reverse": lambda x, axis: Builtin("REVERSE_V2", [x, _ints([axis])]),
    "slice": _slice,
    "update_slice": _plain("DYNAMIC_UPDATE_SLICE"),
    "concatenate": _plain("CONCATENATION", schema.ConcatenationOptionsT),
    "pad": _pad,
    "gather": _plain("GATHER", schema.GatherOptionsT),
    "sum": _reduction("SUM"),
    "product": _reduction("REDUCE_PROD"),
    "max": _reduction("REDUCE_MAX"),
    "min": _reduction("REDUCE_MIN"),
    "any": _reduction("REDUCE_ANY"),
    "all": _reduction("REDUCE_ALL"),
    "mean": _reduction("MEAN"),
    "argmax": _position("ARG_MAX", schema.ArgMaxOptionsT),
    "argmin": _position("ARG_MIN", schema.ArgMinOptionsT),
    "cumsum": lambda x, axis, reverse: Builtin("CUMSUM", [x, _ints(axis)], schema.CumsumOptionsT(reverse=reverse)),
    "segment_sum": lambda rows, segments, shape, count: Builtin("SCATTER_ND", [segments, rows, shape]),
    "segment_product": _sized("UNSORTED_SEGMENT_PROD"),
    "segment_max": _sized("UNSORTED_SEGMENT_MAX"),
    "segment_min": _sized("UNSORTED_SEGMENT_MIN"),
    "top_k": _sized("TOPK_V2"),
    "softmax": _plain("SOFTMAX", lambda: schema.SoftmaxOptionsT(beta=1.0)),
    "matmul": _plain(
        "BATCH_MATMUL",
        lambda transpose_x=False, transpose_y=False: schema.BatchMatMulOptionsT(transpose_x, transpose_y),
    ),
    "dense": lambda x, weights, bias, activation=None: Builtin(
        "FULLY_CONNECTED",
        [x, weights, bias],
        schema.FullyConnectedOptionsT(keepNumDims=x.rank != 2, **_fused(activation)),
    ),
    "conv": _plain("CONV_2D", lambda **attrs: schema.Conv2DOptionsT(**_sliding(**attrs))),
    "depthwise_conv": _depthwise,
    "transposed_conv": lambda x, filters, bias, shape, **attrs: Builtin(
        "TRANSPOSE_CONV", [shape, filters, x, bias], schema.TransposeConvOptionsT(**_sliding(**attrs))
    ),
    "max_pool": _plain("MAX_POOL_2D", lambda **attrs: schema.Pool2DOptionsT(**_sliding(**attrs))),
    "average_pool": _plain("AVERAGE_POOL_2D", lambda **attrs: schema.Pool2DOptionsT(**_sliding(**attrs))),
    "resize_bilinear": _plain("RESIZE_BILINEAR", lambda size: schema.ResizeBilinearOptionsT(halfPixelCenters=True)),
    "resize_nearest": _plain(
        "RESIZE_NEAREST_NEIGHBOR", lambda size: schema.ResizeNearestNeighborOptionsT(halfPixelCenters=True)
    ),
    "depth_to_space": _plain("DEPTH_TO_SPACE", lambda block: schema.DepthToSpaceOptionsT(blockSize=block)),
}
