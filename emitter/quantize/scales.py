"""Gives each tensor of the integer ops its scale. One that would lose too much gets 16 bits, or stays in float."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.passes.quantize.patterns import is_channelwise
from jax2tflite.emitter.passes.quantize.smoothing import Partition
from jax2tflite.emitter.passes.quantize.statistics import Moments, column_energies
from jax2tflite.emitter.quantize import saturation
from jax2tflite.emitter.quantize.calibration import Distribution
from jax2tflite.emitter.quantize.editing import scaled_by
from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, data_of, keeps_channels, place_of
from jax2tflite.emitter.quantize.plan import Method, Override, Plan, Planner, out_of_range
from jax2tflite.emitter.tflite import Operator, elements, sizes_of, type_code, type_of

_LEAST_DB, _RAW_INPUT_DB, _MIXED_DB = 12.0, 20.0, 33.0
"""The SNR that a tensor must keep: in a chain of integer ops, as a raw input, and where float ops follow anyway."""
_CLIPPING = 4
"""How much more an error from clipping counts, since only each row's extreme is known."""
_SHARES = np.arange(6, 29) / 20
"""The candidate ranges, as multiples of the observed one."""
_PER_CHANNEL = ("ADD", "SUB", "MUL", "DIV", "GELU", "RELU", "RESHAPE")
_FEWEST_ROWS = 8
"""The fewest from which a variance is estimated."""


class Scale(NamedTuple):
    """real = scale * (stored - zero_point)"""

    scale: float
    zero_point: int
    dtype: str

    @classmethod
    def covering(cls, low: float, high: float, dtype: str) -> "Scale":
        """Zero is exact. For int16 it is in the middle."""
        low, high = min(low, 0), max(high, 0)
        if dtype == "int16":
            return cls(float(np.float32(max(-low, high, 1e-9) / 32767)), 0, dtype)
        scale = float(np.float32(max(high - low, 1e-9) / 255))
        return cls(scale, round(-128 - low / scale), dtype)

    @classmethod
    def of(cls, tensor: Any) -> "Scale":
        return cls(float(tensor.quantization.scale[0]), int(tensor.quantization.zeroPoint[0]), type_of(tensor))

    @property
    def fields(self) -> dict[str, Any]:
        """The type and quantization parameters of a tensor."""
        return {"type": type_code(np.dtype(self.dtype)), "quantization": scaled_by(self.scale, self.zero_point)}

    @property
    def magnitude(self) -> float:
        limits = np.iinfo(self.dtype)
        return self.scale * max(limits.max - self.zero_point, self.zero_point - limits.min)

    @np.errstate(over="ignore")
    def stored(self, real: Array) -> Array:
        limits = np.iinfo(self.dtype)
        return np.asarray(
            np.clip(np.rint(real / np.float32(self.scale)) + self.zero_point, limits.min, limits.max), self.dtype
        )

    def error(self, real: Array) -> Array:
        return (self.stored(real).astype(np.float32) - self.zero_point) * np.float32(self.scale) - real


def fixed_scale(op: Operator, dtype: str) -> Scale | None:
    """The output scale that the op's kernel requires, if any."""
    if op.name == "LOG_SOFTMAX":
        return Scale(2**-4, 127, dtype)
    if op.name not in ("TANH", "LOGISTIC", "SOFTMAX"):
        return None
    if dtype == "int16":
        return Scale(2**-15, 0, dtype)
    return Scale(2**-7, 0, dtype) if op.name == "TANH" else Scale(2**-8, -128, dtype)


Form = tuple[Place, str]
"""A tensor in one integer type. It has two forms if an int8 op and an int16 op meet at it."""
Scales = dict[Form, Scale]


def rounded_forms(planner: Planner, plan: Plan) -> list[Form]:
    """The computed tensors that need a scale."""
    graph = planner.graph
    ops = ((place, op) for place, op in graph.ops.items() if plan[place].method is Method.INTEGER)
    inner = ((x, plan[place].dtype) for place, op in ops for x in (*graph.computed(op), place))
    inner = (form for form in inner if type_of(graph.tensor(form[0])) == "float32")
    return list(dict.fromkeys([*planner.port_types.items(), *inner]))


