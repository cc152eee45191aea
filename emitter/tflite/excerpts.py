"""A model in which some operators of another can be run by themselves."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir.content import Content
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.uses import Operator, called_fields


class Excerpts:
    def __init__(self, graphs: ModelFile, buffer: Callable[[int], Content]) -> None:
        self._graphs, self._buffer, self.file = graphs, buffer, ModelFile()
        self.file.operator_codes = graphs.operator_codes

    def add(
        self, ops: Sequence[Operator], shapes: Sequence[Sequence[int]], outputs: Sequence[int]
    ) -> tuple[int, dict[int, int]]:
        """Adds a subgraph that computes the `outputs`. Returns its index, and its inputs by their original indices."""
        made, read = [i for op in ops for i in op.raw.outputs], [i for op in ops for i in op.raw.inputs if i >= 0]
        originals = self._graphs.subgraphs[ops[0].subgraph].tensors
        scales = [blocks.scales for i in read if (blocks := _blocks_of(originals[i]))]
        places = {old: new for new, old in enumerate(dict.fromkeys(read + scales + made))}
        tensors = [copy.copy(originals[old]) for old in places]
        for old, tensor in zip(places, tensors):
            tensor.shape = list(shapes[old])
            if blocks := _blocks_of(tensor):
                tensor.quantization = copy.deepcopy(tensor.quantization)
                tensor.quantization.details.scales = places[blocks.scales]
        raws = [copy.copy(op.raw) for op in ops]
        for raw in raws:
            raw.inputs, raw.outputs = ([places.get(i, -1) for i in side] for side in (raw.inputs, raw.outputs))
        inputs = {old: places[old] for old in sorted(places.keys() - made) if not originals[old].buffer}
        graph = schema.SubGraphT(tensors, list(inputs.values()), [places[i] for i in outputs], raws)
        return self._adopted(graph), inputs

    def _adopted(self, graph: Any) -> int:
        """Adds a subgraph, with copies of the weights that it reads and of the subgraphs that it calls."""
        index, graph = len(self.file.subgraphs), copy.copy(graph)
        self.file.subgraphs.append(graph)
        graph.tensors, graph.operators = list(map(copy.copy, graph.tensors)), list(map(copy.copy, graph.operators))
        for tensor in graph.tensors:
            tensor.buffer = tensor.buffer and self.file.buffers.index(self._buffer(tensor.buffer))
        for raw in graph.operators:
            raw.builtinOptions, raw.builtinOptions2 = copy.copy(raw.builtinOptions), copy.copy(raw.builtinOptions2)
            for options in (raw.builtinOptions, raw.builtinOptions2):
                for name in called_fields(options):
                    setattr(options, name, self._adopted(self._graphs.subgraphs[getattr(options, name)]))
        return index


def _blocks_of(tensor: Any) -> Any:
    """The blockwise quantization of int4 weights, whose scales are another tensor. None for any other tensor."""
    return tensor.quantization and tensor.quantization.details
