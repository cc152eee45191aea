"""What TFLite Micro runs. The facts are those of its micro_mutable_op_resolver.h and its reference kernels."""

from __future__ import annotations

from collections.abc import Iterator

from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.backends.operators import Operator, is_quantized, operators, shape_of, type_of

_FLOAT = frozenset({"float32"})
_INT8 = _FLOAT | {"int8"}
_INT16 = _INT8 | {"int16"}
_INT32 = _INT16 | {"int32"}
_EVERY = _INT32 | {"bool", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float64", "complex64"}

TYPES: dict[str, frozenset[str]] = {
    **dict.fromkeys(("CEIL", "COS", "EXP", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "LOG", "NEG", "ROUND", "SIN"), _FLOAT),
    **dict.fromkeys(("SQRT", "SQUARE"), _FLOAT),
    **dict.fromkeys(("ADD_N", "ARG_MAX", "ARG_MIN", "CUMSUM", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "ELU"), _INT8),
    **dict.fromkeys(("GATHER", "GATHER_ND", "HARD_SWISH", "LOG_SOFTMAX", "MIRROR_PAD", "PRELU"), _INT8),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR", "L2_NORMALIZATION"), _INT8),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"), _INT16),
    **dict.fromkeys(("ABS", "RSQRT", "RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", "SOFTMAX"), _INT16),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "SUM", "RESIZE_NEAREST_NEIGHBOR"), _INT16),
    **dict.fromkeys(("SELECT_V2", "TRANSPOSE", "QUANTIZE", "DEQUANTIZE"), _INT16),
    **dict.fromkeys(("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "PAD", "PADV2", "DYNAMIC_UPDATE_SLICE"), _INT32),
    **dict.fromkeys(("PACK", "UNPACK", "SPLIT", "SPLIT_V", "FILL"), _INT8 | {"int32"}),
    "DIV": _INT8 | {"int32"},
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), _INT32 | {"int64"}),
    **dict.fromkeys(("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), _INT8 | {"int32", "int64"}),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL"), _INT8 | {"int32", "int64", "bool"}),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "REDUCE_ALL"), frozenset({"bool"})),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _INT32 | {"bool"}),
    **dict.fromkeys(("CONCATENATION", "REVERSE_V2"), _INT32 | {"bool", "int64"}),
    "CAST": _INT32 | {"bool", "uint32"},
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BROADCAST_TO", "SHAPE", "WHILE", "IF"), _EVERY),
}
"""Its ops, and the types of data that each one takes."""

MOST_AXES = 4
"""Some kernels take five, but none that broadcasts."""
MOST_PARTS = 10
"""Of one concatenation."""

_DATA_POSITIONS = {"SELECT_V2": 1, "TRANSPOSE_CONV": 2, "SPLIT": 1, "FILL": 1}
_ANY_RANK = ("RESHAPE", "WHILE", "IF")
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
}


def misfits(model: ModelFile) -> Iterator[tuple[Operator, str]]:
    """Each operator that TFLite Micro would not run, and why."""
    return ((op, reason) for op in operators(model) if (reason := next(_reasons(op), None)))


def _reasons(op: Operator) -> Iterator[str]:
    if op.name not in TYPES:
        yield "TFLite Micro has no such op."
        return
    tensors, data = (*op.inputs, *op.outputs), op.inputs[_DATA_POSITIONS.get(op.name, 0) :][:1]
    if any(x.shapeSignature is not None and -1 in x.shapeSignature for x in tensors):
        yield "TFLite Micro cannot resize a tensor. Pin symbolic dimensions with `dims`."
    for x in data:
        if type_of(x) not in TYPES[op.name]:
            yield f"TFLite Micro does not compute this on {type_of(x)}."
        if type_of(x) == "float32" and any(each.buffer and is_quantized(each) for each in op.inputs):
            yield "TFLite Micro has no kernels for float data with integer weights."
    if op.name == "CAST" and type_of(op.outputs[0]) not in TYPES["CAST"] - {"bool"}:
        yield f"TFLite Micro does not cast to {type_of(op.outputs[0])}."
    if op.name not in _ANY_RANK and (rank := max(len(shape_of(x)) for x in tensors)) > MOST_AXES:
        yield f"TFLite Micro takes up to {MOST_AXES} axes, and this has {rank}."
    if op.name == "CONCATENATION" and len(op.inputs) > MOST_PARTS:
        yield f"TFLite Micro joins up to {MOST_PARTS} tensors, and this has {len(op.inputs)}."


def registrations(model: ModelFile) -> list[str]:
    """The methods of `MicroMutableOpResolver` that a program must call, such as `AddConv2D`."""
    names = {op.name for op in operators(model)}
    return sorted("Add" + _IRREGULAR_METHODS.get(name, name.title().replace("_", "")) for name in names)
