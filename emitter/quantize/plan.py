"""Decides how each operator is quantized, or why it is not."""

import enum
from collections import Counter
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import ops
from jax2tflite.emitter.ir.grids import is_from_integers
from jax2tflite.emitter.passes.quantize import hazards
from jax2tflite.emitter.passes.quantize.patterns import INT4_BLOCK
from jax2tflite.emitter.quantize import islands, saturation, sensitivity
from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, is_plain_layer, keeps_channels, weights_of
from jax2tflite.emitter.tflite import Operator, shape_of, size_of, type_of
from jax2tflite.schemas import Options, Precision, Source

FEWEST_WEIGHTS = 1024
"""Below this, the scales and the extra ops cost what the smaller type saves."""
AFTER_A_FLOAT = "It reads the result of an op in float, which is rounded only by the next layer."
_MASK = 1e8
_LARGEST_HALF = 65504
_PRECISIONS: dict[str, Precision] = {"float16": "float16", "int4_weights": "int4"}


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
    TRAINED = enum.auto()
    """A conversion to integers or back that stands for the fake quantization of training."""

    @property
    def gives_floats(self) -> bool:
        return self not in (Method.INTEGER, Method.TRAINED)

    @property
    def precision(self) -> Precision:
        """The precision of the weights."""
        others: dict[Method, Precision] = {Method.FLOAT: "float32", Method.HALF: "float16", Method.DYNAMIC_INT4: "int4"}
        return others.get(self, "int8")


class Choice(NamedTuple):
    method: Method
    reason: str = ""
    """Why the operator computes in float, or keeps float weights."""
    dtype: str = ""
    """For `Method.INTEGER`: the type of its data and its result."""


class Override(NamedTuple):
    precision: Precision
    reason: str


Plan = dict[Place, Choice]


def integer_type(options: Options) -> str:
    return "int16" if options.quantize == "int16x8" else "int8"


