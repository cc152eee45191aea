"""Quantization of a finished float model, whichever back end made it.

`calibration` runs the model on samples, or on `stand_ins`. `smoothing` rewrites it to an equal one that rounds better.
`plan` chooses a method for each operator, with `scales` for those on integers and `search` for `auto`. `building`
carries that out, with weights from `rounding`. `losses` measures what each layer lost.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.quantize import (
    calibration,
    given,
    holding_out,
    integers,
    losses,
    names,
    scales,
    search,
    stand_ins,
    state,
    summary,
)
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.calibration import Inputs, Moments, Progress, Samples
from jax2tflite.emitter.quantize.given import with_integer_weights
from jax2tflite.emitter.quantize.graph import Graph, Place, weights_of
from jax2tflite.emitter.quantize.plan import Method, Planner
from jax2tflite.emitter.quantize.rounding import Rounder, is_on_a_grid
from jax2tflite.emitter.quantize.smoothing import smoothed
from jax2tflite.emitter.tflite import ModelFile
from jax2tflite.schemas import Candidate, LayerLoss, Options, Quantization

__all__ = ["quantize", "with_integer_weights"]


@dataclasses.dataclass
class Quantized:
    model: ModelFile
    facts: Quantization
    notes: list[str]
    held_out: Samples
    """Those that the model has not learnt from."""
    _float: ModelFile
    """The one whose tensors it has."""
    _labels: Mapping[Place, str]

    def rank_layers(self, samples: Mapping[str, Inputs]) -> list[LayerLoss]:
        """`samples` has one for each signature."""
        return losses.rank_layers(self._float, self.model, samples, self._labels)


def quantize(
    original: ModelFile, options: Options, samples: Samples, progress: Progress, entries: Sequence[Entry] = ()
) -> Quantized:
    """With no samples at all, inputs are generated for the `entries`."""
    tell = calibration.now_and_then(progress)
    model = given.with_real_quantization(original) if options.quantize == "int8" else original
    graph = Graph(model)
    wishes, labels = names.wishes_of(graph, options), names.labels_of(graph)
    samples, held_out = holding_out.split(
        samples if options.learns else {}, model if options.quantize == "auto" else None
    )
    streams = state.streams_of(graph, samples, options)
    samples = {name: holding_out.in_fixed_order(each) for name, each in streams.samples.items()}

    planner = Planner(graph, options, streams.doubts)
    moments: Mapping[Place, Moments] = {}
    plan, has_samples = planner.plan({}), any(samples.values())
    layers = [op for place, op in graph.layers.items() if plan[place].method is not Method.FLOAT]
    if has_samples:
        moments = calibration.moments_of(graph, layers, samples, lambda text: tell(f"weights, {text}"))
    elif options.learns:
        moments = stand_ins.moments_of(graph, layers, entries, lambda text: tell(f"weights, {text}"))
    if moments:
        drowned = set(scales.drowned_layers(graph, moments))
        on_a_grid = {weights_of(op).buffer for op in layers if is_on_a_grid(op)}
        model, moments = smoothed(graph, plan, moments, on_a_grid, options.quantize_io == "integer")
        planner = Planner(graph := Graph(model), options, streams.doubts, drowned)

    rounder = Rounder(graph, moments if has_samples else {}, lambda text: tell(f"rounding, {text}"))
    plan, chosen, tried = planner.plan(wishes), dict[Place, scales.Scale](), list[Candidate]()
    if options.is_calibrated:
        places = scales.rounded_places(graph, plan, options.quantize_io == "integer")
        spreads = calibration.spreads_of(graph, places, samples, lambda text: tell(f"ranges, {text}"))
        plan, chosen = scales.Scaler(planner, spreads, streams.pairs).settle(wishes)
        rounder.least_scales = integers.least_scales(graph, plan, chosen)
    elif options.quantize == "auto":
        plan, tried = search.Search(planner, rounder, samples, held_out, tell).run(wishes)
    result = build(model, plan, rounder, options, chosen)
    facts = Quantization(
        mode=options.quantize,
        weight_bytes=summary.bytes_by_type(result),
        float_weight_bytes=sum(summary.bytes_by_type(original).values()),
        float_weights=summary.float_weights(graph, plan),
        float_ops=summary.float_ops(graph, plan) if options.is_calibrated else [],
        recipe={label: plan[place].method.precision for place, label in labels.items()},
        tried=tried,
    )
    return Quantized(result, facts, streams.notes + summary.nothing_quantized(graph, plan), held_out, model, labels)
