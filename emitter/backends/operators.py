"""The operators of a finished model, for the stages that read or edit one, whichever back end made it."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.backends.versions import BUILTIN_NAMES
from jax2tflite.emitter.ir.graph import Array
from jax2tflite.schemas.problem import Source

_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


def type_of(tensor: Any) -> str:
    """As NumPy spells it."""
    return _TYPE_NAMES[tensor.type]


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def is_quantized(tensor: Any) -> bool:
    parameters = tensor.quantization
    return parameters is not None and (parameters.scale is not None or parameters.details is not None)


def as_stored(array: Array, tensor: Any) -> Array:
    """Real numbers as a computed tensor holds them. `as_real` is the way back."""
    if not is_quantized(tensor):
        return array
    limits, parameters = np.iinfo(type_of(tensor)), tensor.quantization
    steps = np.rint(array / parameters.scale[0]) + parameters.zeroPoint[0]
    return np.asarray(np.clip(steps, limits.min, limits.max), limits.dtype)


def as_real(array: Array, tensor: Any) -> Array:
    if not is_quantized(tensor):
        return np.asarray(array)
    parameters = tensor.quantization
    return np.asarray((array.astype(np.float32) - parameters.zeroPoint[0]) * parameters.scale[0], np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    model: ModelFile
    subgraph: int
    raw: Any
    """The `OperatorT`."""

    @property
    def name(self) -> str:
        return BUILTIN_NAMES[self.model.operator_codes[self.raw.opcodeIndex].builtinCode]

    @property
    def version(self) -> int:
        return int(self.model.operator_codes[self.raw.opcodeIndex].version)

    @property
    def options(self) -> Any:
        return self.raw.builtinOptions

    @property
    def inputs(self) -> list[Any]:
        """The `TensorT` of each, without optional ones that are absent."""
        return [self.model.subgraphs[self.subgraph].tensors[i] for i in self.raw.inputs if i >= 0]

    @property
    def outputs(self) -> list[Any]:
        return [self.model.subgraphs[self.subgraph].tensors[i] for i in self.raw.outputs]

    @property
    def source(self) -> Source:
        """The user's line that asked for its result or, if the converter lost that, for an operand."""
        values = (self.model.values.get((self.subgraph, i)) for i in (*self.raw.outputs, *self.raw.inputs))
        return next((value.origin.source for value in values if value and value.origin), Source())


def operators(model: ModelFile) -> list[Operator]:
    """Those of all subgraphs, in order."""
    return [Operator(model, index, raw) for index, graph in enumerate(model.subgraphs) for raw in graph.operators]
