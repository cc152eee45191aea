"""Holds a module to the limits on its size before any call is inlined, which can multiply it exponentially."""

from collections.abc import Mapping
from typing import Any

from jax2tflite.emitter.frontend.importer import attributes
from jax2tflite.schemas import LimitExceeded, Limits


def check_depth(depth: int, limits: Limits) -> None:
    if depth > limits.nesting:
        raise LimitExceeded(f"Calls and regions nest deeper than the limit of {limits.nesting}. Flatten them.")


def check_count(ops: int, limits: Limits) -> None:
    if ops > limits.ops:
        raise LimitExceeded(f"The program has over {limits.ops} ops, the limit. Roll repeats into `lax.scan`.")


def check_inlined_size(functions: Mapping[str, Any], limits: Limits) -> None:
    """Counts the ops that `main` would have with every call inlined. Each function is read once."""
    counts: dict[str, int] = {}

    def in_function(name: str, depth: int) -> int:
        if name not in counts:
            counts[name] = in_regions(functions[name], depth)
        return counts[name]

    def in_regions(owner: Any, depth: int) -> int:
        count = 0
        for block in (block for region in owner.regions for block in region.blocks):
            check_depth(depth, limits)
            *steps, _ = (view.operation for view in block.operations)
            for op in steps:
                count += 1 + in_regions(op, depth + 1) + sum(in_function(name, depth + 1) for name in _callees(op))
        return count

    check_count(in_function("main", 0), limits)


def _callees(op: Any) -> list[str]:
    match op.name:
        case "func.call":
            return [op.attributes["callee"].value]
        case "stablehlo.composite":
            return [op.attributes["decomposition"].value]
        case "stablehlo.custom_call" if "called_computations" in op.attributes:
            return list(attributes.to_python(op.attributes["called_computations"]))
    return []
