"""Undoes the TFLite converter's FULLY_CONNECTED of two computed matrices, which XNNPACK and integer kernels refuse."""

from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import shape_of
from jax2tflite.emitter.tflite.uses import new_operator, operators


def restore_products(model: ModelFile) -> None:
    for op in operators(model):
        if op.name != "FULLY_CONNECTED" or len(op.inputs) != 2 or op.options.fusedActivationFunction:
            continue
        if not op.inputs[1].buffer and all(len(shape_of(x)) == 2 for x in (*op.inputs, *op.outputs)):
            options = schema.BatchMatMulOptionsT(adjY=True)
            vars(op.raw).update(vars(new_operator(model, "BATCH_MATMUL", op.raw.inputs[:2], op.raw.outputs, options)))