class Planner:
    """`unknown` has the inputs whose range is not known. The `low_snr` layers must not round their data at all."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        unknown: Mapping[Place, str],
        low_snr: Set[Place] = frozenset(),
        avoids_float: bool = False,
    ) -> None:
        self.graph, self.options, self._target = graph, options, targets.named(options.target)
        self.integer, self._low_snr = integer_type(options), low_snr
        self.avoids_float = avoids_float
        """Whether an op takes the other integer type, if it can, before it falls back to float."""
        values = graph.unguarded if options.uses_samples else []
        self._before_logarithms = graph.by_operator(hazards.before_a_logarithm(values))
        unsafe = hazards.unknown_ranges(values, {graph.model.values[place]: why for place, why in unknown.items()})
        self.kept_float = graph.by_operator(unsafe)
        """The ops that must not compute on integers, and why. Calibration adds to them."""
        self.wide = set(graph.by_operator(dict.fromkeys(hazards.needs_16_bits(values) if avoids_float else (), "")))
        """The tensors that cannot bear 8 bits. The ops that write and read them compute in int16 where they can."""
        self.wide_ports = set[Place]()
        """With integer inputs and outputs, those that are int16 in an int8 model."""
        self._coarse = graph.by_operator(hazards.better_in_float(values)) if options.is_calibrated else {}
        is_trained = any(isinstance(x, ops.FakeQuantize) for x in values)
        self._is_for_a_cpu = options.is_calibrated and not avoids_float and not is_trained
        self._overflowing = {each: graph.by_operator(hazards.overflowing(values, each)) for each in ("int8", "int16")}
        self._depthwise_sizes = Counter[tuple[str, Source]]()
        """The pieces of a split filter count together."""
        for op in (op for op in graph.layers.values() if op.name == "DEPTHWISE_CONV_2D"):
            self._depthwise_sizes[op.name, op.source] += size_of(weights_of(op))
        self._wider = self._worth_more_bits() if options.quantize in ("int8_weights", "int4_weights", "auto") else {}

    @property
    def port_types(self) -> dict[Place, str]:
        """The inputs and outputs that are floats in JAX and integers in the model."""
        ports = self.graph.inputs + self.graph.outputs if self.options.quantize_io == "integer" else ()
        floats = (place for place in ports if type_of(self.graph.tensor(place)) == "float32")
        return {place: "int16" if place in self.wide_ports else self.integer for place in floats}

    def widen(self, place: Place) -> None:
        """Gives 16 bits to a tensor, and to those of which it is a copy."""
        pending = [place]
        while pending:
            if (place := pending.pop()) not in self.wide:
                self.wide.add(place)
                if (writer := self.graph.writers.get(place)) and writer.name in MOVES:
                    pending += self.graph.computed(writer)

    def plan(self, overrides: Mapping[Place, Override]) -> Plan:
        """Ops after a float op stay in float up to the next layer, which saves conversions and protects norms."""
        plan, floats = {}, set[Place]()
        usual = _PRECISIONS.get(self.options.quantize, "int8")
        for place, op in self.graph.ops.items():
            default = Override(self._wider.get(place, usual), "")
            if place in self._before_logarithms:
                default = Override("float32", self._before_logarithms[place])
            precision, reason = overrides.get(place, default)
            if precision == "int4" and op.name == "CONV_2D" and place not in overrides:
                precision = "int8"  # which is much faster there
            if op.name in ("QUANTIZE", "DEQUANTIZE"):
                plan[place] = Choice(Method.TRAINED)
            elif precision == "float32":
                plan[place] = Choice(Method.FLOAT, reason)
            elif not self.options.is_calibrated:
                plan[place] = self._for_weights(place, op, precision)
            elif precision != "int8":
                plan[place] = Choice(self._for_weights(place, op, precision).method, reason)
            else:
                plan[place] = self._on_integers(place, op, floats)
            if plan[place].method.gives_floats:
                floats.update((op.subgraph, i) for i in op.raw.outputs)
        integer = [place for place, choice in plan.items() if choice.method is Method.INTEGER]
        for place in islands.in_short_runs(self.graph, integer) if self._is_for_a_cpu else ():
            plan[place] = Choice(self._for_weights(place, self.graph.ops[place], "int8").method, islands.IN_A_SHORT_RUN)
        return plan

    def _worth_more_bits(self) -> dict[Place, Precision]:
        """The layers that lose far more than their share, if they are a small part of the model."""
        graph = self.graph
        layers = [op for op in graph.layers.values() if is_plain_layer(op)]
        layers = [op for op in layers if not is_from_integers(graph.model.buffers.contents[op.inputs[1].buffer])]
        found = dict[Place, Precision]()
        if self.options.quantize == "int4_weights":
            dense = [op for op in layers if op.name == "FULLY_CONNECTED" and self._takes_int4(op, op.inputs[1])]
            found |= dict.fromkeys(sensitivity.worth_int8(graph, dense), "int8")
        if self._target.widens_weights:
            found |= dict.fromkeys(sensitivity.on_raw_inputs(graph, layers), "float16")
        return found

    def _for_weights(self, place: Place, op: Operator, precision: Precision) -> Choice:
        if (weights := weights_of(op)) is None:
            return Choice(Method.FLOAT, "Only the weights of layers and the tables of lookups are quantized.")
        if max(size_of(weights), self._depthwise_sizes[op.name, op.source]) < FEWEST_WEIGHTS:
            return Choice(Method.FLOAT, "It is too small to gain by it.")
        if not (largest := self.graph.largest(weights)) < (_LARGEST_HALF if precision == "float16" else _MASK):
            return Choice(Method.FLOAT, f"It holds {largest:g}, which is out of the smaller type's reach.")
        if precision == "float16":
            if op.name == "GATHER" and self.options.is_for_a_gpu and not self._target.always_falls_back:
                return Choice(Method.FLOAT, f"{self._target.title} does not look up rows of a float16 table.")
            return Choice(Method.HALF)
        if op.name == "GATHER":
            return Choice(Method.TABLE)
        if not self._target.mixes_types:
            return Choice(Method.FLOAT, f"{self._target.title} has no kernels for float data with integer weights.")
        if place not in self._low_snr:
            if precision == "int4" and self._takes_int4(op, weights):
                return Choice(Method.DYNAMIC_INT4)
            is_faster_in_float = self._target.widens_weights and sensitivity.is_thin_convolution(op)
            if op.name == "FULLY_CONNECTED" or (op.name == "CONV_2D" and keeps_channels(op) and not is_faster_in_float):
                return Choice(Method.DYNAMIC)
        # XNNPACK has no dynamic kernel for the rest, and its float kernels are faster than the builtin ones.
        if self._target.widens_weights:
            return Choice(Method.STORED)
        if op.name == "DEPTHWISE_CONV_2D" and place not in self._low_snr:
            return Choice(Method.DYNAMIC)
        return Choice(Method.FLOAT, f"{self._target.title} does not widen weights that have a scale for each channel.")

    def _takes_int4(self, op: Operator, weights: Any) -> bool:
        """Only the dense kernel has it, which can stand in for a convolution of one pixel. Its scales are float16."""
        is_pointwise = op.name == "CONV_2D" and keeps_channels(op) and shape_of(weights)[1:3] == (1, 1)
        is_dense = op.name == "FULLY_CONNECTED" or (is_pointwise and op.options.strideH == op.options.strideW == 1)
        fits = shape_of(weights)[-1] % INT4_BLOCK == 0 and self.graph.largest(weights) < _LARGEST_HALF
        return is_dense and fits and not self.graph.is_tied(weights)

    def _on_integers(self, place: Place, op: Operator, floats: set[Place]) -> Choice:
        is_wide = self.integer == "int16" or not self.wide.isdisjoint([place, *self.graph.computed(op)])
        may_be_narrow = self.integer == "int8" or (self.avoids_float and not self._target.computes(op.kernel, "int16"))
        types = ["int16"] * is_wide + ["int8"] * may_be_narrow
        reasons = [self._against_integers(place, op, floats, dtype) for dtype in types]
        if all(reasons):
            return Choice(self._for_weights(place, op, "int8").method, reasons[-1])
        is_slow = self._is_for_a_cpu and not self.options.is_for_a_gpu and op.name in islands.WITHOUT_INT8_KERNELS
        return Choice(Method.INTEGER, islands.THROUGH_FLOATS if is_slow else "", types[reasons.index("")])

    def _against_integers(self, place: Place, op: Operator, floats: set[Place], integer: str) -> str:
        """Why the operator cannot compute in this integer type, or an empty string."""
        graph, operands = self.graph, self.graph.floats(op)
        if op.name == "GATHER" and (table := weights_of(op)) and (integer == "int16" or graph.is_tied(table)):
            return "As an integer op, it would store a second copy of the table, or a wider one."
        if op.subgraph not in graph.mains:
            return "It is inside a loop or a branch, where ranges cannot be calibrated."
        is_position = op.name == "ARG_MAX" and any(x in graph.writers and x not in self.wide for x in operands)
        if (type_of(op.outputs[0]) != "float32" and not is_position) or not self._target.computes(op.kernel, integer):
            return f"{self._target.title} has no dependable {integer} kernel for it."
        if is_position and integer != self.integer:
            return "In 8 bits, scores that differ would tie."
        if op.name == "BATCH_MATMUL" and integer == "int16" and weights_of(op):
            return "tflite-runtime 2.14 does not multiply batches of int16 by int8."
        if op.kernel.is_layer and not (not op.inputs[0].buffer if op.name == "BATCH_MATMUL" else is_plain_layer(op)):
            return "Its integer kernel needs computed data, and constant weights."
        for bounds in saturation.constant_bounds(graph, op):
            if reason := out_of_range(float(np.abs(bounds).max())):
                return reason
        if not self._target.has(op.name, "float32"):
            return ""
        if self._is_for_a_cpu and islands.is_faster_in_float(op):
            return islands.IN_A_SHORT_RUN
        if place in self._coarse and not self.avoids_float:
            return self._coarse[place]
        if reason := self.kept_float.get(place) or self._overflowing[integer].get(place, ""):
            return reason
        if not op.kernel.is_layer and not floats.isdisjoint(operands):
            return AFTER_A_FLOAT
        return ""


def out_of_range(largest: float) -> str:
    """Why integers cannot hold a tensor that goes so far, or an empty string."""
    if largest != largest:
        return 'It meets NaN, which integers lack. `jnp.take` fills with NaN, unless it is given mode="clip".'
    if largest >= _MASK:
        return f"It meets {largest:g}, as a mask does, and a scale for that would round all else to zero."
    return ""
