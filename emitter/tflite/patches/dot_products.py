"""Keeps FULLY_CONNECTED with int8 weights and float data off a kernel that crashes tflite-runtime 2.14 on ARM.

On a core with dot products, that kernel reads a scale for each row of the weights even where there is none. It takes
only an even number of rows, so the weights get one more, of zeros, and the result loses it again.
"""

from typing import Any

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.tflite.kernels import kernel_named
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.patches.slices import size_ahead
from jax2tflite.emitter.tflite.tensors import is_resizable, shape_of, size_of, sizes_of, type_of
from jax2tflite.emitter.tflite.uses import Operator, elements, new_constant, new_operator, new_tensor, operators


def make_rows_odd(model: ModelFile) -> None:
    """Each layer or lookup that reads the same weights gets the new ones, so that the file still holds them once."""
    every = operators(model)
    layers = [op for op in every if op.name == "FULLY_CONNECTED" and _is_hybrid(op)]
    exposed = {_key(op.inputs[1]) for op in layers if _may_crash(op)}
    exposed -= {_key(op.inputs[1]) for op in layers if len(shape_of(op.outputs[0])) > kernel_named("SLICE").most_axes}
    layers = [op for op in layers if _key(op.inputs[1]) in exposed]
    tables = [op.inputs[0] for op in every if op.name == "GATHER" and op.options.axis == 0]
    for tensor in dict.fromkeys(x for x in (*(op.inputs[1] for op in layers), *tables) if _key(x) in exposed):
        tensor.buffer = model.buffers.index(longer := _with_a_row_of_zeros(model, tensor))
        tensor.shape = list(longer.shape)
    for op in layers:
        _drop_the_last_channel(op)
    for buffer in {buffer for buffer, _ in exposed} - {x.buffer for graph in model.subgraphs for x in graph.tensors}:
        model.buffers.contents[buffer] = np.zeros(0, np.uint8)


def _key(tensor: Any) -> tuple[int, tuple[int, ...]]:
    return tensor.buffer, shape_of(tensor)


def _is_hybrid(op: Operator) -> bool:
    x, weights = op.inputs[:2]
    return (type_of(x), type_of(weights)) == ("float32", "int8") and len(weights.quantization.scale) == 1


def _may_crash(op: Operator) -> bool:
    """By the conditions in neon_tensor_utils.cc. Many rows of data go to another library."""
    (outputs, depth), x = shape_of(op.inputs[1]), op.inputs[0]
    rows = size_of(x) // depth
    is_many = rows >= 16 and rows.bit_length() - (max(outputs, depth) // min(outputs, depth)).bit_length() > 2
    return depth % 16 == 0 and outputs % 2 == 0 and (is_resizable(x) or (rows > 1 and not is_many))


def _with_a_row_of_zeros(model: ModelFile, tensor: Any) -> Array:
    array = elements(model, tensor)
    return np.concatenate([array, np.zeros_like(array[:1])])


def _drop_the_last_channel(op: Operator) -> None:
    model, graph, result = op.model, op.model.subgraphs[op.subgraph], op.outputs[0]
    if len(op.inputs) > 2:
        op.raw.inputs[2] = new_constant(model, op.subgraph, _with_a_row_of_zeros(model, op.inputs[2]))
    sizes = np.array(sizes_of(result), np.int32)
    shape = [*shape_of(result)[:-1], shape_of(result)[-1] + 1]
    signature, name = [*sizes[:-1], shape[-1]] if is_resizable(result) else None, f"#{len(graph.tensors)}"
    whole = new_tensor(model, op.subgraph, op.raw.outputs[0], name=name, shape=shape, shapeSignature=signature)
    box = [new_constant(model, op.subgraph, each) for each in (np.zeros_like(sizes), sizes)]
    cut = new_operator(model, "SLICE", [whole, *box], list(op.raw.outputs))
    op.raw.outputs = cut.inputs[:1]
    graph.operators.insert(graph.operators.index(op.raw) + 1, cut)
    size_ahead(added := Operator(model, op.subgraph, cut))
    added.require_version()
