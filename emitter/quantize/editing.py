"""Retypes the tensors of a finished model. Tensors are only ever added, so each index keeps its meaning."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.tflite import ModelFile, Operator, new_operator, text_of, type_code
from jax2tflite.emitter.tflite.buffers import Buffers


def copy_of(model: ModelFile) -> ModelFile:
    """One that can be edited freely. It shares the constants' memory."""
    twin = ModelFile()
    twin.subgraphs, twin.signatures = copy.deepcopy((model.subgraphs, model.signatures))
    twin.metadata, twin.values = dict(model.metadata), dict(model.values)
    for code in model.operator_codes:
        twin.operator_code(code.builtinCode, code.version)
    twin.buffers = model.buffers
    drop_unused_buffers(twin)
    return twin


def drop_unused_buffers(model: ModelFile) -> None:
    contents, model.buffers = model.buffers.contents, Buffers()
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.buffer = model.buffers.index(contents[tensor.buffer])


def scaled_by(scales: Any = 1, zero: int = 0, axis: int = 0) -> Any:
    """Quantization parameters: one scale, or one for each place along `axis`."""
    scales = np.ravel(scales).astype(np.float32)
    zeros = np.full(scales.size, zero, np.int64)
    return schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis * (scales.size > 1))


class Editor:
    """Adds to the subgraph of one operator."""

    def __init__(self, op: Operator) -> None:
        self.op, self.model, self.graph = op, op.model, op.model.subgraphs[op.subgraph]

    def tensor(self, like: Any, role: str, **fields: Any) -> int:
        """A computed tensor with the shape and type of `like`, but for the `fields` given."""
        tensor = copy.copy(like)
        vars(tensor).update({"name": f"{text_of(like.name)}/{role}", "buffer": 0, "quantization": None, **fields})
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, like: Any, role: str, array: Array, quantization: Any = None) -> int:
        """Bytes that the model holds already are not stored again."""
        buffer = self.model.buffers.index(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        fields = {"type": type_code(array.dtype), "shape": list(array.shape), "shapeSignature": None}
        return self.tensor(like, role, buffer=buffer, quantization=quantization, **fields)

    def read(self, position: int, index: int) -> None:
        """Set an operand, which may be the first of the optional ones that were left out."""
        self.op.raw.inputs[position : position + 1] = [index]

    def before(self, name: str, inputs: list[int], output: int, options: Any = None) -> None:
        position = self.graph.operators.index(self.op.raw)
        self.graph.operators.insert(position, new_operator(self.model, name, inputs, [output], options))

    def after(self, name: str, inputs: list[int], output: int, options: Any = None) -> None:
        """Right after the operator, and so before what was put there earlier."""
        position = self.graph.operators.index(self.op.raw) + 1
        self.graph.operators.insert(position, new_operator(self.model, name, inputs, [output], options))
