"""Works around the int16 kernels of tflite-runtime 2.14."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import shape_of, sizes_of, text_of, type_of
from jax2tflite.emitter.tflite.uses import Operator, new_constant, new_operator, new_tensor, operators


def widen_by_cast(model: ModelFile) -> None:
    """Its QUANTIZE does not go from int8 to int16. CAST keeps the stored integers, and ADD removes the zero point."""
    for op in operators(model):
        if op.name == "QUANTIZE" and (type_of(op.inputs[0]), type_of(op.outputs[0])) == ("int8", "int16"):
            _widen(op)


def _widen(op: Operator) -> None:
    model, graph, narrow = op.model, op.model.subgraphs[op.subgraph], op.inputs[0].quantization
    centred = schema.QuantizationParametersT(scale=narrow.scale, zeroPoint=np.zeros(1, np.int64))
    name = f"{text_of(op.outputs[0].name)}/cast"
    stored = new_tensor(model, op.subgraph, op.raw.outputs[0], name=name, quantization=centred)
    offset = new_constant(model, op.subgraph, np.array(-narrow.zeroPoint[0], np.int16))
    graph.tensors[offset].quantization = centred
    place = graph.operators.index(op.raw)
    graph.operators[place : place + 1] = added = [
        new_operator(model, "CAST", op.raw.inputs, [stored]),
        new_operator(model, "ADD", [stored, offset], op.raw.outputs, schema.AddOptionsT(potScaleInt16=False)),
    ]
    for raw in added:
        Operator(model, op.subgraph, raw).require_version()


def flatten_wide_rows(model: ModelFile) -> None:
    """Its FULLY_CONNECTED computes only part of an int16 result that has more than two axes."""
    for op in operators(model):
        if op.name == "FULLY_CONNECTED" and type_of(op.outputs[0]) == "int16" and len(shape_of(op.outputs[0])) > 2:
            _flatten(op)


def _flatten(op: Operator) -> None:
    model, graph, (result,), (final,) = op.model, op.model.subgraphs[op.subgraph], op.outputs, op.raw.outputs
    (*rows, width), sizes, added = shape_of(result), np.array(sizes_of(result), np.int32), []

    def tensor(role: str, **fields: object) -> int:
        return new_tensor(model, op.subgraph, final, name=f"{text_of(result.name)}/{role}", **fields)

    def on_sizes(name: str, inputs: list[int], options: object) -> int:
        fields = {"type": schema.TensorType.INT32, "shape": [len(sizes)], "shapeSignature": None, "quantization": None}
        added.append(new_operator(model, name, inputs, [tensor(name.lower(), **fields)], options))
        return int(added[-1].outputs[0])

    flat = tensor("rows", shape=[math.prod(rows), width], shapeSignature=[-1, width] if -1 in sizes else None)
    op.raw.outputs, op.options.keepNumDims = [flat], False
    if (sizes < 0).sum() < 2:
        shape = new_constant(model, op.subgraph, sizes)
    else:  # the input's shape, with another last size
        growth = new_constant(model, op.subgraph, sizes - np.array(sizes_of(op.inputs[0]), np.int32))
        given = on_sizes("SHAPE", op.raw.inputs[:1], schema.ShapeOptionsT(schema.TensorType.INT32))
        shape = on_sizes("ADD", [given, growth], schema.AddOptionsT())
    place = graph.operators.index(op.raw) + 1
    graph.operators[place:place] = [*added, new_operator(model, "RESHAPE", [flat, shape], [final])]
