"""The ops that LiteRT's GPU accelerator leaves to the CPU, and those that it accepts but computes wrongly.

The former are from ml_drift_delegate/tflite/model_builder.cc, and the latter were measured. Both are checked on the
finished file, since the TFLite converter and the quantizer change the ops after the passes.
"""

import math
from collections.abc import Iterator
from typing import Any

from jax2tflite.emitter.targets.gpu.images import AXES
from jax2tflite.emitter.targets.gpu.rewrites import LANES
from jax2tflite.emitter.tflite import (
    Misfits,
    ModelFile,
    Operator,
    is_quantized,
    is_resizable,
    operators,
    shape_of,
    size_of,
    type_of,
)
from jax2tflite.emitter.tflite.patches.outputs import has_computed_sizes

_FLOAT = frozenset({"float32", "int8"})
"""int8 stands for quantized values, which the accelerator dequantizes."""
_NUMBERS = _FLOAT | {"int32"}
_CARRIERS = _NUMBERS | {"bool"}

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM")
_BINARY = (
    *_COMPARISONS,
    *_ARITHMETIC,
    "POW",
    "ATAN2",
    "SQUARED_DIFFERENCE",
    "RIGHT_SHIFT",
    "LOGICAL_AND",
    "LOGICAL_OR",
)
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_SELECTS = ("SELECT", "SELECT_V2")

