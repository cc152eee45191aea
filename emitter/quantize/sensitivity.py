"""The layers that the graph itself shows to lose far more than their share, and that cost little to keep wider."""

import math
from collections.abc import Iterable, Sequence

from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.quantize.graph import Graph, Place, data_of, place_of, weights_of
from jax2tflite.emitter.tflite import Operator, size_of, sizes_of

_FIRST_SHARE, _FEW_ROWS_SHARE, _ATTENTION_SHARE = 1 / 100, 1 / 10, 1 / 15
"""The largest share of the model's weights that each kind of layer may have."""
_FEW_ROWS = 1 / 16
"""Relative to the layer with the most rows."""
_SYMBOLIC_SIZE = 64
_MEMORY_BOUND_ROWS = 2


def on_raw_inputs(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """Most of an image or a sound is smooth, and a first layer's weights cancel that. Their rounding errors do not.

    Only where it is as small a part of the work, since it then computes in float.
    """
    raw = graph.raw()
    first = [op for op in layers if data_of(op) in raw]
    is_small = _weights(first) <= _FIRST_SHARE * _weights(layers) and work(first) <= 4 * _FIRST_SHARE * work(layers)
    return list(map(place_of, first)) if is_small else []


def on_few_rows(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """Layers after a pooling, or on one token. Their noise is not averaged over positions, and the
    samples give them too few rows to calibrate on. The smallest come first."""
    most, room, found = max(map(_rows, layers), default=0), _FEW_ROWS_SHARE * _weights(layers), list[Operator]()
    for op in sorted(layers, key=lambda op: size_of(weights_of(op))):
        uses = [use for use in graph.uses[weights_of(op).buffer] if weights_of(use)]
        if max(map(_rows, uses)) <= _FEW_ROWS * most and _weights([*found, op]) <= room:
            found.append(op)
    return list(map(place_of, found))


def keys_and_values(graph: Graph, layers: Sequence[Operator]) -> list[Place]:
    """The layers that make attention's keys and values, if they are small because several heads share each."""

    def operands(place: Place) -> list[Place]:
        op = graph.writers.get(place)
        return graph.computed(op) if op and not op.kernel.is_layer else []

    products = (op for op in graph.ops.values() if op.name == "BATCH_MATMUL" and not weights_of(op))
    sources = reachable(((op.subgraph, op.raw.inputs[1]) for op in products), operands)
    found = [op for op in layers if place_of(op) in sources]
    return list(map(place_of, found)) if _weights(found) <= _ATTENTION_SHARE * _weights(layers) else []


def is_memory_bound(op: Operator) -> bool:
    """Whether reading its weights takes longer than multiplying by them. Only then is int4 faster than int8."""
    return _rows(op) <= _MEMORY_BOUND_ROWS


def _rows(op: Operator) -> int:
    return math.prod(_SYMBOLIC_SIZE if size < 0 else size for size in sizes_of(op.outputs[0])[:-1])


def _weights(layers: Iterable[Operator]) -> int:
    return sum({weights_of(op).buffer: size_of(weights_of(op)) for op in layers}.values())


def work(layers: Iterable[Operator]) -> int:
    return sum(_rows(op) * size_of(weights_of(op)) for op in layers)
