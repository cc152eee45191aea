"""Lets XLA take weights in the checkpoint's narrow type, and widen each only where the function computes on it.

Widening is exact, so the results are those of the artifact. A large model's float32 weights never exist all at once.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from jax2tflite.emitter.ir import Array, DType, dtypes
from jax2tflite.emitter.parity.reference import mlir

LEAST_BYTES = 1 << 30
"""Each run widens the weights again, so that is done only if they would take more than this."""
_TYPES = {"bfloat16": "bf16", "float16": "f16"}
_SELECTING = {"stablehlo.gather", "stablehlo.slice", "stablehlo.dynamic_slice"}


def can_stay_narrow(array: Array, wanted: DType) -> bool:
    return array.dtype.name in _TYPES and wanted == dtypes.F32


def retype(main: Any, types: Mapping[int, np.dtype[Any]]) -> None:
    """Gives the parameters at these positions their narrow types."""
    for position, dtype in types.items():
        _narrow(mlir.body(main).arguments[position], ir.Type.parse(_TYPES[dtype.name]))


def _narrow(x: Any, narrow: Any) -> None:
    """Follows the weight through lookups and into loops, so that a table or a stack of layers is not widened whole."""
    wide, uses = x.type.element_type, [(use.owner.operation, use.operand_number) for use in x.uses]
    x.set_type(ir.RankedTensorType.get(x.type.shape, narrow))
    for op, position in uses:
        if op.name in _SELECTING:
            _narrow(op.result, narrow)
        elif op.name == "stablehlo.while" and _is_invariant(op, position):
            for each in (*(mlir.body(op, region).arguments[position] for region in (0, 1)), op.results[position]):
                _narrow(each, narrow)
        elif not (op.name == "stablehlo.return" and _is_invariant(op.parent, position)):
            with ir.InsertionPoint(op):
                op.operands[position] = mlir.converted(x, wide)


def _is_invariant(op: Any, position: int) -> bool:
    """Whether it is a loop whose body returns that variable unchanged."""
    if op.name != "stablehlo.while":
        return False
    return bool(mlir.terminator(body := mlir.body(op, 1)).operands[position] == body.arguments[position])
