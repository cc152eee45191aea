"""Undoes the TFLite converter's FULLY_CONNECTED of two computed matrices, which XNNPACK and integer kernels refuse."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import is_resizable, shape_of, text_of
from jax2tflite.emitter.tflite.uses import new_constant, new_operator, new_tensor, operators


def restore_products(model: ModelFile) -> None:
    for op in operators(model):
        if op.name != "FULLY_CONNECTED" or len(op.inputs) != 2 or op.options.fusedActivationFunction:
            continue
        (x, y), (result,) = op.inputs, op.outputs
        if y.buffer or len(shape_of(result)) != 2 or is_resizable(y):
            continue
        left, right = op.raw.inputs[:2]
        if len(shape_of(x)) != 2:
            shape, width = [shape_of(result)[0], shape_of(y)[1]], shape_of(y)[1]
            fields = {"shape": shape, "shapeSignature": [-1, width] if is_resizable(x) else None}
            rows = new_tensor(model, op.subgraph, left, name=f"{text_of(x.name)}/rows", **fields)
            sizes = new_constant(model, op.subgraph, np.array([-1, width], np.int32))
            steps = model.subgraphs[op.subgraph].operators
            steps.insert(steps.index(op.raw), new_operator(model, "RESHAPE", [left, sizes], [rows]))
            left = rows
        options = schema.BatchMatMulOptionsT(adjY=True)
        vars(op.raw).update(vars(new_operator(model, "BATCH_MATMUL", [left, right], op.raw.outputs, options)))
