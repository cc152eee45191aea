"""Decides how each operator is quantized, or why it is not."""

import enum
import fnmatch
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax2tflite.emitter import targets
from jax2tflite.emitter.quantize.editing import elements
from jax2tflite.emitter.tflite import ModelFile, Operator, operators, shape_of, type_of
from jax2tflite.schemas import InvalidOption, Options, listed

Ranges = Mapping[tuple[int, int], tuple[float, float]]
"""The least and greatest number seen in each (subgraph, tensor)."""

FEWEST_WEIGHTS = 1024
"""Below this, the scales and the extra ops cost what the smaller type saves."""
INT4_BLOCK = 32
_MASK = 1e8
_LARGEST_HALF = 65504


class Method(enum.Enum):
    FLOAT = enum.auto()
    HALF = enum.auto()
    """float16 weights, widened when the model loads."""
    STORED = enum.auto()
    """int8 weights, widened when the model loads."""
    TABLE = enum.auto()
    """An int8 table, of which only the rows that are read are widened."""
    DYNAMIC = enum.auto()
    """int8 weights. The kernel rounds its input as it runs, and gives floats."""
    DYNAMIC_INT4 = enum.auto()
    INTEGER = enum.auto()
    """Inputs, weights and results are all integers, with calibrated scales."""


class Choice(NamedTuple):
    method: Method
    reason: str = ""
    """Why the operator computes in float, or keeps float weights."""


Plan = dict[Operator, Choice]


def make_plan(model: ModelFile, options: Options, ranges: Ranges) -> Plan:
    """What is in float stays so up to the next layer. That spares conversions, and norms lose most by rounding."""
    every = operators(model)
    skipped = _skipped(every, options.skipped_layers)
    tables = {weights.buffer for op in every if op.name == "GATHER" and (weights := weights_of(op))}
    tied = {weights.buffer for op in every if op.kernel.is_layer and (weights := weights_of(op))} & tables
    floats: set[Any] = set()

    def choose(op: Operator) -> Choice:
        if op in skipped:
            return Choice(Method.FLOAT, "`quantize_skip` names it.")
        if not options.is_calibrated:
            return _for_weights(op, options, tied)
        is_table = op.name == "GATHER" and op.inputs[0].buffer
        if is_table and (options.quantize == "int16x8" or op.inputs[0].buffer in tied):
            reason = "As an integer op, it would store a second copy of the table, or a wider one."
        elif not (reason := _against_integers(op, options, ranges)):
            if op.kernel.is_layer or floats.isdisjoint(op.inputs):
                return Choice(Method.INTEGER)
            reason = "It reads the result of an op in float, which is rounded only by the next layer."
        return Choice(_for_weights(op, options, tied).method, reason)

    plan = {}
    for op in every:
        plan[op] = choose(op)
        if plan[op].method is not Method.INTEGER:
            floats.update(x for x in op.outputs if type_of(x) == "float32")
    return plan


def weights_of(op: Operator) -> Any:
    """The float constant that a layer multiplies by, or that a gather reads from. None if there is none."""
    places = {"GATHER": [0], "BATCH_MATMUL": [1, 0]}.get(op.name, [1] if op.kernel.is_layer else [])
    return next((x for i in places if (x := op.inputs[i]).buffer and type_of(x) == "float32"), None)


def _for_weights(op: Operator, options: Options, tied: set[int]) -> Choice:
    """`tied` has the buffers that are both a table and a layer's weights, and so must be rounded alike for both."""
    if (weights := weights_of(op)) is None:
        return Choice(Method.FLOAT, "Only the weights of layers and the tables of lookups are quantized.")
    if math.prod(shape_of(weights)) < FEWEST_WEIGHTS:
        return Choice(Method.FLOAT, "It is too small to gain by it.")
    data = elements(op.model, weights)
    largest = np.maximum(data.max(), -data.min())
    if not largest < (_LARGEST_HALF if options.quantize == "float16" else _MASK):
        return Choice(Method.FLOAT, f"It holds {largest:g}, which is out of the smaller type's reach.")
    if options.quantize == "float16":
        return Choice(Method.HALF)
    if op.name == "GATHER":
        return Choice(Method.TABLE)
    if not (target := targets.named(options.target)).mixes_types:
        return Choice(Method.FLOAT, f"{target.title} has no kernels for float data with integer weights.")
    return _for_layer(op, weights, options, weights.buffer in tied)


