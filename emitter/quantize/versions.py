"""The version of each quantized op, which litert-quantizer leaves as it was for floats.

The facts are those of LiteRT's converter/tools/versioning/op_version.cc.
"""

from __future__ import annotations

from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.backends.operators import Operator, is_quantized, operators, type_of


def _both(int8: int, int16: int) -> dict[str, int]:
    return {"int8": int8, "int16": int16}


INTEGER_VERSIONS: dict[str, dict[str, int]] = {
    **dict.fromkeys(("ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "MEAN"), _both(2, 3)),
    **dict.fromkeys(("LOGISTIC", "TANH", "SOFTMAX", "RELU", "PAD", "PADV2", "TRANSPOSE_CONV"), _both(2, 3)),
    **dict.fromkeys(("GATHER", "SLICE", "MAXIMUM", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _both(2, 4)),
    **dict.fromkeys(("RESHAPE", "SELECT_V2"), _both(1, 1)),
    **dict.fromkeys(("SUB", "TRANSPOSE"), _both(2, 5)),
    "MUL": _both(3, 4),
    "CONV_2D": _both(3, 4),
    "DEPTHWISE_CONV_2D": _both(3, 5),
    "FULLY_CONNECTED": _both(4, 7),
    "STRIDED_SLICE": _both(2, 2),
    "BROADCAST_TO": _both(3, 3),
    **{name: {"int8": 2} for name in ("GELU", "SUM", "SQUARED_DIFFERENCE")},
    "HARD_SWISH": {"int8": 1},
}
"""The ops that are run on integers. litert-quantizer takes a few more, which are left in float: DIV and RSQRT fail on a
number that was rounded to zero, and the others came after tflite-runtime 2.14."""

# LiteRT's rules give blocks of int4 no version, though old runtimes cannot run them. This is the op's newest.
_INT4_BLOCKS = 14


def set_versions(model: ModelFile) -> None:
    for op in operators(model):
        code = model.operator_codes[op.raw.opcodeIndex]
        model.operator_code(code.builtinCode, _version(op))


def _version(op: Operator) -> int:
    if any(type_of(x) == "int4" for x in op.inputs):
        return _INT4_BLOCKS
    quantized = [x for x in (*op.outputs, *op.inputs) if is_quantized(x)]
    per_channel = any(len(x.quantization.scale) > 1 for x in quantized)
    if op.name == "DEQUANTIZE":
        return 5 if per_channel else 2 if type_of(op.inputs[0]) == "int8" else 3
    if op.name == "QUANTIZE":
        return 2 if type_of(op.outputs[0]) == "int16" else 1
    if not quantized:
        return 1
    if type_of(op.outputs[0]) != "float32":
        return INTEGER_VERSIONS[op.name][type_of(op.outputs[0])]
    return {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 6, "FULLY_CONNECTED": 12 if per_channel else 9}[op.name]
