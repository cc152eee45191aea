"""Finds where a tensor's readers saturate, so that its range can leave out the values beyond."""

import math
from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.passes.quantize.patterns import MASKED
from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, place_of
from jax2tflite.emitter.tflite import Operator

_UNSATURATED = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "HARD_SWISH": (-3, math.inf),
    "GELU": (-5, math.inf),
    "ELU": (-12, math.inf),
    "TANH": (-6, 6),
    "LOGISTIC": (-12, 12),
}
"""Outside these ranges, each function is constant to within the resolution of int16."""
_SILU = (-12, math.inf)
_IGNORED_BELOW = {"SOFTMAX": MASKED, "MAX_POOL_2D": -1e30, "REDUCE_MAX": -1e30}
_KEEP_MASKS = ("RESHAPE", "TRANSPOSE", "CONCATENATION", "PAD", "PADV2", "SELECT_V2", "MINIMUM")
_MASK_DEPTH = {"int8": 6, "int16": 12}
"""All the masked logits of a row together get e to the minus this of the softmax, which is below its resolution."""
_RECTIFIERS = (schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.RELU6)


def as_read(graph: Graph, place: Place, array: Array, read: Callable[[Place], Array | None]) -> Array:
    """The array clipped as far as its readers allow. `read` gives other tensors of the same run, if they were kept."""
    readers = graph.readers[place]
    if not readers or place in graph.outputs or place in graph.inputs:
        return array
    if (masked := array <= _masked_below(graph, place)).any() and not masked.all():
        return np.where(masked, array[~masked].min(), array)
    if len(readers) == 1 and (other := _added_before_a_rectifier(graph, readers[0], place)):
        addend = read(other)
        is_alike = addend is not None and addend.shape == array.shape
        return np.maximum(array, np.minimum(-addend, 0)) if addend is not None and is_alike else array
    lows, highs = zip(*(_unsaturated_range(graph, op, place) for op in readers))
    return array if min(lows) == -math.inf else np.clip(array, min(lows), max(highs))


def constant_bounds(graph: Graph, op: Operator) -> list[tuple[float, float]]:
    """The least and greatest element of each constant operand, except those that may saturate."""
    if op.name in ("MAXIMUM", "MINIMUM"):
        return []
    limit = _masked_below(graph, place_of(op)) if op.name in MOVES else math.nan
    held = (x if math.isnan(limit) else x[~(x <= limit)] for x in graph.constants(op))
    return [(float(x.min()), float(x.max())) for x in held if x.size]


def masked_logit(graph: Graph, op: Operator, rows: Array, dtype: str) -> float:
    """If the op masks logits: a number low enough to stand for the masked ones, which saturate. Otherwise 0."""
    place = place_of(op)
    if _masked_below(graph, place) != MASKED or not any(x.min() <= MASKED for x in graph.constants(op)):
        return 0
    is_direct = all(reader.name == "SOFTMAX" for reader in graph.readers[place])
    return float(rows.max(1).min() if is_direct else rows.min()) - math.log(rows.shape[1]) - _MASK_DEPTH[dtype]


def _masked_below(graph: Graph, place: Place) -> float:
    """If only softmaxes or maxima read the tensor: the limit under which elements do not matter. Otherwise NaN."""
    limits = [
        _IGNORED_BELOW.get(op.name) or (_masked_below(graph, place_of(op)) if op.name in _KEEP_MASKS else math.nan)
        for op in graph.readers[place]
    ]
    return float(np.min(limits)) if limits and place not in graph.outputs else math.nan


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
