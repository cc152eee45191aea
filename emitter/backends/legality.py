"""Checks the converter's output, since its optimizer can undo what the passes did to keep a model portable."""

from __future__ import annotations

from typing import Any

from jax2tflite.emitter.backends.versions import BUILTIN_NAMES, oldest_runtime

_PORTABLE_RUNTIME = (2, 14)
# Past these ranks, tflite-runtime 2.14 aborts on an op that broadcasts.
_BROADCASTING_RANK = {
    "ADD": 6,
    **dict.fromkeys(("SUB", "DIV", "MAXIMUM", "MINIMUM", "SELECT_V2"), 5),
    **dict.fromkeys(("MUL", "POW", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT", "SQUARED_DIFFERENCE"), 4),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), 4),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR"), 4),
    "ATAN2": 0,
}


def check_portable(model: Any) -> None:
    """A fault found in this `ModelT` is a bug of ours."""
    runtime = oldest_runtime(model.operatorCodes or [])
    if tuple(map(int, runtime.split(".")[:2])) > _PORTABLE_RUNTIME:
        raise AssertionError(f"The converter chose an op version that needs runtime {runtime}.")
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            name = BUILTIN_NAMES[model.operatorCodes[operator.opcodeIndex].builtinCode]
            if name in _BROADCASTING_RANK:
                shapes = {tuple(() if (shape := subgraph.tensors[i].shape) is None else shape) for i in operator.inputs}
                if len(shapes) > 1 and max(map(len, shapes)) > _BROADCASTING_RANK[name]:
                    raise AssertionError(f"The converter made a {name} that broadcasts {shapes}.")
