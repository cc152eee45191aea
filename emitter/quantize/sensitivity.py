"""The layers that the graph itself shows to lose far more than their share, and that cost little to keep wider."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.passes.quantize.patterns import FEW_CHANNELS
from jax2tflite.emitter.quantize.graph import Graph, Place, data_of, place_of, weights_of
from jax2tflite.emitter.tflite import Operator, shape_of, size_of, sizes_of

_FIRST_SHARE, _INT8_SHARE, _KEYS_AND_VALUES_SHARE = 1 / 100, 1 / 10, 1 / 15
"""The largest share of the model's weights that each kind of layer may have."""
_FEW_ROWS = 1 / 16
"""Relative to the layer with the most rows."""
_SYMBOLIC_SIZE = 64
_MEMORY_BOUND_ROWS = 2


def on_raw_inputs(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """Most of an image or a sound is smooth, and a first layer's weights cancel that. Their rounding errors do not.

    Only where it is as small a part of the work, since it then computes in float, as a thin convolution does anyway.
    """
    raw = graph.raw()
    first = [op for op in layers if data_of(op) in raw]
    slowed = [op for op in first if not is_thin_convolution(op)]
    is_small = _weights(first) <= _FIRST_SHARE * _weights(layers) and work(slowed) <= 4 * _FIRST_SHARE * work(layers)
    return list(map(place_of, first)) if is_small else []


def is_thin_convolution(op: Operator) -> bool:
    """Whether it has so few input channels that it is faster in float than in int8."""
    return op.name == "CONV_2D" and shape_of(weights_of(op))[-1] <= FEW_CHANNELS


def worth_int8(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """Of the dense layers that could be int4, those that lose most for their size.

    A head's errors reach the outputs whole, so it comes first. A layer in a residual branch adds only a small part of
    them, even on few rows, and loses less than attention does in a model that pools its rows.
    """
    few, limit = _with_few_rows(graph, layers), _few_rows(layers)
    sums = (op for op in graph.ops.values() if op.name == "ADD" and len(graph.computed(op)) == 2)
    summed = reachable(map(place_of, sums), lambda x: graph.computed(graph.writers[x]) if x in graph.writers else [])
    heads = [op for op in few if place_of(op) not in summed]
    is_pooled = all(_rows(graph.tensor(place)) <= limit for place in graph.outputs)
    attention = _values_and_outputs(graph, layers) if is_pooled else []
    return _within_budget([*heads, *attention, *few], layers) + _shared_keys_and_values(graph, layers)


def on_few_rows(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """The smallest of the layers after a pooling, or on one token."""
    return _within_budget(_with_few_rows(graph, layers), layers)


def _with_few_rows(graph: Graph, layers: Sequence[Operator]) -> list[Operator]:
    """Their noise is not averaged over positions, and the samples give them too few rows to calibrate on.
    The smallest come first."""
    limit, found = _few_rows(layers), list[Operator]()
    for op in sorted(layers, key=lambda op: size_of(weights_of(op))):
        if all(_rows(use.outputs[0]) <= limit for use in graph.uses[weights_of(op).buffer] if weights_of(use)):
            found.append(op)
    return found


def _values_and_outputs(graph: Graph, layers: Sequence[Operator]) -> list[Operator]:
    """The value and output projections of attention, with those nearest to the model's outputs first.

    Attention averages rows, so their errors are much alike in all rows, and a pooling does not average those out.
    A layer that also makes queries or keys is left out, since most of its weights matter little.
    """
    products, read = _products(graph), _upstream(graph, map(data_of, layers))
    averages = [op for op in products if place_of(op) in read]
    values, queries_and_keys = (
        _upstream(graph, (x for op in products if (op in averages) == is_average for x in graph.computed(op)))
        for is_average in (True, False)
    )
    averaged = reachable(
        map(place_of, averages), lambda x: [place_of(op) for op in graph.readers[x] if not _mixes_channels(op)]
    )
    depths: dict[Place, int] = {}
    for place, op in reversed(graph.ops.items()):
        depths[place] = bool(weights_of(op)) + max((depths[place_of(x)] for x in graph.readers[place]), default=0)
    values -= queries_and_keys
    found = [op for op in layers if place_of(op) in values or data_of(op) in averaged]
    return sorted(found, key=lambda op: depths[place_of(op)])


def _shared_keys_and_values(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """The layers that make attention's keys and values, if they are small because several heads share each."""
    sources = _upstream(graph, ((op.subgraph, op.raw.inputs[1]) for op in _products(graph)))
    found = [op for op in layers if place_of(op) in sources]
    return list(map(place_of, found)) if _weights(found) <= _KEYS_AND_VALUES_SHARE * _weights(layers) else []


def _products(graph: Graph) -> list[Operator]:
    """The matrix products of two computed tensors, of which attention has two."""
    return [op for op in graph.ops.values() if op.name == "BATCH_MATMUL" and len(graph.computed(op)) == 2]


def _mixes_channels(op: Operator) -> bool:
    """Whether it is one of the user's layers or matrix products. A rotation that the quantizer added is not."""
    return op.kernel.is_layer and bool(weights_of(op) or not op.inputs[1].buffer)


def _upstream(graph: Graph, places: Iterable[Place]) -> set[Place]:
    """The tensors, and those that they are computed from, back to the results of layers and matrix products."""

    def operands(place: Place) -> list[Place]:
        op = graph.writers.get(place)
        return graph.computed(op) if op and not _mixes_channels(op) else []

    return reachable(places, operands)


def _within_budget(candidates: Iterable[Operator], layers: Sequence[Operator]) -> list[Place]:
    """Takes each in turn, if it still fits."""
    room, found = _INT8_SHARE * _weights(layers), list[Operator]()
    for op in candidates:
        if _weights([*found, op]) <= room:
            found.append(op)
    return list(map(place_of, found))


def _few_rows(layers: Iterable[Operator]) -> float:
    return _FEW_ROWS * max((_rows(op.outputs[0]) for op in layers), default=0)


def is_memory_bound(op: Operator) -> bool:
    """Whether reading its weights takes longer than multiplying by them. Only then is int4 faster than int8."""
    return _rows(op.outputs[0]) <= _MEMORY_BOUND_ROWS


def _rows(tensor: Any) -> int:
    return math.prod(_SYMBOLIC_SIZE if size < 0 else size for size in sizes_of(tensor)[:-1])


def _weights(layers: Iterable[Operator]) -> int:
    return sum({weights_of(op).buffer: size_of(weights_of(op)) for op in layers}.values())


def work(layers: Iterable[Operator]) -> int:
    return sum(_rows(op.outputs[0]) * size_of(weights_of(op)) for op in layers)
