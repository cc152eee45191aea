"""The reference's module and weights, as MLIR, NumPy and safetensors themselves read them.

The compiler finds the weights in the bytecode and in a checkpoint with code of its own. Nothing here uses that, or any
other of its ways to read a constant, so a fault there makes the model differ from the reference.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from jax2tflite.emitter.frontend.artifact import mlir
from jax2tflite.emitter.frontend.artifact.container import Artifact
from jax2tflite.emitter.frontend.artifact.without_jax import new_context
from jax2tflite.emitter.ir import SMALL, Array

_WITH_A_BUFFER = re.compile(r"u?i(8|16|32|64)|f(32|64)")
_FLOAT8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}


def original_module(artifact: Artifact) -> ir.Module:
    """In a context of its own, which holds a copy of the weights."""
    return stablehlo.deserialize_portable_artifact(new_context(), artifact.serialized.tobytes())


def checkpoint_arrays(path: Path, keys: Iterable[str]) -> Iterator[Array]:
    with path.open("rb") as file:
        is_npz = file.read(4) == b"PK\x03\x04"
    if is_npz:
        with np.load(path, allow_pickle=False) as archive:
            yield from (x.view(ml_dtypes.bfloat16) if x.dtype == "V2" else x for x in map(archive.__getitem__, keys))
        return
    with safetensors.safe_open(path, "numpy") as tensors:
        if not any(tensors.get_slice(key).get_dtype() in _FLOAT8 for key in tensors.offset_keys()):
            yield from map(tensors.get_tensor, keys)
            return
        # It makes no NumPy array of these, and gives their bytes only with all the others.
        whole = dict(safetensors.deserialize(path.read_bytes()))
        for key in keys:
            dtype = _FLOAT8.get(whole[key]["dtype"])
            yield (
                np.frombuffer(whole[key]["data"], dtype).reshape(whole[key]["shape"])
                if dtype
                else tensors.get_tensor(key)
            )


def hoist_weights(main: Any, run: Callable[[bytes], Array]) -> list[Array]:
    """Makes further arguments of the large constants, which XLA would copy and spend long folding.

    `run` gives the result of a module without arguments. It reads the types of which MLIR lends no view.
    """
    parameters: dict[Any, Any] = {}
    weights = []
    for op in [op for op in mlir.within(main) if _is_weight(op)]:
        content = op.attributes["value"]
        if content not in parameters:
            parameters[content] = mlir.body(main).add_argument(op.result.type, ir.Location.unknown())
            has_buffer = _WITH_A_BUFFER.fullmatch(str(op.result.type.element_type))
            weights.append(np.asarray(memoryview(content)) if has_buffer else run(_returning(content)))
        op.result.replace_all_uses_with(parameters[content])
        op.erase()
    return weights


def _is_weight(op: Any) -> bool:
    if op.name != "stablehlo.constant" or math.prod(op.result.type.shape) <= SMALL:
        return False
    kind = str(op.result.type.element_type)
    return bool(_WITH_A_BUFFER.fullmatch(kind) or kind in ("f16", "bf16")) and not op.attributes["value"].is_splat


def _returning(content: Any) -> bytes:
    module = ir.Module.create()
    main = func.FuncOp("main", ([], [content.type]), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(main.add_entry_block()):
        func.ReturnOp([stablehlo.constant(content)])
    return mlir.to_bytecode(module)