def rounded_places(planner: Planner, plan: Plan) -> list[Place]:
    return list(dict.fromkeys(place for place, _ in rounded_forms(planner, plan)))


class Scaler:
    """`pairs` are the tensors that must share a scale."""

    def __init__(
        self, planner: Planner, distributions: Mapping[Place, Distribution], pairs: Sequence[tuple[Place, Place]]
    ) -> None:
        self.planner, self._graph = planner, planner.graph
        self._distributions, self._pairs = distributions, pairs
        self._trained = dict(_trained_scales(self._graph))
        self._importance, self._raw = _importance(self._graph), self._graph.raw()
        whole = {*self._graph.outputs, *(place for pair in pairs for place in pair)}
        self._range = cache(lambda place, dtype: _range_of(distributions[place], dtype, place not in whole))
        self._ratio = cache(self._measure_ratio)

    def settle(self, overrides: Mapping[Place, Override], least_in_int8: float = 0) -> tuple[Plan, Scales]:
        """Iterates to a fixed point, since a tensor's type changes which others share a scale.

        A tensor gets 16 bits if some of its rows would keep an SNR below `least_in_int8`.
        """
        planner = self.planner
        while True:
            plan, before = planner.plan(overrides), (len(planner.kept_float), len(planner.wide))
            forms = rounded_forms(planner, plan)
            for place, _ in forms:
                if reason := self._without_a_range(place):
                    self._keep_float(place, reason, plan)
            if before == (len(planner.kept_float), len(planner.wide)):
                scales = self._scales(plan, forms)
                self._protect(plan, scales, least_in_int8)
                if before == (len(planner.kept_float), len(planner.wide)):
                    return plan, scales

    def _keep_float(self, place: Place, reason: str, plan: Plan) -> None:
        graph, writer = self._graph, self._graph.writers.get(place)
        for op in (*graph.readers[place], *([writer] if writer else [])):
            if plan[place_of(op)].method is Method.INTEGER:
                self.planner.kept_float.setdefault(place_of(op), reason)
        if writer and writer.name in ("RESHAPE", "TRANSPOSE") and plan[place].method is Method.INTEGER:
            for operand in graph.computed(writer):
                self._keep_float(operand, reason, plan)

    def _without_a_range(self, place: Place) -> str:
        if place not in self._distributions:
            return "One of its tensors was empty in every sample."
        largest = float(np.abs(self._distributions[place].bounds).max())
        return (
            out_of_range(largest) if largest else "One of its tensors was zero in every sample, which shows no range."
        )

    def _scales(self, plan: Plan, forms: Sequence[Form]) -> Scales:
        graph, shared = self._graph, list[Sequence[Form]]()
        ranges = {form: [self._range(*form) if form[0] in self._distributions else (0.0, 0.0)] for form in forms}
        demanded = {(place, x.dtype): x for place, x in self._trained.items() if (place, x.dtype) in ranges}
        for place, op in graph.ops.items():
            if (dtype := plan[place].dtype) and op.name in MOVES:
                shared.append([(x, dtype) for x in (place, *graph.computed(op))])
                ranges[place, dtype] += saturation.constant_bounds(graph, op)
                if place in self._distributions:
                    masked = saturation.masked_logit(graph, op, self._distributions[place].rows, dtype)
                    ranges[place, dtype].append((masked, 0))
            elif dtype and (scale := fixed_scale(op, dtype)):
                demanded[place, dtype] = scale
        pairs = ([(place, dtype) for place in pair] for pair in self._pairs for dtype in ("int8", "int16"))
        sets = Partition([*shared, *(pair for pair in pairs if all(form in ranges for form in pair))])

        scales: Scales = {}
        groups = sets.grouped(forms, lambda x: x)
        for group in groups.values():
            bounds = np.nan_to_num([each for form in group for each in ranges[form]])
            scale = Scale.covering(bounds.min(), bounds.max(), group[0][1])
            seen = np.nan_to_num(
                [self._distributions[place].bounds for place, _ in group if place in self._distributions] or [(0, 0)]
            )
            for form in filter(demanded.__contains__, group):
                is_alone = len(group) == 1 and form[0] in self._trained and len(graph.readers[form[0]]) == 1
                held = np.append(seen, [each for member in group for each in ranges[member][1:]])
                if is_alone or np.abs(demanded[form].error(held)).max() <= 1.01 * demanded[form].scale:
                    scale = demanded[form]
            scales |= dict.fromkeys(group, scale)
        for place, op in graph.ops.items():
            if op.name == "MUL" and (form := (place, plan[place].dtype)) in scales:
                least = self._least_product_scale(op, form[1], scales)
                if scales[form].scale < least:
                    scales |= dict.fromkeys(groups[sets[form]], scales[form]._replace(scale=float(np.float32(least))))
        return scales

    def _least_product_scale(self, op: Operator, dtype: str, scales: Scales) -> float:
        """The builtin MUL wraps around, instead of saturating, if its result overflows an integer twice as wide."""
        factors = [scales[x, dtype].magnitude for x in self._graph.computed(op)]
        factors += [float(np.abs(x).max()) for x in self._graph.constants(op)]
        return math.prod(factors) / (2**15 - 2**8 if dtype == "int8" else 2**30)

    def _protect(self, plan: Plan, scales: Scales, least_in_int8: float) -> None:
        """Widens the tensors with a low SNR or, if none can be widened, keeps them in float.

        The limit is lowest in an all-integer model, which NPUs need.
        """
        planner, mixed = self.planner, _before_floats(self._graph, plan)
        has_dynamic = targets.named(planner.options.target).mixes_types and not planner.avoids_float
        exempt, narrow, noisy = {*self._trained, *planner.port_types}, list[Place](), dict[Place, str]()
        for (place, dtype), scale in scales.items():
            if place in exempt or self._without_a_range(place):
                continue
            is_strict = has_dynamic and place in mixed
            can_widen = planner.avoids_float and dtype == "int8" and place not in planner.wide
            least = _MIXED_DB if is_strict else _RAW_INPUT_DB if place in mixed or place in self._raw else _LEAST_DB
            is_noisy = (ratio := self._ratio(place, scale, is_strict)) < least
            if can_widen and (is_noisy or (least_in_int8 and self._ratio(place, scale, True) <= least_in_int8)):
                narrow.append(place)
            elif is_noisy:
                noisy[place] = f"It meets a tensor that would keep only {ratio:.0f} dB in {dtype}."
        for place in narrow:
            planner.widen(place)
        for place, reason in () if narrow else noisy.items():
            self._keep_float(place, reason, plan)

    def _measure_ratio(self, place: Place, scale: Scale, by_row: bool) -> float:
        """The SNR in dB, with each channel weighted as the next layer weights it.

        A raw input's offset is no signal. Before a norm, a row of small numbers counts as much as any other.
        """
        rows = self._distributions[place].rows
        importance = self._importance.get(place)
        importance = np.ones(rows.shape[1]) if importance is None or len(importance) != rows.shape[1] else importance
        noise = np.square(scale.error(rows)) @ importance
        signal = np.square(rows) @ importance
        if place in self._raw and len(rows) >= _FEWEST_ROWS and (rows != rows[0]).any():
            signal = np.full(len(rows), rows.var(0, np.float64) @ importance)
        if not noise.any() or not signal.any():
            return math.inf
        floor = np.median(signal[signal > 0]) / 4
        return -10 * math.log10(np.mean(noise / np.maximum(signal, floor)) if by_row else noise.sum() / signal.sum())


