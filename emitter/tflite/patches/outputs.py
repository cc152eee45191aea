"""Makes a signature work with the buffers that `CompiledModel` and LiteRT.js hand the runtime, one for each output.

Such a buffer is filled only if its tensor is a constant, or if an operator writes it while the model runs and leaves
its memory to the runtime. This edits the file, since the TFLite converter removes any copy.
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.patches.aliases import VIEWS, read_a_copy
from jax2tflite.emitter.tflite.patches.slices import is_sized_late
from jax2tflite.emitter.tflite.tensors import is_resizable, shape_of, type_of
from jax2tflite.emitter.tflite.uses import Operator, new_constant, new_operator, new_tensor, operators

_TAKE_SIZES = ("RESHAPE", "BROADCAST_TO", "TILE", "SLICE", "STRIDED_SLICE", "PAD", "TOPK_V2")
_SIZE_POSITIONS = {"SCATTER_ND": slice(2, 3), "TRANSPOSE_CONV": slice(1), "RANGE": slice(3), "PADV2": slice(1, 2)}
_SIZE_POSITIONS |= dict.fromkeys((*_TAKE_SIZES, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), slice(1, None))


def fit_to_buffers(model: ModelFile, subgraph: int) -> None:
    """For the last signature that was added, whose main graph is `subgraph`."""
    own = [op for op in operators(model) if op.subgraph >= subgraph]
    for op in own:
        if op.name == "RESHAPE" and not shape_of(op.outputs[0]):
            without_a_shape(op.raw)
    graph, main = model.subgraphs[subgraph], [op for op in own if op.subgraph == subgraph]
    from_data = set(graph.inputs)
    for op in main:
        if op.name != "SHAPE" and not from_data.isdisjoint(op.raw.inputs):
            from_data.update(op.raw.outputs)
    written = {index for op in main if not _allocates_late(op) for index in op.raw.outputs}
    unclaimed = (written & from_data) | {index for index in graph.outputs if graph.tensors[index].buffer}
    for position, index in enumerate(graph.outputs):
        if index not in unclaimed and all(shape_of(graph.tensors[index])):
            graph.outputs[position] = _copied(model, subgraph, index, index in from_data)
        unclaimed.discard(index)
    if any(map(_allocates_late, main)):
        _keep_views_off_outputs(main, set(graph.outputs))


def has_computed_sizes(op: Operator) -> bool:
    return not all(x.buffer for x in op.inputs[_SIZE_POSITIONS.get(op.name, slice(0))])


def _allocates_late(op: Operator) -> bool:
    """Whether its kernel may find the size of its result only as it runs, and then takes memory of its own."""
    is_always = op.name in ("WHILE", "IF") or op.name.startswith("UNSORTED_SEGMENT")
    is_top = op.name == "TOPK_V2" and is_resizable(op.inputs[0])
    return is_always or is_top or has_computed_sizes(op) or is_sized_late(op)


def _keep_views_off_outputs(main: list[Operator], outputs: set[int]) -> None:
    """A view stays in the arena when its output moves to a buffer, and is left behind if the arena then grows."""
    for op in main:
        if op.name in VIEWS and op.raw.inputs[0] in outputs and op.raw.outputs[0] not in outputs:
            read_a_copy(op, 0)


def without_a_shape(reshape: schema.OperatorT) -> None:
    """A scalar's shape is an empty vector, which has no buffer, and so would not count as a constant."""
    reshape.inputs = reshape.inputs[:1]
    reshape.builtinOptions = schema.ReshapeOptionsT([])
    reshape.builtinOptionsType = schema.BuiltinOptions.ReshapeOptions


def _copied(model: ModelFile, subgraph: int, index: int, is_from_data: bool) -> int:
    """RESHAPE takes every type on every runtime. But it needs fixed sizes here, and may be constant-folded."""
    graph = model.subgraphs[subgraph]
    source, result = graph.tensors[index], new_tensor(model, subgraph, index)
    if source.buffer:
        return result
    if is_resizable(source) or not is_from_data:
        raw = new_operator(model, "BITCAST" if type_of(source) == "uint64" else "CAST", [index], [result])
        Operator(model, subgraph, raw).require_version()
    else:
        sizes = np.array(shape_of(source), np.int32)
        raw = new_operator(model, "RESHAPE", [index, new_constant(model, subgraph, sizes)], [result])
        if not sizes.size:
            without_a_shape(raw)
    graph.operators.append(raw)
    return result
