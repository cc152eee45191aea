"""Which version of a builtin a use of it needs, and which runtime first had that version.

The facts are those of LiteRT's converter/tools/versioning, for the ops and types that the back ends emit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir.dtypes import BOOL, F32, I32, I64
from jax2tflite.emitter.ir.graph import Value

BUILTIN_NAMES: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def _cast_version(node: Value, x: Value) -> int:
    names = {node.dtype.name, x.dtype.name}
    ladder = {"float64": 5, "float16": 5, "uint16": 4, "int8": 3, "uint32": 2}
    return max(ladder.get(name, 1) for name in names)


def _by_type(**versions: int) -> Callable[[Value, Value], int]:
    return lambda _, x: versions.get(x.dtype.name, 1)


_VERSIONS: dict[str, Callable[[Value, Value], int]] = {
    "ADD": lambda _, x: 4 if x.dtype == I64 else 1,
    "SUB": lambda _, x: 4 if x.dtype == I64 else 1,
    "MUL": lambda _, x: 5 if x.dtype == I64 else 1,
    "SIGN": lambda _, x: 2 if x.dtype == I32 else 1,
    "FLOOR_DIV": lambda _, x: 2 if x.dtype == F32 else 1,
    "BROADCAST_TO": lambda *_: 2,
    "CAST": _cast_version,
    "CONV_2D": lambda node, x: 6 if x.shape[3] != node.inputs[1].shape[3] else 1,
    "DEPTHWISE_CONV_2D": lambda node, _: 2 if node.attrs["dilations"] != (1, 1) else 1,
    "TRANSPOSE_CONV": lambda node, _: 4 if node.attrs.get("activation") else 3,
    "FULLY_CONNECTED": lambda _, x: 5 if x.rank != 2 else 1,
    "GATHER": _by_type(int16=4, bool=3, int8=2),
    "REVERSE_V2": _by_type(bool=2),
    "PAD": lambda _, x: 4 if x.rank > 4 else 1,
    "PADV2": lambda _, x: 4 if x.rank > 4 else 1,
    "SLICE": lambda _, x: 5 if x.rank > 4 else 1,
    "STRIDED_SLICE": lambda _, x: 4 if x.rank > 4 else 3 if x.dtype == BOOL else 1,
    "TRANSPOSE": lambda _, x: 4 if x.rank > 4 else 3 if x.dtype == BOOL else 1,
    "RESIZE_BILINEAR": lambda *_: 3,
    "RESIZE_NEAREST_NEIGHBOR": lambda *_: 3,
}

# Versions that came after 1.14, the oldest runtime that a model is said to run on. Others came with the one before.
_RUNTIMES: dict[str, dict[int, str]] = {
    "ABS": {2: "2.4", 3: "2.5", 4: "2.6", 5: "2.12"},
    "ADD": {3: "2.4", 4: "2.6", 5: "2.13", 6: "2.23"},
    "ARG_MAX": {3: "2.9"},
    "ARG_MIN": {3: "2.9"},
    "ATAN2": {1: "2.10"},
    "AVERAGE_POOL_2D": {3: "2.3"},
    "BATCH_MATMUL": {1: "2.3", 3: "2.4", 4: "2.5"},
    "BITCAST": {1: "2.13"},
    "BITWISE_XOR": {1: "2.13"},
    "BROADCAST_TO": {2: "2.5", 4: "2.23"},
    "CAST": {2: "2.7", 3: "2.8", 4: "2.9", 5: "2.12", 6: "2.15", 7: "2.17", 8: "2.21"},
    "CONCATENATION": {3: "2.3", 4: "2.14", 5: "2.21"},
    "CONV_2D": {4: "2.3", 5: "2.4", 6: "2.9", 7: "2.11", 8: "2.15"},
    "CUMSUM": {1: "2.4"},
    "DEPTH_TO_SPACE": {1: "2.1", 2: "2.5"},
    "DEPTHWISE_CONV_2D": {4: "2.2", 5: "2.3", 7: "2.11"},
    "DEQUANTIZE": {3: "1.15", 4: "2.2", 5: "2.7", 6: "2.18", 7: "2.21"},
    "DIV": {2: "2.3"},
    "DYNAMIC_UPDATE_SLICE": {1: "2.9", 2: "2.17"},
    "EQUAL": {3: "2.3", 4: "2.13", 5: "2.21"},
    "EXP": {2: "2.12"},
    "FILL": {2: "2.3", 3: "2.5", 4: "2.12"},
    "FLOOR_DIV": {3: "2.13"},
    "FLOOR_MOD": {2: "2.13"},
    "FULLY_CONNECTED": {5: "2.0", 6: "2.1", 7: "2.3", 10: "2.11", 11: "2.15", 12: "2.17", 13: "2.18", 14: "2.21"},
    "GATHER": {3: "1.15", 4: "2.4", 5: "2.5", 6: "2.13", 7: "2.15"},
    "GELU": {1: "2.9"},
    "HARD_SWISH": {1: "1.15"},
    "IF": {1: "1.15"},
    "IMAG": {1: "2.5"},
    "LEAKY_RELU": {2: "2.3"},
    "LOG": {2: "2.15"},
    "LOGISTIC": {3: "2.3"},
    "MAXIMUM": {3: "2.3"},
    "MAX_POOL_2D": {3: "2.3"},
    "MEAN": {3: "2.4"},
    "MINIMUM": {3: "2.3"},
    "MUL": {3: "1.15", 4: "2.3", 5: "2.6", 6: "2.11", 7: "2.13", 8: "2.23"},
    "PAD": {3: "2.4", 4: "2.6", 5: "2.20"},
    "PADV2": {3: "2.4", 4: "2.6", 5: "2.20"},
    "QUANTIZE": {2: "1.15", 3: "2.7", 4: "2.21"},
    "REAL": {1: "2.5"},
    "REDUCE_ALL": {1: "2.6"},
    "REDUCE_MAX": {3: "2.5"},
    "REDUCE_MIN": {3: "2.5"},
    "RELU": {2: "2.1", 3: "2.5"},
    "RELU6": {3: "2.5"},
    "RELU_0_TO_1": {1: "2.10"},
    "RESIZE_BILINEAR": {3: "2.2", 4: "2.5"},
    "RESIZE_NEAREST_NEIGHBOR": {3: "2.3", 4: "2.4"},
    "REVERSE_V2": {2: "2.2", 3: "2.5"},
    "RFFT2D": {1: "2.5"},
    "RIGHT_SHIFT": {1: "2.13"},
    "RSQRT": {2: "2.5", 3: "2.15"},
    "SCATTER_ND": {1: "2.1"},
    "SELECT": {3: "2.12"},
    "SELECT_V2": {1: "2.2", 2: "2.12"},
    "SIGN": {1: "2.11", 2: "2.12"},
    "SLICE": {4: "2.4", 5: "2.5", 6: "2.14", 7: "2.21"},
    "SOFTMAX": {3: "2.3"},
    "SQRT": {2: "2.21"},
    "SQUARED_DIFFERENCE": {2: "2.5"},
    "STABLEHLO_COMPOSITE": {1: "2.17"},
    "STRIDED_SLICE": {3: "2.1", 4: "2.2", 5: "2.5", 6: "2.6", 7: "2.14"},
    "SUB": {3: "2.3", 4: "2.4"},
    "SUM": {2: "1.15"},
    "TANH": {3: "2.3"},
    "TRANSPOSE": {3: "1.15", 4: "2.3", 5: "2.4", 6: "2.12", 7: "2.15", 8: "2.22"},
    "TRANSPOSE_CONV": {2: "2.2", 3: "2.3", 4: "2.13", 5: "2.15"},
    "UNSORTED_SEGMENT_MAX": {1: "2.10"},
    "UNSORTED_SEGMENT_MIN": {1: "2.11"},
    "UNSORTED_SEGMENT_PROD": {1: "2.10"},
    "WHILE": {1: "1.15"},
}


def op_version(builtin: str, node: Value) -> int:
    return _VERSIONS[builtin](node, node.inputs[0]) if builtin in _VERSIONS else 1


def oldest_runtime(operator_codes: Iterable[Any]) -> str:
    """The first release that has all of these `OperatorCodeT`."""
    releases = (
        release
        for code in operator_codes
        for version, release in _RUNTIMES.get(BUILTIN_NAMES[code.builtinCode], {}).items()
        if version <= code.version
    )
    return max(["1.14", *releases], key=lambda release: tuple(map(int, release.split(".")))) + ".0"