def _for_layer(op: Operator, weights: Any, options: Options, is_table: bool) -> Choice:
    if op.name == "FULLY_CONNECTED":
        is_int4 = options.quantize == "int4_weights" and not is_table and shape_of(weights)[1] % INT4_BLOCK == 0
        return Choice(Method.DYNAMIC_INT4 if is_int4 else Method.DYNAMIC)
    if op.name == "CONV_2D" and shape_of(op.inputs[0])[3] == shape_of(weights)[3]:
        return Choice(Method.DYNAMIC)
    # XNNPACK has no dynamic kernel for the rest, and its float kernels are faster than the builtin ones.
    if (target := targets.named(options.target)).widens_weights:
        return Choice(Method.STORED)
    if op.name == "DEPTHWISE_CONV_2D":
        return Choice(Method.DYNAMIC)
    return Choice(Method.FLOAT, f"{target.title} does not widen weights that have a scale for each channel.")


def _against_integers(op: Operator, options: Options, ranges: Ranges) -> str:
    """Why the operator cannot compute on integers, or an empty string."""
    tensors = op.model.subgraphs[op.subgraph].tensors
    floats = [i for i in (*op.raw.inputs, *op.raw.outputs) if i >= 0 and type_of(tensors[i]) == "float32"]
    integer = "int16" if options.quantize == "int16x8" else "int8"
    if op.subgraph not in {each.subgraphIndex for each in op.model.signatures}:
        return "It is inside a loop or a branch, where ranges cannot be calibrated."
    if not floats or integer not in op.kernel.integer:
        return f"It has no dependable {integer} kernel."
    if not (target := targets.named(options.target)).has(op.name, integer):
        return f"{target.title} has no {integer} kernel for it."
    if op.name == "BATCH_MATMUL" and integer == "int16" and weights_of(op):
        return "tflite-runtime 2.14 does not multiply batches of int16 by int8."
    if op.kernel.is_layer and not _has_plain_operands(op):
        return "Its integer kernel needs computed data, and constant weights."
    for index in floats:
        bounds = elements(op.model, tensors[index]) if tensors[index].buffer else ranges.get((op.subgraph, index))
        if bounds is None:
            return "One of its tensors was empty in every sample."
        if np.isnan(largest := np.abs(bounds).max()):
            return 'It meets NaN, which integers lack. `jnp.take` fills with NaN, unless it is given mode="clip".'
        if largest >= _MASK:
            return f"It meets {largest:g}, as a mask does, and a scale for that would round all else to zero."
    return ""


def _has_plain_operands(op: Operator) -> bool:
    if op.name == "BATCH_MATMUL":
        return not op.inputs[0].buffer
    computed = [position for position, x in enumerate(op.inputs) if type_of(x) == "float32" and not x.buffer]
    return computed == [op.kernel.data]


def _skipped(every: list[Operator], patterns: list[str]) -> set[Operator]:
    """A pattern stands for whole parts of a name stack, so `Dense_1` does not take `Dense_10` with it."""
    skipped: set[Operator] = set()
    for pattern in patterns:
        found = {op for op in every if fnmatch.fnmatchcase(f"/{op.source.name}/", f"*/{pattern.strip('/')}/*")}
        if not found:
            names = list(dict.fromkeys(op.source.name for op in every if weights_of(op) and op.source.name))
            raise InvalidOption(
                f"`quantize_skip` names {pattern!r}, which is no part of any op's JAX name. "
                f"The layers are: {listed(names) or 'none'}. `jax.named_scope` gives a name to a part of a function."
            )
        skipped |= found
    return skipped
