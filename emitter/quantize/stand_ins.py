"""Where there are no samples, generated inputs show which channels are outliers.

Training decides that, far more than the input does. It holds only for data in the model's own units, so only what
follows a lookup or a norm is measured. The figures serve for smoothing alone, which leaves the function as it is.
"""

import math
from collections.abc import Sequence

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.parity import generation
from jax2tflite.emitter.passes.quantize.statistics import Moments
from jax2tflite.emitter.quantize import calibration
from jax2tflite.emitter.quantize.calibration import Inputs, Progress
from jax2tflite.emitter.quantize.graph import Graph, Place, data_of, keeps_channels, weights_of
from jax2tflite.emitter.tflite import Operator, size_of, sizes_of

_ROWS, _SYMBOLIC_SIZE = 64, 16
_MOST_WEIGHTS = 1 << 28
"""A run takes as much memory again as the float weights."""


def moments_of(
    graph: Graph, layers: Sequence[Operator], entries: Sequence[Entry], tell: Progress
) -> dict[Place, Moments]:
    foreign = _in_foreign_units(graph)
    layers = [op for op in layers if keeps_channels(op) and data_of(op) not in foreign]
    sizes = {weights_of(op).buffer: size_of(weights_of(op)) for op in graph.layers.values()}
    may_not_end = any(op.name == "WHILE" for op in graph.ops.values())
    if not layers or may_not_end or sum(sizes.values()) > _MOST_WEIGHTS:
        return {}
    rows = max(math.prod(_SYMBOLIC_SIZE if n < 0 else n for n in sizes_of(op.inputs[0])[:-1]) for op in layers)
    samples = {entry.name: _drawn(entry, max(2, _ROWS // (rows or 1))) for entry in entries}
    return calibration.moments_of(graph, layers, samples, tell, with_products=False)


def _drawn(entry: Entry, count: int) -> list[Inputs]:
    sizes = entry.constraints.near(dict.fromkeys(entry.constraints.names[:2], _SYMBOLIC_SIZE)) or entry.example
    return [generation.draw(entry, sizes, number).inputs for number in range(count)]


def _in_foreign_units(graph: Graph) -> set[Place]:
    """The inputs, and what is computed from their magnitudes up to the next norm. An index has none."""
    found = set(graph.inputs)
    for op in graph.ops.values():
        operands = op.raw.inputs[:1] if op.name == "GATHER" else op.raw.inputs
        is_choice = op.name == "SELECT_V2"
        if not graph.is_norm(op) and any((op.subgraph, i) in found for i in operands[is_choice:]):
            found.update((op.subgraph, i) for i in op.raw.outputs)
    return found
