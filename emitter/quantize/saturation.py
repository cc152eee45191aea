"""Finds where a tensor's readers saturate, so that its range can leave out the values beyond."""

import math
from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.graph import Graph, Place, place_of
from jax2tflite.emitter.tflite import Operator

_UNSATURATED = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "HARD_SWISH": (-3, math.inf),
    "GELU": (-5, math.inf),
    "TANH": (-6, 6),
    "LOGISTIC": (-12, 12),
}
"""Outside these ranges, each function is constant to within the resolution of int16."""
_SILU = (-12, math.inf)
_RECTIFIERS = (schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.RELU6)


def as_read(graph: Graph, place: Place, array: Array, read: Callable[[Place], Array | None]) -> Array:
    """The array clipped as far as its readers allow. `read` gives other tensors of the same run, if they were kept."""
    readers = graph.readers[place]
    if not readers or place in graph.outputs or place in graph.inputs:
        return array
    if len(readers) == 1 and (other := _added_before_a_rectifier(graph, readers[0], place)):
        addend = read(other)
        is_alike = addend is not None and addend.shape == array.shape
        return np.maximum(array, np.minimum(-addend, 0)) if addend is not None and is_alike else array
    lows, highs = zip(*(_unsaturated_range(graph, op, place) for op in readers))
    return array if min(lows) == -math.inf else np.clip(array, min(lows), max(highs))


def _added_before_a_rectifier(graph: Graph, op: Operator, place: Place) -> Place | None:
    """In `relu(x + y)`, as at the end of a residual block, `x` need go no lower than `-y`."""
    if op.name == "ADD" and op.options.fusedActivationFunction in _RECTIFIERS:
        return next((x for x in graph.computed(op) if x != place), None)
    return None


def _unsaturated_range(graph: Graph, op: Operator, place: Place) -> tuple[float, float]:
    gates = {place_of(each) for each in graph.readers[place] if each.name == "LOGISTIC"}
    if op.name == "MUL" and not gates.isdisjoint(graph.computed(op)):
        return _SILU
    return _UNSATURATED.get(op.name, (-math.inf, math.inf))
