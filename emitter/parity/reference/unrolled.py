"""Keeps a loop that was unrolled in Python from costing XLA a kernel for each of its steps.

XLA compiles equal kernels once. The steps differ only in their offsets, so those become data, and nothing is fused.
"""

from collections import defaultdict
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.parity.reference import mlir

_UPDATES = ("stablehlo.dynamic_update_slice", "stablehlo.scatter", "stablehlo.concatenate", "stablehlo.pad")
_INDEXING = {
    "stablehlo.dynamic_slice": slice(1, None),
    "stablehlo.gather": slice(1, 2),
    "stablehlo.scatter": slice(1, 2),
}
"""Each with its operands that are offsets."""
_STEPS = 24
"""Up to this many are left alone. The time to fuse updates of one array grows with the square of their number."""
_RESULTS = 256
"""Fused, each result is a kernel with its own constants, which takes XLA tens of milliseconds and a megabyte."""


def share_kernels(main: Any) -> bool:
    """Whether the function has such a loop, which may also show as a great many results."""
    slices = _stepping_slices(main)
    if not slices and _longest_chain(main) <= _STEPS and len(mlir.terminator(mlir.body(main)).operands) <= _RESULTS:
        return False
    for op in slices:
        with ir.InsertionPoint(op):
            offsets = [mlir.integer(n) for n in op.attributes["start_indices"]]
            sliced = stablehlo.dynamic_slice(op.operands[0], offsets, op.result.type.shape)
        mlir.replace(op, [sliced])
    for op in (op for op in mlir.within(main) if op.name in _INDEXING):
        with ir.InsertionPoint(op):
            for i in range(len(op.operands))[_INDEXING[op.name]]:
                op.operands[i] = stablehlo.optimization_barrier([op.operands[i]])
    return True


def _stepping_slices(main: Any) -> list[Any]:
    """The slices that take one shape from another at many offsets."""
    alike = defaultdict[tuple[Any, Any], list[Any]](list)
    for op in (view.operation for view in mlir.body(main).operations):
        if op.name == "stablehlo.slice" and op.result.type.has_static_shape and set(op.attributes["strides"]) == {1}:
            alike[op.operands[0].type, op.result.type].append(op)
    return [op for ops in alike.values() if len({x.attributes["start_indices"] for x in ops}) > _STEPS for op in ops]


def _longest_chain(main: Any) -> int:
    """The length of the longest chain of ops that each update or extend the previous result."""
    lengths: dict[Any, int] = {}
    for op in (op for op in mlir.within(main) if op.name in _UPDATES):
        lengths[op.results[0]] = 1 + max(lengths.get(x, 0) for x in op.operands)
    return max(lengths.values(), default=0)
