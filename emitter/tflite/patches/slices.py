"""SLICE of a resizable tensor finds the size of its result only as it runs, and STRIDED_SLICE beforehand.

The GPU accelerator loads no model with the first. The TFLite converter makes it of the second.
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import is_resizable
from jax2tflite.emitter.tflite.uses import Operator, elements, new_constant, new_operator, operators


def is_sized_late(op: Operator) -> bool:
    return op.name == "SLICE" and is_resizable(op.inputs[0])


def size_slices_ahead(model: ModelFile) -> None:
    for op in operators(model):
        size_ahead(op)


def size_ahead(op: Operator) -> None:
    if not is_sized_late(op) or not all(x.buffer for x in op.inputs[1:]):
        return
    start, sizes = (elements(op.model, x).astype(np.int32) for x in op.inputs[1:])
    box = [new_constant(op.model, op.subgraph, each) for each in (start, start + sizes, np.ones_like(start))]
    to_the_end = schema.StridedSliceOptionsT(endMask=sum(1 << axis for axis, size in enumerate(sizes) if size == -1))
    strided = new_operator(op.model, "STRIDED_SLICE", [op.raw.inputs[0], *box], op.raw.outputs, to_the_end)
    vars(op.raw).update(vars(strided))
    op.require_version()