def has_low_snr(weights: Array, moments: Moments) -> bool:
    """Whether a layer's data varies so little, relative to its offset, that rounding each row would lose the signal."""
    columns = column_energies(weights)
    variance = np.maximum(moments.energy - moments.mean**2, 0).reshape(-1, len(columns)).mean(0)
    noise = (np.ptp(np.append(moments.mean, 0)) / 255) ** 2 / 12
    return moments.count >= _FEWEST_ROWS and bool(variance @ columns < 10 ** (_MIXED_DB / 10) * noise * columns.sum())


def _trained_scales(graph: Graph) -> Iterator[tuple[Place, Scale]]:
    """The scales of the tensors on both sides of a fake quantization."""
    for place, op in graph.ops.items():
        if op.name == "QUANTIZE":
            yield data_of(op), Scale.of(op.outputs[0])
        elif op.name == "DEQUANTIZE":
            yield place, Scale.of(op.inputs[0])


def _range_of(seen: Distribution, dtype: str, may_clip: bool) -> tuple[float, float]:
    """The range with the least error from rounding and clipping together. int16 gets twice the observed range."""
    low, high = seen.bounds
    if dtype == "int16":
        return 2 * low, 2 * high
    if not 0 < high - low < math.inf:
        return low, high
    shares = _SHARES if may_clip else _SHARES[_SHARES >= 1]
    # Headroom is a share of the larger end, since the smaller one may vary as much.
    lows, highs = (
        np.where(shares > 1, end + np.sign(end) * (shares - 1) * max(high, -low), end * shares)[:, None]
        for end in (low, high)
    )
    scatter = np.std(seen.ends, 0, np.float64)
    below, above = _clipped(-seen.lows, -lows, scatter[0]), _clipped(seen.highs, highs, scatter[1])
    rounding = seen.nonzeros * ((highs.T - lows) / 255) ** 2 / 12
    first, second = np.unravel_index(np.argmin(rounding + below[:, None] + above), rounding.shape)
    return float(lows[first, 0]), float(highs[second, 0])


