"""Reads uint8 on a runtime whose CAST does not. DEQUANTIZE does, from a copy in which each byte stands for itself."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import shape_of, text_of, type_of
from jax2tflite.emitter.tflite.uses import Operator, new_operator, new_tensor, operators


def dequantize_bytes(model: ModelFile) -> None:
    """For a model of fixed sizes."""
    for op in operators(model):
        if op.name == "CAST" and type_of(op.inputs[0]) == "uint8" != type_of(op.outputs[0]):
            _dequantize(op)


def _dequantize(cast: Operator) -> None:
    model, graph, (result,) = cast.model, cast.model.subgraphs[cast.subgraph], cast.outputs

    def added(role: str, **fields: object) -> list[int]:
        return [new_tensor(model, cast.subgraph, cast.raw.outputs[0], name=f"{text_of(result.name)}/{role}", **fields)]

    unit = schema.QuantizationParametersT(scale=np.ones(1, np.float32), zeroPoint=np.zeros(1, np.int64))
    scaled, is_float = added("bytes", type=schema.TensorType.UINT8, quantization=unit), type_of(result) == "float32"
    floats = cast.raw.outputs if is_float else added("floats", type=schema.TensorType.FLOAT32)
    place = graph.operators.index(cast.raw)
    graph.operators[place : place + 1] = [
        new_operator(model, "RESHAPE", cast.raw.inputs, scaled, schema.ReshapeOptionsT(list(shape_of(result)))),
        new_operator(model, "DEQUANTIZE", scaled, floats),
        *([] if is_float else [new_operator(model, "CAST", floats, cast.raw.outputs)]),
    ]
