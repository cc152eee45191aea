"""What LiteRT's GPU delegate takes.

The facts are those of delegates/gpu/common/model_builder.cc and tools/versioning/gpu_compatibility.cc. They include
what the delegate accepts and then fails on or ignores, such as a matrix product's flags for transposition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.backends.operators import Operator, is_quantized, operators, shape_of, type_of

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_SELECTS = ("SELECT", "SELECT_V2")
_ANY = 99

NEWEST_VERSIONS: dict[str, int] = {
    **dict.fromkeys(("ABS", "COS", "ELU", "EXP", "FLOOR", "GELU", "LOG", "LOGISTIC", "NEG", "RSQRT", "SIGN"), 2),
    **dict.fromkeys(("SIN", "SQRT", "SQUARE", "TANH", "ADD", "ADD_N", "DIV", "FLOOR_DIV", "FLOOR_MOD", "POW"), 2),
    **dict.fromkeys(("SUB", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "LOGICAL_AND", *COMPARISONS), 2),
    **dict.fromkeys(("RELU", "RELU6", "RELU_0_TO_1", "LEAKY_RELU", "SOFTMAX", "AVERAGE_POOL_2D", "MAX_POOL_2D"), 2),
    **dict.fromkeys(("CONCATENATION", "PAD", "PADV2", "MIRROR_PAD", "SLICE", "SPACE_TO_DEPTH", "QUANTIZE"), 2),
    **dict.fromkeys(("CUMSUM", "GATHER", "ONE_HOT", "PRELU", "RESHAPE", *_SELECTS), 1),
    **dict.fromkeys(("MUL", "DEQUANTIZE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE_CONV"), 3),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE"), 4),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), 6),
    "FULLY_CONNECTED": 9,
    **dict.fromkeys(("BATCH_MATMUL", "CAST", "DEPTH_TO_SPACE", "HARD_SWISH", "PACK", "RELU_N1_TO_1", "TILE"), _ANY),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), _ANY),
}
"""The delegate's ops, and the newest version of each that it takes."""

LEAST_RANKS = {"SLICE": 3, "STRIDED_SLICE": 3, "PAD": 3, "PADV2": 3, "TRANSPOSE": 2, "SOFTMAX": 2}
MOST_AXES = 4

_TAKE_SIZES = ("RESHAPE", "SLICE", "STRIDED_SLICE", "PAD", "PADV2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_CASTS = {("bool", "float32"), ("float32", "bool"), ("int32", "float32"), ("float32", "int32")}


def misfits(model: ModelFile) -> Iterator[tuple[Operator, str]]:
    """Each operator that the delegate would leave to the CPU, and why."""
    checker = _Checker(model)
    for op in operators(model):
        if not checker.is_constant(op.outputs[0]) and (reason := next(checker.reasons(op), None)):
            yield op, reason


class _Checker:
    def __init__(self, model: ModelFile) -> None:
        self.readers: dict[Any, list[Operator]] = defaultdict(list)
        self.halves = set()
        for op in operators(model):
            for x in op.inputs:
                self.readers[x].append(op)
            if op.name == "DEQUANTIZE" and type_of(op.inputs[0]) == "float16" and op.inputs[0].buffer:
                self.halves.add(op.outputs[0])

    def is_constant(self, tensor: Any) -> bool:
        """The delegate reads float16 weights through their DEQUANTIZE."""
        return bool(tensor.buffer) or tensor in self.halves

    def reasons(self, op: Operator) -> Iterator[str]:
        if op.name not in NEWEST_VERSIONS:
            yield "The GPU delegate has no such op."
            return
        computed = [x for x in (*op.inputs, *op.outputs) if not self.is_constant(x)]
        if (rank := max(len(shape_of(x)) for x in (*op.inputs, *op.outputs))) > MOST_AXES:
            yield f"The GPU delegate takes up to {MOST_AXES} axes, and this has {rank}."
        if op.name in _TAKE_SIZES and not all(map(self.is_constant, op.inputs[1:])):
            yield "The GPU delegate needs constant sizes here. Pin symbolic dimensions with `dims`."
        for x in computed:
            if type_of(x) != "float32" and not (is_quantized(x) and type_of(x) == "int8") and not _is_special(op, x):
                yield f"The GPU delegate does not compute this on {type_of(x)}."
        if op.version > NEWEST_VERSIONS[op.name]:
            yield f"The GPU delegate takes this op up to version {NEWEST_VERSIONS[op.name]}, not {op.version}."
        least = LEAST_RANKS.get(op.name, 1)
        if any(len(shape_of(x)) < least for x in computed):
            yield f"The GPU delegate needs at least {least} axes here." if least > 1 else _SCALAR
        yield from self._reasons_of_its_own(op)

    def _reasons_of_its_own(self, op: Operator) -> Iterator[str]:
        first, last = op.inputs[0], op.inputs[-1]
        if op.name in COMPARISONS:
            readers = [(each.name, type_of(each.outputs[0])) for each in self.readers[op.outputs[0]]]
            if readers not in ([(name, "float32")] for name in ("CAST", *_SELECTS)):
                yield "The GPU delegate takes a comparison only if one cast to float or one choice reads it."
        elif op.name in _SELECTS:
            shape, choices = shape_of(op.outputs[0]), op.inputs[1:]
            if any(shape_of(x) not in ((), (1,), shape) for x in choices):
                yield "The GPU delegate does not broadcast the two choices."
            if len(shape) == 2 and not all(map(self.is_constant, choices)):
                yield "The GPU delegate does not choose between matrices."
        elif op.name == "CAST" and (type_of(first), type_of(op.outputs[0])) not in _CASTS:
            yield f"The GPU delegate does not cast {type_of(first)} to {type_of(op.outputs[0])}."
        elif op.name == "GATHER" and (self.is_constant(first) or len(shape_of(last)) != 1):
            yield "The GPU delegate gathers only from a computed tensor, by a vector of indices."
        elif op.name == "BATCH_MATMUL":
            yield from self._product_reasons(op)

    def _product_reasons(self, op: Operator) -> Iterator[str]:
        x, y = op.inputs
        if op.options.adjX or op.options.adjY:
            yield "The GPU delegate ignores that an operand is transposed."
        if self.is_constant(x) or (self.is_constant(y) and len(shape_of(y)) != 2):
            yield "The GPU delegate takes a constant only as a matrix on the right."
        if not self.is_constant(y) and shape_of(x)[:-2] != shape_of(y)[:-2]:
            yield "The GPU delegate does not broadcast batch axes."


_SCALAR = "The GPU delegate has no scalar tensors. Give such an input or result the shape (1,)."


def _is_special(op: Operator, tensor: Any) -> bool:
    """Whether this is one of the few places where the delegate takes booleans or integers."""
    if type_of(tensor) == "bool":
        is_condition = op.name in _SELECTS and tensor is op.inputs[0]
        is_answer = op.name in COMPARISONS and tensor is op.outputs[0]
        return is_condition or is_answer or op.name in ("CAST", "LOGICAL_AND")
    is_index = op.name in ("GATHER", "ONE_HOT") and tensor in op.inputs
    return type_of(tensor) == "int32" and (is_index or op.name == "CAST")
