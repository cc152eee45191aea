"""The reference's module and its constants, as MLIR itself reads them.

The compiler finds the weights in the bytecode with code of its own. Nothing here uses that, or any other of its ways
to read a constant, so a bug there makes the model differ from the reference.
"""

import math
import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from jax2tflite.emitter.frontend.artifact.container import Artifact
from jax2tflite.emitter.frontend.artifact.without_jax import new_context
from jax2tflite.emitter.ir import SMALL, Array
from jax2tflite.emitter.parity.reference import mlir, xla

_WITH_A_BUFFER = re.compile(r"u?i(8|16|32|64)|f(32|64)")


def original_module(artifact: Artifact) -> ir.Module:
    """In a context of its own, which holds a copy of the weights."""
    return stablehlo.deserialize_portable_artifact(new_context(), artifact.serialized.tobytes())


def hoist_weights(main: Any) -> list[Array]:
    """Makes further arguments of the large constants, which XLA would copy and spend long folding."""
    parameters: dict[Any, Any] = {}
    weights = []
    for op in [op for op in mlir.within(main) if _is_weight(op)]:
        content = op.attributes["value"]
        if content not in parameters:
            parameters[content] = mlir.body(main).add_argument(op.result.type, ir.Location.unknown())
            has_buffer = _WITH_A_BUFFER.fullmatch(str(op.result.type.element_type))
            weights.append(np.asarray(memoryview(content)) if has_buffer else _read_by_xla(content))
        mlir.replace(op, [parameters[content]])
    return weights


def _is_weight(op: Any) -> bool:
    if op.name != "stablehlo.constant" or math.prod(op.result.type.shape) <= SMALL:
        return False
    kind = str(op.result.type.element_type)
    return bool(_WITH_A_BUFFER.fullmatch(kind) or kind in ("f16", "bf16")) and not op.attributes["value"].is_splat


def _read_by_xla(content: Any) -> Array:
    """For the types of which MLIR lends no view."""
    module = ir.Module.create()
    main = func.FuncOp("main", ([], [content.type]), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(main.add_entry_block()):
        func.ReturnOp([stablehlo.constant(content)])
    return xla.run(xla.compiled(mlir.to_bytecode(module), quickly=True), [])[0]
