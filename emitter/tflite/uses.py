"""The operators of a finished model, for the stages that read or edit one, whichever back end made it."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.content import as_array
from jax2tflite.emitter.ir.value import Origin
from jax2tflite.emitter.tflite.kernels import BUILTIN_NAMES, Kernel, kernel_named
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import shape_of, type_code, type_of
from jax2tflite.schemas import Source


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
    def kernel(self) -> Kernel:
        return kernel_named(self.name)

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
    def widens_weights(self) -> bool:
        """Whether it dequantizes a constant, which XNNPACK does once, as it loads the model."""
        code = self.model.operator_codes[self.raw.opcodeIndex].builtinCode
        return bool(code == schema.BuiltinOperator.DEQUANTIZE and self.inputs[0].buffer)

    def require_version(self) -> None:
        """Raise the version of its builtin to what this use needs."""
        self.model.operator_code(self.kernel.code, self.kernel.version(self))

    @property
    def source(self) -> Source:
        return origin.source if (origin := self.origin) else Source()

    @property
    def origin(self) -> Origin | None:
        """The artifact's op that asked for its result or, if the converter lost that, for an operand.

        The cast of an input has neither, and takes that of its first reader.
        """
        values = (self.model.values.get((self.subgraph, i)) for i in (*self.raw.outputs, *self.raw.inputs))
        if origin := next((value.origin for value in values if value and value.origin), None):
            return origin
        readers = (x for x in self.model.subgraphs[self.subgraph].operators if set(x.inputs) & set(self.raw.outputs))
        return next((Operator(self.model, self.subgraph, raw).origin for raw in readers), None)


Misfits = Iterable[tuple[Operator, str]]
"""Operators, each with the reason why it would not run."""


def operators(model: ModelFile) -> list[Operator]:
    """The operators of all subgraphs, in order."""
    return [Operator(model, index, raw) for index, graph in enumerate(model.subgraphs) for raw in graph.operators]


def called_fields(options: Any) -> list[str]:
    """The fields of an operator's options that refer to a subgraph."""
    return [name for name in getattr(options, "__dict__", ()) if name.endswith("SubgraphIndex")]


def new_operator(model: ModelFile, name: str, inputs: list[int], outputs: list[int], options: Any = None) -> Any:
    """An `OperatorT`, for the caller to put in a subgraph."""
    raw = schema.OperatorT(opcodeIndex=model.operator_code(kernel_named(name).code, 1), inputs=inputs, outputs=outputs)
    if options:
        raw.builtinOptions = options
        raw.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
    return raw


def new_constant(model: ModelFile, subgraph: int, array: Array) -> int:
    """Adds a constant tensor, and returns its index."""
    tensors = model.subgraphs[subgraph].tensors
    name = f"constant#{len(tensors)}"
    tensors.append(schema.TensorT(list(array.shape), type_code(array.dtype), model.buffers.index(array), name))
    return len(tensors) - 1


def new_tensor(model: ModelFile, subgraph: int, like: int, **fields: Any) -> int:
    """Adds a copy of a tensor, and returns its index. With no `fields` changed, it holds the same value."""
    tensors = model.subgraphs[subgraph].tensors
    tensors.append(tensor := copy.copy(tensors[like]))
    vars(tensor).update(fields)
    if not fields and (value := model.values.get((subgraph, like))):
        model.values[subgraph, len(tensors) - 1] = value
    return len(tensors) - 1


def elements(model: ModelFile, tensor: Any) -> Array:
    """A constant tensor's elements, possibly as a transposed view."""
    array = as_array(model.buffers.contents[tensor.buffer])
    if array.dtype != type_of(tensor):
        array = np.ascontiguousarray(array).reshape(-1).view(type_of(tensor))
    return array.reshape(shape_of(tensor))


def as_lists(subgraph: Any) -> None:
    """Turns a parsed `SubGraphT`'s indices into lists. The schema's classes give arrays, or None if empty."""
    subgraph.operators = subgraph.operators or []
    for each in (subgraph, *subgraph.operators):
        each.inputs, each.outputs = ([] if x is None else x.tolist() for x in (each.inputs, each.outputs))