TYPES: dict[str, frozenset[str]] = {
    **dict.fromkeys(("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "GELU", "LOG", "LOGISTIC", "ROUND", "RSQRT"), _FLOAT),
    **dict.fromkeys(("SIN", "SQRT", "SQUARE", "TANH", "POW", "ATAN2", "SQUARED_DIFFERENCE", "HARD_SWISH"), _FLOAT),
    **dict.fromkeys(("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "SOFTMAX"), _FLOAT),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"), _FLOAT),
    **dict.fromkeys((*_POOLS, "MEAN", "CUMSUM", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MIRROR_PAD"), _FLOAT),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "QUANTIZE"), _FLOAT),
    **dict.fromkeys((*_ARITHMETIC, "NEG", "SIGN", "RIGHT_SHIFT", "TILE", "BITCAST", "PAD", "PADV2"), _NUMBERS),
    **dict.fromkeys(("SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "ARG_MAX"), _NUMBERS),
    "TOPK_V2": _FLOAT,
    **dict.fromkeys((*_COMPARISONS, *_SELECTS, "SLICE", "STRIDED_SLICE", "TRANSPOSE", "CONCATENATION"), _CARRIERS),
    **dict.fromkeys(("GATHER", "DYNAMIC_UPDATE_SLICE", "PACK", "REVERSE_V2"), _CARRIERS),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "REDUCE_ANY", "REDUCE_ALL"), frozenset({"bool"})),
    **dict.fromkeys(("CAST", "RESHAPE", "DEQUANTIZE"), _CARRIERS | {"uint8", "float16"}),
}
"""The target's builtins, and the data types that each one takes."""

_NEWEST_VERSIONS = {"STRIDED_SLICE": 2, "TRANSPOSE_CONV": 3, "SUB": 2, "DIV": 2, "DEQUANTIZE": 3, "FULLY_CONNECTED": 14}
_TAKE_CONSTANTS = (*_BINARY, *_SELECTS, "CONCATENATION", "PACK", "GATHER", "DYNAMIC_UPDATE_SLICE")


def misfits(model: ModelFile) -> Misfits:
    """Each operator that the accelerator would leave to the CPU, and why."""
    checker = _Checker(model)
    return ((op, reason) for op in checker.computing if (reason := next(checker.misfits(op), None)))


def faults(model: ModelFile) -> Misfits:
    """Each operator that the accelerator fails to load or computes wrongly, even with a fallback to the CPU."""
    checker = _Checker(model)
    for op in checker.computing:
        if has_computed_sizes(op):
            yield op, "The GPU accelerator loads no model with a computed shape. Pin symbolic dimensions with `dims`."
        elif op.name.startswith("UNSORTED_SEGMENT"):
            yield op, "The GPU accelerator loads no model with a scatter this large. Write that line another way."
        elif not any(checker.misfits(op)) and (what := checker.fault(op)):
            pin = ", or pin symbolic dimensions with `dims`" if any(map(is_resizable, op.inputs)) else ""
            yield op, f"The GPU accelerator gets {what} wrong. Write that line another way{pin}."


def int4_faults(model: ModelFile) -> Misfits:
    reason = "LiteRT 2.3's GPU accelerator aborts on int4 weights. Pass quantize=int8_weights."
    return ((op, reason) for op in operators(model) if any(type_of(x) == "int4" for x in op.inputs))


class _Checker:
    def __init__(self, model: ModelFile) -> None:
        every = operators(model)
        self.makers = {x: op for op in every for x in op.outputs}
        widened = (op for op in every if op.name == "DEQUANTIZE" and op.inputs[0].buffer)
        self.halves = {op.outputs[0] for op in widened if type_of(op.inputs[0]) == "float16"}
        self.computing = [op for op in every if self.halves.isdisjoint(op.outputs)]

    def is_constant(self, tensor: Any) -> bool:
        """The accelerator reads float16 weights through their DEQUANTIZE."""
        return bool(tensor.buffer) or tensor in self.halves

    def misfits(self, op: Operator) -> Iterator[str]:
        if op.name not in TYPES:
            yield _ABSENT.get(op.name, "The GPU accelerator has no such op.")
            return
        data, tensors = op.inputs[op.kernel.data], (*op.inputs, *op.outputs)
        if (rank := max(len(shape_of(x)) for x in tensors)) > AXES:
            yield f"The GPU accelerator takes up to {AXES} axes, and this has {rank}."
        for x in (data, *op.outputs) if op.name in ("CAST", "BITCAST") else (data,):
            is_plain_int8 = type_of(x) == "int8" and not is_quantized(x) and op.name not in ("CAST", "RESHAPE")
            if type_of(x) not in TYPES[op.name] or is_plain_int8:
                yield f"The GPU accelerator does not compute this on {type_of(x)}."
        if op.version > _NEWEST_VERSIONS.get(op.name, op.version):
            yield f"The GPU accelerator takes this op up to version {_NEWEST_VERSIONS[op.name]}, not {op.version}."
        if self.is_constant(data) and op.name not in _TAKE_CONSTANTS:
            yield "The GPU accelerator does not compute this on a constant."
        if what := self._unsupported(op):
            yield f"The GPU accelerator does not take {what}."

    def _unsupported(self, op: Operator) -> str | None:
        shapes, constants = [shape_of(x) for x in op.inputs], [x for x in op.inputs if self.is_constant(x)]
        if op.name in _BINARY:
            if len(constants) == 2 or (op.inputs[0] is op.inputs[1] and op.name not in ("ADD", "MUL")):
                return "two constants, or one tensor twice"
            if any(type_of(x) == "bool" and size_of(x) == 1 for x in constants):
                return "a single boolean constant"
            return "a computed scalar" if not constants and () in shapes else None
        if op.name in _SELECTS:
            return "choices to broadcast" if set(shapes[1:]) - {(), (1,), shape_of(op.outputs[0])} else None
        if op.name == "GATHER" and op.inputs[0] in self.halves:
            return "a float16 table"
        if op.name == "GATHER":
            return "indices other than a computed vector" if len(shapes[1]) != 1 or len(constants) == 2 else None
        if op.name in ("PAD", "PADV2"):
            return "this padding" if len(shapes[0]) < 3 or len(constants) < len(shapes) - 1 else None
        return "a constant start" if op.name == "DYNAMIC_UPDATE_SLICE" and op.inputs[2] in constants else None

    def fault(self, op: Operator) -> str | None:
        """What the accelerator computes wrongly in an op that it accepts, if anything."""
        computed = [x for x in op.inputs if not self.is_constant(x)]
        arrays = [x for x in op.inputs if self.is_constant(x) and size_of(x) > 1]
        shapes, is_image = [shape_of(x) for x in op.inputs], all(len(shape_of(x)) == AXES for x in computed)
        maker = self.makers.get(op.inputs[0])
        if len(set(computed)) < len(computed) and op.name not in ("ADD", "MUL", "CONCATENATION"):
            return "one tensor as two operands"
        if op.name in _BINARY and arrays:
            own, other = shape_of(arrays[0]), shape_of(computed[0])
            is_row = len(other) > 1 and math.prod(own) == own[-1] and type_of(arrays[0]) != "int32"
            is_spread = len(own) == AXES and own[0] != 1 and other[:1] != own[:1]
            is_swapped = type_of(arrays[0]) == "int32" and arrays[0] is op.inputs[0] and op.name not in _EITHER_WAY
            return "this constant operand" if is_swapped or is_spread or not (is_row or is_image) else None
        match op.name:
            case "SELECT" | "SELECT_V2" if not is_image and (arrays or len(set(map(len, shapes)) - {0}) > 1):
                return "this choice"
            case "PAD" | "PADV2" if not is_image or op.name == "PADV2" or type_of(op.inputs[0]) == "int32":
                return "this padding"
            case "AVERAGE_POOL_2D" | "MAX_POOL_2D" if maker and maker.name == "PAD":
                return "a pool of what was padded"
            case "CUMSUM" if op.options.reverse or op.options.exclusive or not is_image:
                return "this cumulative sum"
            case "CONV_2D" if shapes[0][3] != shapes[1][3]:
                sizes = shapes[1][3], shapes[1][0] * shapes[1][3] // shapes[0][3]
                return "small groups" if any(size % LANES for size in sizes) else None
            case "TRANSPOSE_CONV" if op.options.padding == 0:  # SAME
                margins = shapes[1][1] - op.options.strideH, shapes[1][2] - op.options.strideW
                return "an odd margin" if any(margin > 0 and margin % 2 for margin in margins) else None
            case "FULLY_CONNECTED" if op.inputs[1] in computed:
                return "computed weights"
            case "BATCH_MATMUL" if shapes[0][:-2] != shapes[1][:-2] and (len(shapes[1]) > 2 or not arrays):
                return "batch axes that broadcast"
            case "DYNAMIC_UPDATE_SLICE" if not all(len(x) == AXES for x in shapes[:2]) or len(computed) < 3:
                return "this update"
            case "ARG_MAX" | "TOPK_V2":
                return "ties and very low numbers"
            case "REVERSE_V2" | "DEPTH_TO_SPACE" if shape_of(op.outputs[0])[-1] % LANES:
                return f"channels that are no multiple of {LANES}"
        return None


_EITHER_WAY = ("ADD", "MUL", "MAXIMUM", "MINIMUM", "EQUAL", "NOT_EQUAL")
_ABSENT = {
    "WHILE": "The GPU accelerator has no loops, and only one of a fixed and moderate length is unrolled.",
    "IF": "The GPU accelerator has no branches, and this one contains a loop.",
}
