"""Finds the integer ops that would run slower on a CPU than the same model with only its weights quantized.

Calibrated scales pay only in a long run of integer layers, as in a CNN. Between float ops, as in a transformer, a layer
that rounds its own input multiplies as fast, needs no conversions, and is more accurate.
"""

from collections.abc import Sequence

from jax2tflite.emitter.passes.quantize.smoothing import Partition
from jax2tflite.emitter.quantize.graph import Graph, Place, weights_of
from jax2tflite.emitter.tflite import Operator

_FEWEST_LAYERS = 4
"""A gated feed-forward block has three."""
IN_A_SHORT_RUN = "Between float ops, a CPU runs it faster so. `quantize_io=integer` asks for integers throughout."
THROUGH_FLOATS = "XNNPACK has no int8 kernel for it, so its input is dequantized and its result quantized again."
WITHOUT_INT8_KERNELS = ("HARD_SWISH", "AVERAGE_POOL_2D", "RELU", "RELU6", "ABS")
"""The ops that go `THROUGH_FLOATS`. XNNPACK turns an activation between two such conversions into a lookup table."""


def is_faster_in_float(op: Operator) -> bool:
    """XNNPACK has a float kernel for it, and no int8 one."""
    return op.name in ("GELU", "SOFTMAX") or (op.name == "BATCH_MATMUL" and not weights_of(op))


def in_short_runs(graph: Graph, integer: Sequence[Place]) -> list[Place]:
    """Of the `integer` ops, those that are connected to few layers, unless that is all the model has."""
    members = set(integer)
    runs = Partition([place, *members.intersection(graph.computed(graph.ops[place]))] for place in integer)
    fewest = min(_FEWEST_LAYERS, sum(op.kernel.is_layer for op in graph.layers.values()))
    groups = runs.grouped(integer, lambda place: place).values()
    return [x for group in groups if sum(graph.ops[x].kernel.is_layer for x in group) < fewest for x in group]
