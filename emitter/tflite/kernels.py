"""The builtin ops, each declared once.

Versions and releases are those of LiteRT's converter/tools/versioning, and ranks and types were measured on
tflite-runtime 2.14. DIV runs on integers too, but fails on a divisor that was rounded to zero.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Shape, Value, dims, ops
from jax2tflite.emitter.tflite.tensors import is_quantized, shape_of, type_of

BUILTIN_NAMES: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}

_FLOAT, _BOOL = {"float32"}, {"bool"}
_WORDS = {"float32", "int32"}
_NUMBERS = _WORDS | {"int64"}
_CARRIERS = _NUMBERS | _BOOL
_INT4_BLOCKS = 14
"""LiteRT's rules give blocks of int4 no version, though old runtimes cannot run them. This is the op's newest."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    op: type[Value] | None = None
    """The IR op that it computes. Without one, only the quantizer or the TFLite converter makes it."""
    types: Container[str] | None = None
    """The unquantized data types that it computes correctly. None stands for all."""
    _: dataclasses.KW_ONLY
    when: Callable[[Any], bool] = lambda _: True
    """Of several kernels for one op, the first for which this is true is selected."""
    options: Callable[[Any], Any] = lambda _: None
    most_axes: int = 99
    broadcasts: int = 99
    """Past this rank, tflite-runtime 2.14 aborts or is wrong if the operands' shapes differ."""
    data: int = 0
    """The position of the operand whose type selects the kernel. A layer has its weights at 1, and its bias last."""
    is_layer: bool = False
    output_axis: int = 0
    """The axis of a layer's weights that counts its channels."""
    integer: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The quantized types in which it is dependable, and the version that each needs."""
    needs: Callable[[Any], int] = lambda _: 1
    """The version that a use, an `Operator`, needs for other reasons."""
    since: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """The release that brought each version, if after 1.14. Other versions came with the one before."""

    @property
    def code(self) -> int:
        return int(getattr(schema.BuiltinOperator, self.name))

    def version(self, use: Any) -> int:
        return max(self.integer.get(type_of(use.outputs[0]), 1), self.needs(use))

    def first_release(self, version: int) -> str:
        return max(["1.14", *(release for each, release in self.since.items() if each <= version)], key=release_of)

    def cannot_broadcast(self, shapes: Sequence[Shape]) -> bool:
        return any(len(shape) > self.broadcasts and shape != other for shape in shapes for other in shapes)


def _ints(int8: int, int16: int) -> dict[str, int]:
    return {"int8": int8, "int16": int16}


def _by_data(rank_5: int = 1, **by_type: int) -> Callable[[Any], int]:
    return lambda use: max(by_type.get(type_of(use.inputs[0]), 1), rank_5 if len(shape_of(use.inputs[0])) > 4 else 1)


def _cast_version(use: Any) -> int:
    ladder = {"float64": 5, "float16": 5, "uint16": 4, "int8": 3, "uint32": 2}
    return max(ladder.get(type_of(x), 1) for x in (*use.inputs, *use.outputs))


def _is_hybrid(use: Any) -> bool:
    return is_quantized(use.inputs[1]) and not is_quantized(use.inputs[0])


def _has_many_scales(tensor: Any) -> bool:
    return is_quantized(tensor) and len(tensor.quantization.scale) > 1


def _dense_version(use: Any) -> int:
    if type_of(use.inputs[1]) == "int4":
        return _INT4_BLOCKS
    if _is_hybrid(use):
        return 12 if _has_many_scales(use.inputs[1]) else 9
    return 5 if use.options.keepNumDims else 1


def _conv_version(use: Any) -> int:
    has_groups = shape_of(use.inputs[0])[3] != shape_of(use.inputs[1])[3]
    return 6 if has_groups else 5 if _is_hybrid(use) else 1


def _depthwise_version(use: Any) -> int:
    return 6 if _is_hybrid(use) else 2 if (use.options.dilationHFactor, use.options.dilationWFactor) != (1, 1) else 1


def _dequantize_version(use: Any) -> int:
    return 5 if _has_many_scales(use.inputs[0]) else 2 if type_of(use.inputs[0]) == "int8" else 3


def _fused(table: Any, node: Value, **fields: Any) -> Any:
    name = activation.name if (activation := getattr(node, "activation", None)) else "none"
    return table(fusedActivationFunction=getattr(schema.ActivationFunctionType, name.upper()), **fields)


def _sliding(table: Any, node: Any, **fields: Any) -> Any:
    down, across = node.strides
    return _fused(table, node, padding=getattr(schema.Padding, node.padding), strideH=down, strideW=across, **fields)


def _dilated(table: Any, node: Any, **fields: Any) -> Any:
    return _sliding(table, node, dilationHFactor=node.dilations[0], dilationWFactor=node.dilations[1], **fields)


def _pool(node: ops.Pool) -> Any:
    return _sliding(schema.Pool2DOptionsT, node, filterHeight=node.window[0], filterWidth=node.window[1])


def _reducer(node: ops.Reduction) -> Any:
    return schema.ReducerOptionsT(keepDims=node.keepdims)


def _product(node: ops.MatrixProduct) -> Any:
    return schema.BatchMatMulOptionsT(adjY=isinstance(node, ops.MatmulTransposed))


def _is_dense_box(node: ops.Slice) -> bool:
    return dims.is_static((*node.x.shape, *node.start, *node.stop)) and set(node.step) == {1}


_INT32 = schema.TensorType.INT32
_PADS = {3: "2.4", 4: "2.6", 5: "2.20"}

# fmt: off
KERNELS = (
    Kernel("ABS", ops.Abs, _FLOAT, integer=_ints(2, 3), since={2: "2.4", 3: "2.5", 4: "2.6", 5: "2.12"}),
    Kernel("NEG", ops.Neg, _NUMBERS),
    Kernel("SIGN", ops.Sign, _WORDS, needs=_by_data(int32=2), since={1: "2.11", 2: "2.12"}),
    *(Kernel(op.name.upper(), op, _FLOAT) for op in (ops.Floor, ops.Ceil, ops.Round, ops.Square, ops.Sin, ops.Cos)),
    Kernel("SQRT", ops.Sqrt, _FLOAT, since={2: "2.21"}),
    Kernel("RSQRT", ops.Rsqrt, _FLOAT, integer={"int8": 2}, since={2: "2.5", 3: "2.15"}),
    Kernel("EXP", ops.Exp, _FLOAT, integer=_ints(2, 2), since={2: "2.12"}),
    Kernel("LOG", ops.Log, _FLOAT, integer=_ints(2, 2), since={2: "2.15"}),
    Kernel("TANH", ops.Tanh, _FLOAT, integer=_ints(2, 3), since={3: "2.3"}),
    Kernel("LOGISTIC", ops.Logistic, _FLOAT, integer=_ints(2, 3), since={3: "2.3"}),
    Kernel("RELU", ops.Relu, _FLOAT, integer=_ints(2, 3), since={2: "2.1", 3: "2.5"}),
    Kernel("RELU6", ops.Relu6, _FLOAT, integer=_ints(2, 3), since={3: "2.5"}),
    Kernel("ELU", ops.Elu, _FLOAT, integer={"int8": 1}),
    Kernel("HARD_SWISH", ops.HardSwish, _FLOAT, integer={"int8": 1}, since={1: "1.15"}),
    Kernel("LEAKY_RELU", ops.LeakyRelu, _FLOAT, options=lambda x: schema.LeakyReluOptionsT(x.alpha),
           integer=_ints(2, 2), since={2: "2.3"}),
    Kernel("GELU", ops.Gelu, _FLOAT, options=lambda x: schema.GeluOptionsT(x.approximate), integer={"int8": 2},
           since={1: "2.9"}),
    Kernel("FAKE_QUANT", ops.FakeQuantize, _FLOAT, options=lambda x: schema.FakeQuantOptionsT(x.low, x.high, x.bits)),
    Kernel("REAL", ops.Real, since={1: "2.5"}),
    Kernel("IMAG", ops.Imag, since={1: "2.5"}),
    Kernel("CAST", ops.Cast, needs=_cast_version,
           since={2: "2.7", 3: "2.8", 4: "2.9", 5: "2.12", 6: "2.15", 7: "2.17", 8: "2.21"}),
    Kernel("BITCAST", ops.Bitcast, since={1: "2.13"}),

    Kernel("ADD", ops.Add, _NUMBERS, options=partial(_fused, schema.AddOptionsT), broadcasts=6, integer=_ints(2, 3),
           needs=_by_data(int64=4), since={3: "2.4", 4: "2.6", 5: "2.13", 6: "2.23"}),
    Kernel("SUB", ops.Sub, _NUMBERS, options=partial(_fused, schema.SubOptionsT), broadcasts=5, integer=_ints(2, 5),
           needs=_by_data(int64=4), since={3: "2.3", 4: "2.4"}),
    Kernel("MUL", ops.Mul, _NUMBERS, options=partial(_fused, schema.MulOptionsT), broadcasts=4, integer=_ints(3, 4),
           needs=_by_data(int64=5), since={3: "1.15", 4: "2.3", 5: "2.6", 6: "2.11", 7: "2.13", 8: "2.23"}),
    Kernel("DIV", ops.Div, _WORDS, options=partial(_fused, schema.DivOptionsT), broadcasts=5, since={2: "2.3"}),
    Kernel("FLOOR_DIV", ops.FloorDiv, _WORDS, broadcasts=4, needs=_by_data(float32=2), since={3: "2.13"}),
    Kernel("FLOOR_MOD", ops.FloorMod, _NUMBERS, broadcasts=4, since={2: "2.13"}),
    Kernel("POW", ops.Pow, _WORDS, broadcasts=4),
    Kernel("ATAN2", ops.Atan2, _FLOAT, broadcasts=0, since={1: "2.10"}),
    Kernel("MAXIMUM", ops.Maximum, _NUMBERS, broadcasts=5, integer=_ints(2, 4), since={3: "2.3"}),
    Kernel("MINIMUM", ops.Minimum, _NUMBERS, broadcasts=5, integer=_ints(2, 4), since={3: "2.3"}),
    Kernel("EQUAL", ops.Equal, _CARRIERS, broadcasts=4, since={3: "2.3", 4: "2.13", 5: "2.21"}),
    Kernel("NOT_EQUAL", ops.NotEqual, _CARRIERS, broadcasts=4),
    Kernel("LESS", ops.Less, _NUMBERS, broadcasts=4),
    Kernel("LESS_EQUAL", ops.LessEqual, _NUMBERS, broadcasts=4),
    Kernel("LOGICAL_NOT", ops.Not, _BOOL),
    Kernel("LOGICAL_AND", ops.And, _BOOL, broadcasts=4),
    Kernel("LOGICAL_OR", ops.Or, _BOOL, broadcasts=4),
    Kernel("BITWISE_XOR", ops.Xor, {"int32"}, broadcasts=4, since={1: "2.13"}),
    Kernel("RIGHT_SHIFT", ops.ShiftRight, {"int32"}, broadcasts=4, since={1: "2.13"}),
    Kernel("SELECT_V2", ops.Select, _CARRIERS, broadcasts=5, data=1, integer=_ints(1, 1), since={1: "2.2", 2: "2.12"}),

    Kernel("SHAPE", ops.ShapeOf, options=lambda _: schema.ShapeOptionsT(_INT32)),
    Kernel("RANGE", ops.Iota),
    Kernel("RESHAPE", ops.Reshape, integer=_ints(1, 1)),
    Kernel("BROADCAST_TO", ops.Broadcast, most_axes=8, integer=_ints(3, 3), needs=lambda _: 2,
           since={2: "2.5", 4: "2.23"}),
    Kernel("TILE", ops.Tile, _CARRIERS),
    Kernel("TRANSPOSE", ops.Transpose, most_axes=6, integer=_ints(2, 5), needs=_by_data(rank_5=4, bool=3),
           since={3: "1.15", 4: "2.3", 5: "2.4", 6: "2.12", 7: "2.15", 8: "2.22"}),
    Kernel("REVERSE_V2", ops.Reverse, integer=_ints(3, 1), needs=_by_data(bool=2), since={2: "2.2", 3: "2.5"}),
    Kernel("SLICE", ops.Slice, when=_is_dense_box, most_axes=5, integer=_ints(2, 4), needs=_by_data(rank_5=5),
           since={4: "2.4", 5: "2.5", 6: "2.14", 7: "2.21"}),
    Kernel("STRIDED_SLICE", ops.Slice, options=lambda x: schema.StridedSliceOptionsT(endMask=x.end_mask), most_axes=5,
           integer=_ints(2, 2), needs=_by_data(rank_5=4, bool=3),
           since={3: "2.1", 4: "2.2", 5: "2.5", 6: "2.6", 7: "2.14"}),
    Kernel("DYNAMIC_UPDATE_SLICE", ops.UpdateSlice, _CARRIERS | {"int8"}, since={1: "2.9", 2: "2.17"}),
    Kernel("CONCATENATION", ops.Concatenate, options=lambda x: schema.ConcatenationOptionsT(x.axis),
           integer=_ints(2, 3), since={3: "2.3", 4: "2.14", 5: "2.21"}),
    Kernel("PAD", ops.Pad, _NUMBERS, when=lambda x: x.fill.is_constant and not any(x.fill.data.tobytes()), most_axes=5,
           integer=_ints(2, 3), needs=_by_data(rank_5=4), since=_PADS),
    Kernel("PADV2", ops.Pad, _NUMBERS, most_axes=5, integer=_ints(2, 3), needs=_by_data(rank_5=4), since=_PADS),
    Kernel("GATHER", ops.Gather, options=lambda x: schema.GatherOptionsT(x.axis), integer=_ints(2, 4),
           needs=_by_data(bool=3), since={3: "1.15", 4: "2.4", 5: "2.5", 6: "2.13", 7: "2.15"}),

    Kernel("SUM", ops.Sum, _NUMBERS, options=_reducer, integer={"int8": 2}, since={2: "1.15"}),
    Kernel("MEAN", ops.Mean, _FLOAT, options=_reducer, integer=_ints(2, 3), since={3: "2.4"}),
    Kernel("REDUCE_PROD", ops.Product, _NUMBERS, options=_reducer),
    Kernel("REDUCE_MAX", ops.Max, _NUMBERS, options=_reducer, integer=_ints(2, 3), since={3: "2.5"}),
    Kernel("REDUCE_MIN", ops.Min, _NUMBERS, options=_reducer, integer=_ints(2, 3), since={3: "2.5"}),
    Kernel("REDUCE_ANY", ops.AnyTrue, _BOOL, options=_reducer),
    Kernel("REDUCE_ALL", ops.AllTrue, _BOOL, options=_reducer, since={1: "2.6"}),
    Kernel("ARG_MAX", ops.Argmax, _WORDS, options=lambda _: schema.ArgMaxOptionsT(_INT32), integer={"int8": 2},
           needs=_by_data(int8=2), since={3: "2.9"}),
    Kernel("ARG_MIN", ops.Argmin, _WORDS, options=lambda _: schema.ArgMinOptionsT(_INT32), since={3: "2.9"}),
    Kernel("CUMSUM", ops.Cumsum, _NUMBERS, options=lambda x: schema.CumsumOptionsT(reverse=x.reverse),
           since={1: "2.4"}),
    Kernel("SCATTER_ND", ops.SegmentSum, _NUMBERS, since={1: "2.1"}),
    Kernel("UNSORTED_SEGMENT_PROD", ops.SegmentProduct, _WORDS, since={1: "2.10"}),
    Kernel("UNSORTED_SEGMENT_MAX", ops.SegmentMax, _WORDS, since={1: "2.10"}),
    Kernel("UNSORTED_SEGMENT_MIN", ops.SegmentMin, _WORDS, since={1: "2.11"}),
    Kernel("TOPK_V2", ops.TopK, _NUMBERS),
    Kernel("SOFTMAX", ops.Softmax, _FLOAT, options=lambda _: schema.SoftmaxOptionsT(beta=1.0), integer=_ints(2, 3),
           since={3: "2.3"}),
    Kernel("LOG_SOFTMAX", ops.LogSoftmax, _FLOAT, integer={"int8": 2}),

    Kernel("BATCH_MATMUL", ops.MatrixProduct, _FLOAT, options=_product, most_axes=5, is_layer=True, integer=_ints(2, 3),
           since={1: "2.3", 3: "2.4", 4: "2.5"}),
    Kernel("FULLY_CONNECTED", ops.Dense, _FLOAT, is_layer=True, integer=_ints(4, 7), needs=_dense_version,
           options=lambda x: _fused(schema.FullyConnectedOptionsT, x, keepNumDims=x.rank != 2),
           since={5: "2.0", 6: "2.1", 7: "2.3", 10: "2.11", 11: "2.15", 12: "2.17", 13: "2.18", 14: "2.21"}),
    Kernel("CONV_2D", ops.Conv, _FLOAT, options=partial(_dilated, schema.Conv2DOptionsT), is_layer=True,
           integer=_ints(3, 4), needs=_conv_version, since={4: "2.3", 5: "2.4", 6: "2.9", 7: "2.11", 8: "2.15"}),
    Kernel("DEPTHWISE_CONV_2D", ops.DepthwiseConv, _FLOAT, is_layer=True, output_axis=3, integer=_ints(3, 5),
           options=lambda x: _dilated(schema.DepthwiseConv2DOptionsT, x, depthMultiplier=x.channels // x.x.shape[3]),
           needs=_depthwise_version, since={4: "2.2", 5: "2.3", 7: "2.11"}),
    Kernel("TRANSPOSE_CONV", ops.TransposedConv, _FLOAT, options=partial(_sliding, schema.TransposeConvOptionsT),
           is_layer=True, data=2, needs=lambda use: 4 if use.options.fusedActivationFunction else 3,
           integer=_ints(2, 3), since={2: "2.2", 3: "2.3", 4: "2.13", 5: "2.15"}),
    Kernel("MAX_POOL_2D", ops.MaxPool, _FLOAT, options=_pool, integer=_ints(2, 3), since={3: "2.3"}),
    Kernel("AVERAGE_POOL_2D", ops.AveragePool, _FLOAT, options=_pool, integer=_ints(2, 3), since={3: "2.3"}),
    Kernel("RESIZE_BILINEAR", ops.ResizeBilinear, _FLOAT, integer=_ints(2, 4), needs=lambda _: 3,
           options=lambda _: schema.ResizeBilinearOptionsT(halfPixelCenters=True), since={3: "2.2", 4: "2.5"}),
    Kernel("RESIZE_NEAREST_NEIGHBOR", ops.ResizeNearest, _FLOAT, integer=_ints(2, 4), needs=lambda _: 3,
           options=lambda _: schema.ResizeNearestNeighborOptionsT(halfPixelCenters=True), since={3: "2.3", 4: "2.4"}),
    Kernel("DEPTH_TO_SPACE", ops.DepthToSpace, _FLOAT, options=lambda x: schema.DepthToSpaceOptionsT(x.block),
           integer={"int8": 2}, since={1: "2.1", 2: "2.5"}),
    Kernel("WHILE", ops.While, since={1: "1.15"}),
    Kernel("IF", ops.If, since={1: "1.15"}),
    Kernel("CALL_ONCE", since={1: "2.5"}),
    *(Kernel(name, since={1: "2.6"}) for name in ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")),

    Kernel("QUANTIZE", needs=lambda use: 2 if type_of(use.outputs[0]) == "int16" else 1,
           since={2: "1.15", 3: "2.7", 4: "2.21"}),
    Kernel("DEQUANTIZE", needs=_dequantize_version, since={3: "1.15", 4: "2.2", 5: "2.7", 6: "2.18", 7: "2.21"}),
    Kernel("SQUARED_DIFFERENCE", broadcasts=4, integer={"int8": 2}, since={2: "2.5"}),
    Kernel("GREATER", broadcasts=4),
    Kernel("GREATER_EQUAL", broadcasts=4),
    Kernel("SELECT", data=1, since={3: "2.12"}),
    Kernel("FILL", data=1, since={2: "2.3", 3: "2.5", 4: "2.12"}),
    Kernel("SPLIT", data=1),
    Kernel("RELU_0_TO_1", since={1: "2.10"}),
    Kernel("RFFT2D", since={1: "2.5"}),
    Kernel("STABLEHLO_COMPOSITE", since={1: "2.17"}),
)
# fmt: on


@cache
def kernel_named(name: str) -> Kernel:
    """Another converter's model may have any builtin."""
    undeclared = Kernel(name, since={1: "2.16"} if name.startswith("STABLEHLO_") else {})
    return next((kernel for kernel in KERNELS if kernel.name == name), undeclared)


@cache
def _kernels_of(op: Any) -> list[Kernel]:
    """The kernels of the op's class, or else of its nearest base class that has any."""
    return next(filter(None, ([kernel for kernel in KERNELS if kernel.op is base] for base in op.__mro__)), [])


def kernel_for(node: Value) -> Kernel | None:
    op: Any = node.arithmetic if isinstance(node, ops.Activated) else type(node)
    return next((kernel for kernel in _kernels_of(op) if kernel.when(node)), None)


def release_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def oldest_runtime(operator_codes: Iterable[Any]) -> str:
    """The first release that has all of these `OperatorCodeT`."""
    used = [(kernel_named(BUILTIN_NAMES.get(code.builtinCode, "")), code.version) for code in operator_codes]
    return max(["1.14", *(kernel.first_release(version) for kernel, version in used)], key=release_of) + ".0"
