"""Measures what each layer loses to quantization by itself.

Noise is handed on, so in a plain run the last layers always look worst. Here the model is cut at every tensor of the
float original, and each piece gets the original's own inputs. The float pieces run too, since what a loop's tensors
hold after its last round need not belong together.
"""

import copy
from collections.abc import Iterator, Mapping

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.fidelity import EXACT, snr
from jax2tflite.emitter.quantize.calibration import Inputs, Observer
from jax2tflite.emitter.quantize.editing import copy_of
from jax2tflite.emitter.quantize.graph import Place, place_of
from jax2tflite.emitter.tflite import ModelFile, Operator, as_real, as_stored, is_quantized, operators, type_of
from jax2tflite.schemas import LayerLoss

_LISTED = 10


def rank_layers(
    original: ModelFile, quantized: ModelFile, labels: Mapping[Place, str], samples: Mapping[str, Inputs]
) -> list[LayerLoss]:
    """The `quantized` model keeps the tensor indices of the float `original`."""
    layers = _changed_layers(original, quantized, cuts := _Cuts(quantized, original))
    needed = {op: _computed_operands(op) + cuts.operands(place_of(op)) for op in layers}
    seen = _held(original, {place for places in needed.values() for place in places}, samples)
    layers = [op for op in layers if all(place in seen for place in needed[op])]
    want, got = (_run_pieces(model, original, layers, seen) for model in (original, quantized))
    losses = (
        LayerLoss(op=op.name, source=op.source, snr=snr(result, wanted), layer=labels.get(place_of(op)))
        for op, result, wanted in zip(layers, got, want)
    )
    return sorted((each for each in losses if each.snr < EXACT), key=lambda each: each.snr)[:_LISTED]


def _computed_operands(op: Operator) -> list[Place]:
    tensors = op.model.subgraphs[op.subgraph].tensors
    return [(op.subgraph, i) for i in op.raw.inputs if i >= 0 and not tensors[i].buffer]


class _Cuts:
    """Finds the operators that stand for one of the original's."""

    def __init__(self, model: ModelFile, original: ModelFile) -> None:
        self.counts = [len(graph.tensors) for graph in original.subgraphs]
        self.is_constant = [[bool(x.buffer) for x in graph.tensors] for graph in original.subgraphs]
        self.writers = {(op.subgraph, i): op for op in operators(model) for i in op.raw.outputs}

    def is_cut(self, subgraph: int, index: int) -> bool:
        return 0 <= index < self.counts[subgraph] and not self.is_constant[subgraph][index]

    def piece(self, subgraph: int, result: int) -> Iterator[Operator]:
        op = self.writers[subgraph, result]
        for index in op.raw.inputs:
            if (subgraph, index) in self.writers and not self.is_cut(subgraph, index):
                yield from self.piece(subgraph, index)
        yield op

    def operands(self, place: Place) -> list[Place]:
        """The cuts that its piece reads."""
        return [(place[0], i) for op in self.piece(*place) for i in op.raw.inputs if self.is_cut(place[0], i)]


def _changed_layers(original: ModelFile, quantized: ModelFile, cuts: _Cuts) -> list[Operator]:
    def is_changed(op: Operator) -> bool:
        tensors = (x for each in cuts.piece(op.subgraph, op.raw.outputs[0]) for x in each.inputs if x.buffer)
        result = quantized.subgraphs[op.subgraph].tensors[op.raw.outputs[0]]
        return is_quantized(result) or any(is_quantized(x) or type_of(x) == "float16" for x in tensors)

    plain = (op for op in operators(original) if op.name not in ("WHILE", "IF", "DEQUANTIZE") and len(op.outputs) == 1)
    return [op for op in plain if type_of(op.outputs[0]) == "float32" and is_changed(op)]


def _held(model: ModelFile, places: set[Place], samples: Mapping[str, Inputs]) -> dict[Place, Array]:
    observer = Observer(model, keeps_all=True)
    for signature, inputs in samples.items():
        observer.run(signature, inputs)
    arrays = {place: array for place in places if (array := observer.read(*place)) is not None}
    return {(at, i): as_real(array, model.subgraphs[at].tensors[i]) for (at, i), array in arrays.items()}


def _run_pieces(
    model: ModelFile, original: ModelFile, layers: list[Operator], seen: Mapping[Place, Array]
) -> list[Array]:
    """Each subgraph is reduced to its pieces, side by side, and the tensors at their cuts become inputs."""
    model = copy_of(model)
    cuts, model.signatures = _Cuts(model, original), []
    for subgraph, graph in enumerate(model.subgraphs):
        results = [op.raw.outputs[0] for op in layers if op.subgraph == subgraph]
        kept = list(dict.fromkeys(op for result in results for op in cuts.piece(subgraph, result)))
        given: dict[int, int] = {}
        for op in kept:
            for position, index in enumerate(op.raw.inputs):
                if cuts.is_cut(subgraph, index):
                    op.raw.inputs[position] = given.setdefault(index, len(graph.tensors) + len(given))
        graph.tensors += [copy.copy(graph.tensors[index]) for index in given]
        graph.operators, graph.inputs, graph.outputs = [op.raw for op in kept], list(given.values()), results
        for index, twin in given.items():
            graph.tensors[twin].shape, graph.tensors[twin].shapeSignature = list(seen[subgraph, index].shape), None
        if results:
            model.add_signature(str(subgraph), subgraph, list(map(str, given)), list(map(str, results)))

    observer, arrays = Observer(model, keeps_all=True), {}
    for signature in model.signatures:
        subgraph, tensors = signature.subgraphIndex, model.subgraphs[signature.subgraphIndex].tensors
        inputs = {x.name: as_stored(seen[subgraph, int(x.name)], tensors[x.tensorIndex]) for x in signature.inputs}
        for name, array in observer.run(signature.signatureKey, inputs).items():
            arrays[subgraph, int(name)] = as_real(array, tensors[int(name)])
    return [arrays[op.subgraph, op.raw.outputs[0]] for op in layers]
