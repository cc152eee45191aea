"""Post-training quantization, for either back end.

`calibration` runs a float model on samples, or on `stand_ins`, for the rewrites in `passes/quantize/`. On the model
that the back end then emits, `plan` chooses a method for each operator, with `scales` and `widths` for those on
integers and `search` for `auto`. `building` applies the plan, with weights from `rounding`.
`losses` measures each layer's error.
"""

import dataclasses  # noqa: I001
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from jax2tflite.emitter import compiler, targets
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, Program, Value
from jax2tflite.emitter.parity import sizes
from jax2tflite.emitter.passes.quantize import passes, track_values, whole_integer
from jax2tflite.emitter.passes.quantize.statistics import Moments, Statistics
from jax2tflite.emitter.quantize import calibration, holding_out, losses, names, scales, search, stand_ins
from jax2tflite.emitter.quantize import protection, state, summary, trained_ranges, widths
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.calibration import Inputs, Progress, Samples
from jax2tflite.emitter.quantize.graph import Graph, data_of
from jax2tflite.emitter.quantize.integer_inputs import read_integer_inputs
from jax2tflite.emitter.quantize.plan import Method, Planner, integer_type
from jax2tflite.emitter.quantize.prequantized import convert_fake_quantization, with_integer_weights
from jax2tflite.emitter.quantize.rounding import Rounder
from jax2tflite.emitter.tflite import ModelFile
from jax2tflite.emitter.tflite.kernels import kernel_named
from jax2tflite.schemas import Candidate, LayerLoss, Options, Quantization

__all__ = ["Quantized", "Quantizer", "with_integer_weights"]

_RESIZED = 4
"""How many samples are calibrated on at each end of the range of symbolic sizes."""


@dataclasses.dataclass
class Quantized:
    model: ModelFile
    facts: Quantization
    notes: list[str]
    held_out: Samples
    """The samples that calibration did not use."""
    rank_layers: Callable[[Mapping[str, Inputs]], list[LayerLoss]]
    """Measures what each layer loses, given one sample for each signature."""


