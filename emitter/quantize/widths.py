"""Chooses between 8 bits, 16 bits and float for a calibrated model, by measuring its outputs.

It starts from the narrowest model, and widens the tensors with the lowest SNR step by step. Float is the last resort.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.parity.fidelity import Fidelity, snr
from jax2tflite.emitter.quantize import integers
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.calibration import Observer, Progress, Samples
from jax2tflite.emitter.quantize.graph import Graph, Place
from jax2tflite.emitter.quantize.plan import Override, Plan
from jax2tflite.emitter.quantize.rounding import Rounder
from jax2tflite.emitter.quantize.scales import Scaler, Scales
from jax2tflite.emitter.tflite import ModelFile, Operator, shape_of, size_of

_STEPS_DB = (24.0, 30.0, 34.0, 38.0, math.inf)
"""At each step, a tensor that would keep less than this in int8 gets 16 bits."""
_COMFORTABLE_DB, _CHEAP = 28.0, 1.5
"""Without `min_snr`, tensors are widened to reach this SNR, as long as the work grows by at most that factor."""
_MARGIN_DB = 4.0
"""Over the budget, which the parity check applies to each sample, and to those that calibration has not seen."""
_LEAST_GAIN_DB = 1.0
_MOST_SAMPLES, _MOST_WORK = 8, 1 << 28
"""A large model is measured on fewer samples, since the int16 kernels are slow."""
_PRODUCTS_PER_ELEMENT = 64
"""An NPU or a vector unit does about so many multiply-adds in the time that an elementwise op takes per element."""


class Built(NamedTuple):
    model: ModelFile
    plan: Plan


def built(scaler: Scaler, rounder: Rounder, plan: Plan, scales: Scales) -> Built:
    planner, graph = scaler.planner, scaler.planner.graph
    rounder.least_scales = integers.least_scales(graph, plan, scales)
    return Built(build(graph.model, plan, rounder, planner.options, scales, planner.port_types), plan)


def narrowest(
    scaler: Scaler, rounder: Rounder, overrides: Mapping[Place, Override], samples: Samples, tell: Progress
) -> Built:
    """The first model that meets the budget with a margin or, if none does, the most accurate."""
    planner = scaler.planner
    graph, options = planner.graph, planner.options

    best = built(scaler, rounder, *scaler.settle(overrides))
    if not planner.avoids_float or not any(samples.values()):
        return best
    count = int(np.clip(_MOST_WORK / (1 + _cost(graph, best.plan)), 1, _MOST_SAMPLES))
    samples = {name: each[:count] for name, each in samples.items()}
    wanted = _outputs(graph.model, samples)

    def measured(model: ModelFile) -> float:
        return min((snr(got, wanted[name]) for name, got in _outputs(model, samples).items()), default=math.inf)

    needed = Fidelity.of(options).min_snr + _MARGIN_DB
    desired = needed if options.min_snr is not None else max(needed, _COMFORTABLE_DB)
    kept, tried = measured(best.model), [best.plan]
    for plan, scales in _wider(scaler, overrides) if kept < desired else ():
        is_cheap = planner.avoids_float and _cost(graph, plan) <= _CHEAP * _cost(graph, tried[0])
        if kept >= (desired if is_cheap else needed):
            break
        if plan not in tried:
            tell(f"{kept:g} dB so far")
            tried.append(plan)
            if (ratio := measured((other := built(scaler, rounder, plan, scales)).model)) >= kept + _LEAST_GAIN_DB:
                best, kept = other, ratio
    return best


def _wider(scaler: Scaler, overrides: Mapping[Place, Override]) -> Iterator[tuple[Plan, Scales]]:
    given = set(scaler.planner.wide)
    for least in _STEPS_DB if scaler.planner.integer == "int8" else ():
        yield scaler.settle(overrides, least)
    scaler.planner.wide, scaler.planner.avoids_float = given, False
    yield scaler.settle(overrides)


def _outputs(model: ModelFile, samples: Samples) -> dict[tuple[str, str], np.ndarray]:
    """Each float output's elements, over all the samples."""
    observer, found = Observer(model), dict[tuple[str, str], list[np.ndarray]]()
    for signature, each in samples.items():
        for sample in each:
            for name, x in observer.run_real(signature, sample).items():
                found.setdefault((signature, name), []).append(x.ravel())
    return {key: np.concatenate(parts) for key, parts in found.items() if parts[0].dtype.kind == "f"}


def _cost(graph: Graph, plan: Plan) -> float:
    return sum(_work(op) * (2 if plan[place].dtype == "int16" else 1) for place, op in graph.ops.items())


def _work(op: Operator) -> float:
    elements = max(size_of(x) for x in (*op.inputs[op.kernel.data :][:1], *op.outputs))
    if not op.kernel.is_layer:
        return elements * (op.name != "RESHAPE")
    if op.name == "BATCH_MATMUL":
        fan_in = shape_of(op.inputs[0])[-1]
    else:
        fan_in = size_of(op.inputs[1]) // shape_of(op.inputs[1])[op.kernel.output_axis]
    return max(elements, size_of(op.outputs[0]) * fan_in / _PRODUCTS_PER_ELEMENT)