def _clipped(extremes: Array, limits: Array, scatter: float) -> Array:
    """The energy that each limit cuts off, of the samples and of inputs to come.

    Among as many new inputs, one is expected to exceed the maximum, by about the deviation of the samples' maxima.
    """
    seen = np.square(np.maximum(extremes - limits, 0)).sum(1)
    room = np.maximum(limits[:, 0] - extremes.max(), 0)
    return np.asarray(_CLIPPING * seen + scatter**2 * np.exp(-room / (scatter or 1)))


def _importance(graph: Graph) -> dict[Place, Array]:
    """For each channel of a tensor, the share of an error's energy that reaches the next layers, if that is plain."""
    found: dict[Place, Array] = {}
    for place, op in reversed(graph.ops.items()):
        if keeps_channels(op):
            shares = column_energies(elements(graph.model, op.inputs[1]))
        elif place in found and (
            op.name in _PER_CHANNEL or ((x := graph.model.values.get(place)) and is_channelwise(x))
        ):
            shares = found[place]
            for constant in graph.constants(op):
                if op.name in ("MUL", "DIV") and constant.size == len(shares) and np.all(constant):
                    shares = shares * constant.ravel().astype(np.float64) ** (2 if op.name == "MUL" else -2)
        else:
            continue
        for operand in graph.computed(op):
            if sizes_of(graph.tensor(operand))[-1:] == shares.shape and 0 < shares.sum() < math.inf:
                found[operand] = found.get(operand, 0) + shares / shares.sum()
    return found


def _before_floats(graph: Graph, plan: Plan) -> set[Place]:
    """The tensors from which a path leads through an op in float to a layer."""
    before_layers, found = set[Place](), set[Place]()
    for place, op in reversed(graph.ops.items()):
        results = {(op.subgraph, i) for i in op.raw.outputs}
        operands = [data_of(op)] if op.name == "DEQUANTIZE" else graph.computed(op)
        if op.kernel.is_layer or not before_layers.isdisjoint(results):
            before_layers.update(operands)
            if plan[place].method.gives_floats or not found.isdisjoint(results):
                found.update(operands)
    return found