class Quantizer:
    """Give its `passes` to `compiler.optimize`, and then the emitted model to `quantize`."""

    def __init__(
        self,
        entries: Sequence[Entry],
        options: Options,
        samples: Samples,
        progress: Progress,
        labels: search.Labels | None = None,
    ) -> None:
        self._entries, self._options, self._progress = entries, options, progress
        self._samples: Samples = samples if options.uses_samples else {}
        self._held_out: Samples = {}
        self._labels = labels or {}
        self._moments: dict[Value, list[Moments]] = {}
        self._avoids_float = options.is_calibrated and whole_integer.is_worth_it([x.program for x in entries], options)
        rewrites = passes(self._calibrate, self._observe, self._computes, self._avoids_float)
        self.passes = rewrites if options.quantize != "none" else []

    @property
    def moments(self) -> Mapping[Value, Sequence[Moments]]:
        """Of each layer's input, by the layer's weights, once the `passes` have run."""
        return self._moments

    def _computes(self, kernel: str) -> bool:
        return targets.named(self._options.target).computes(kernel_named(kernel), integer_type(self._options))

    def _prepared(self, model: ModelFile, programs: Sequence[Program]) -> tuple[Graph, state.Streams, Samples]:
        """Also returns the samples to calibrate on."""
        convert_fake_quantization(model)
        if self._options.is_calibrated and not self._options.is_for_a_gpu:  # a GPU dequantizes no uint8 or int16
            read_integer_inputs(model)
        streams = state.streams_of(graph := Graph(model, programs), self._entries, self._samples, self._options)
        return graph, streams, {name: holding_out.in_fixed_order(each) for name, each in streams.samples.items()}

    def _emitted(self, entries: Sequence[Entry], programs: Sequence[Program]) -> tuple[ModelFile, list[Program]]:
        """From the direct back end, which is quick to emit. Also returns its fitted programs."""
        options = self._options.model_copy(update={"backend": "direct"})
        fitted = compiler.fit(compiler.guard(programs, options), options)
        return compiler.emit(entries, fitted, options), fitted

    def _temporary_model(self, programs: Sequence[Program]) -> tuple[ModelFile, list[Program]]:
        # XNNPACK packs the weights anew for each signature, even for one that never runs.
        pairs = list(zip(self._entries, map(track_values, programs)))
        entries, programs = zip(*([pair for pair in pairs if self._samples.get(pair[0].name)] or pairs))
        return self._emitted(entries, programs)

    def _observe(self, programs: Sequence[Program], values: Sequence[Value]) -> dict[Value, Array]:
        if not any(self._samples.values()):
            return {}
        graph, _, samples = self._prepared(*self._temporary_model(programs))
        return calibration.elements_of(graph, values, samples, calibration.throttled(self._progress, "optimize"))

    def _calibrate(self, programs: Sequence[Program]) -> Statistics:
        options, tell = self._options, calibration.throttled(self._progress, "optimize")
        if options.skipped_layers or options.recipe:  # a bad name is refused before the slow work
            names.overrides_of(Graph(self._emitted(self._entries, programs)[0]), options)
        model, programs = self._temporary_model(programs)
        self._samples, self._held_out = holding_out.split(self._samples, model if options.quantize == "auto" else None)
        graph, streams, samples = self._prepared(model, programs)
        plan = Planner(graph, options, streams.unknown_ranges, avoids_float=self._avoids_float).plan({})
        layers = [op for place, op in graph.layers.items() if plan[place].method is not Method.FLOAT]
        if any(samples.values()):
            measured = calibration.moments_of(graph, layers, samples, lambda text: tell(f"weights, {text}"))
        else:
            measured = stand_ins.moments_of(graph, layers, self._entries, lambda text: tell(f"weights, {text}"))
        raw = graph.raw()
        for place, each in measured.items():
            weights = graph.weights_value(op := graph.layers[place])
            has_low_snr = data_of(op) in raw and scales.has_low_snr(weights.data, each)
            self._moments.setdefault(weights, []).append(dataclasses.replace(each, has_low_snr=has_low_snr))
        first = [op for op in graph.layers.values() if data_of(op) in raw and options.quantize_io != "integer"]
        integer = {x for place in plan if plan[place].method is Method.INTEGER for x in graph.sources[place]}
        dynamic = {
            graph.weights_value(graph.layers[place]): plan[place].method.precision
            for place, each in measured.items()
            if each.products and plan[place].method in (Method.DYNAMIC, Method.DYNAMIC_INT4)
        }
        return Statistics(self._moments, set(map(graph.weights_value, first)), integer, dynamic)

    def quantize(self, model: ModelFile, programs: Sequence[Program]) -> Quantized:
        """`model` was emitted from the fitted `programs`."""
        options, tell = self._options, calibration.throttled(self._progress, "quantize")
        graph, streams, samples = self._prepared(model, programs)
        overrides, labels = names.overrides_of(graph, options), names.labels_of(graph)
        moments = {place: self._moments.get(graph.weights_value(op), []) for place, op in graph.layers.items()}
        low_snr = {place for place, each in moments.items() if any(x.has_low_snr for x in each)}
        planner = Planner(graph, options, streams.unknown_ranges, low_snr, self._avoids_float)
        measured, in_blocks = moments if any(samples.values()) else {}, options.optimize_for == "size"
        rounder = Rounder(graph, measured, in_blocks, lambda text: tell(f"rounding, {text}"))
        plan, tried, notes = planner.plan(overrides), list[Candidate](), list(streams.notes)
        if options.is_calibrated:
            places = scales.rounded_places(planner, plan)
            bare = {graph.mains[i] for i, entry in enumerate(self._entries) if not samples.get(entry.name)}
            samples = {name: each for name, each in samples.items() if each}
            sampled = [entry for entry in self._entries if entry.name in samples]
            ranged = {x.name: [*samples[x.name], *sizes.Range(x, samples[x.name]).samples(_RESIZED)] for x in sampled}
            seen = calibration.distributions_of(graph, places, ranged, lambda text: tell(f"ranges, {text}"))
            distributions = trained_ranges.completed(planner, plan, places, seen, bare)
            scaler = scales.Scaler(planner, distributions, streams.pairs)
            notes += protection.protect(
                planner,
                lambda: widths.built(scaler, rounder, *scaler.settle(overrides)).model,
                sampled,
                samples,
                streams,
            )
            result, plan = widths.narrowest(scaler, rounder, overrides, samples, lambda text: tell(f"widths, {text}"))
        else:
            if options.quantize == "auto":
                searcher = search.Search(planner, rounder, samples, self._held_out, self._entries, self._labels, tell)
                plan, tried = searcher.run(overrides)
            result = build(model, plan, rounder, options, {})
        facts = Quantization(
            mode=options.quantize,
            weight_bytes=summary.bytes_by_type(result),
            float_weight_bytes=sum(summary.bytes_by_type(model).values()),
            float_weights=summary.float_weights(graph, plan, options.quantize),
            float_ops=summary.float_ops(graph, plan) if options.is_calibrated else [],
            recipe={label: plan[place].method.precision for place, label in labels.items()},
            tried=tried,
        )
        notes += summary.nothing_quantized(graph, plan)
        return Quantized(result, facts, notes, self._held_out, partial(losses.rank_layers, model, result, labels))
