"""Gives more bits to the outputs that one int8 scale would spoil, however well each single tensor rounds.

There are two kinds. An output may have channels of very different sizes. And a state may change by less than its scale
at each step, so that it sticks or drifts. Both are found by measuring the model.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.ports import states_of
from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.parity.channels import Channels
from jax2tflite.emitter.parity.fidelity import Fidelity, Typical, ordinary, snr
from jax2tflite.emitter.parity.units import units_of
from jax2tflite.emitter.quantize.calibration import Inputs, Observer, Samples
from jax2tflite.emitter.quantize.graph import Place, place_of
from jax2tflite.emitter.quantize.plan import Planner
from jax2tflite.emitter.quantize.state import Streams
from jax2tflite.emitter.tflite import ModelFile

_SPARE_DB = 15
"""How far above `min_snr` such an output should be, since real inputs and streams differ from the samples."""
_TOLERATED_DB = 5
"""A state that misses that goal by less stays as it is, since widening it changes the type of the model's inputs."""
_LEAST_GAIN_DB = 6
"""What a change must gain. A state drifts if it loses this much more over a stream than in one step."""
_MOST_SAMPLES, _MARKS = 32, 16
_INT8_NOISE = 1 / (255 * math.sqrt(12))
"""As a share of a tensor's range."""
_IN_TWO_UNITS = "The channels of {} differ too much in size for one integer scale."
_SLOW = "The state {} changes too slowly for an integer type."


class _Output(NamedTuple):
    entry: Entry
    port: Port
    reason: str
    measure: Callable[["_Model"], float]
    """Its SNR in a model."""
    is_at_risk: Callable[["_Model"], bool] = lambda _: True


class _Model:
    """A model, and its results on the samples and along the streams."""

    def __init__(self, model: ModelFile, samples: Samples, streams: Streams) -> None:
        self._model, self._samples, self._streams = model, samples, streams

    @cached_property
    def observer(self) -> Observer:
        return Observer(self._model)

    @cached_property
    def results(self) -> dict[str, list[Inputs]]:
        return {name: [self.observer.run_real(name, x) for x in each] for name, each in self._samples.items()}

    @cached_property
    def steps(self) -> list[list[tuple[Inputs, Inputs]]]:
        """For each stream, the inputs and outputs of some steps."""
        streams = self._streams.played
        return [
            list(x.marked(lambda entry, inputs: self.observer.run_real(entry.name, inputs), _MARKS).values())
            for x in streams
        ]


def protect(
    planner: Planner, build: Callable[[], ModelFile], entries: Sequence[Entry], samples: Samples, streams: Streams
) -> list[str]:
    """Widens tensors in the `planner`, or keeps their ops in float. Returns notes for the report."""
    samples = {name: each[:_MOST_SAMPLES] for name, each in samples.items()}
    original, goal = _Model(planner.graph.model, samples, streams), Fidelity.of(planner.options).min_snr + _SPARE_DB
    outputs = [
        x
        for entry in entries
        for x in (*_states(entry, original, streams, goal - _TOLERATED_DB), *_in_two_units(entry, original, goal))
    ]
    if not outputs:
        return []
    model, notes = _Model(build(), samples, streams), []
    for output in outputs:
        if (kept := output.measure(model)) >= goal or not output.is_at_risk(model):
            continue
        place, before = planner.graph.model.ports(output.entry.name)[1][output.port.name], _choices(planner)
        ports, best = _sharing_a_scale(place, streams), before
        for region, in_float in _attempts(planner, place):
            _restore(planner, before)
            planner.wide_ports |= ports
            _widen(planner, region | ports, output.reason if in_float else "")
            other = _Model(build(), samples, streams)
            if (ratio := output.measure(other)) >= min(kept + _LEAST_GAIN_DB, goal):
                model, kept, best = other, ratio, _choices(planner)
            if kept >= goal:
                break
        _restore(planner, best)
        if best is not before and ports and planner.port_types and planner.integer == "int8":
            notes.append(f"The state {output.port.name} needs more than 8 bits, so it is int16 in every signature.")
    return list(dict.fromkeys(notes))


def _states(entry: Entry, original: _Model, streams: Streams, enough: float) -> Iterator[_Output]:
    own = [number for number, stream in enumerate(streams.played) if stream.entry is entry]

    def state(port: Port) -> _Output:
        wants = {number: [x[port.name] for _, x in original.steps[number]] for number in own}
        size = max(
            Typical.of(each).size for each in (wants[own[0]], [x[port.name] for x in original.results[entry.name]])
        )

        def least(steps: Mapping[int, Sequence[Inputs]]) -> float:
            return min(snr(np.stack([x[port.name] for x in steps[n]]), np.stack(wants[n]), size) for n in own)

        def over_streams(model: _Model) -> float:
            return least({n: [x for _, x in model.steps[n]] for n in own})

        def drifts(model: _Model) -> bool:
            single = {n: [model.observer.run_real(entry.name, x) for x, _ in original.steps[n]] for n in own}
            return over_streams(model) < min(least(single) - _LEAST_GAIN_DB, enough)

        return _Output(entry, port, _SLOW.format(port.name), over_streams, drifts)

    return (state(x.returned) for x in states_of(entry) if own and x.returned.dtype.kind == "f")


def _in_two_units(entry: Entry, original: _Model, goal: float) -> Iterator[_Output]:
    """The outputs with channels that would miss the goal by their rounding to int8 alone."""

    def output(port: Port) -> _Output | None:
        wants = [x[port.name] for x in original.results[entry.name]]
        channels = Channels(port, units_of(entry, port), wants)
        span = max((np.ptp(np.append(x[ordinary(x)], 0)) for x in wants), default=0)
        if channels.least_size >= _INT8_NOISE * span * 10 ** (goal / 20):
            return None

        def measure(model: _Model) -> float:
            pairs = zip(model.results[entry.name], wants)
            return min(channels.ratios([channels.energies(got[port.name], want) for got, want in pairs]))

        return _Output(entry, port, _IN_TWO_UNITS.format(port.name), measure)

    return filter(None, (output(port) for port in entry.outputs if port.dtype.kind == "f"))


def _sharing_a_scale(place: Place, streams: Streams) -> set[Place]:
    """The ports of a state, in all signatures. Empty for another output."""
    found = reachable([place], lambda x: [end for pair in streams.pairs if x in pair for end in pair])
    return found if len(found) > 1 else set()


def _attempts(planner: Planner, place: Place) -> Iterator[tuple[set[Place], bool]]:
    """Ever larger regions of tensors before an output, first in 16 bits and then in float."""
    graph = planner.graph

    def operands(x: Place) -> list[Place]:
        return graph.computed(graph.writers[x]) if x in graph.writers else []

    def is_elementwise(x: Place) -> bool:
        return x in graph.writers and not graph.writers[x].kernel.is_layer

    after_layers = reachable([place], lambda x: filter(is_elementwise, operands(x)) if is_elementwise(x) else ())
    with_layers = after_layers | {x for each in after_layers if is_elementwise(each) for x in operands(each)}
    regions = [{place}, after_layers, with_layers]
    regions = [x for i, x in enumerate(regions) if x not in regions[:i]]
    if planner.avoids_float and planner.integer == "int8":
        yield from ((region, False) for region in regions)
    yield from ((region, True) for region in regions)


def _widen(planner: Planner, region: set[Place], reason_for_float: str) -> None:
    graph = planner.graph
    for place in region:
        if not reason_for_float:
            planner.widen(place)
            continue
        for op in (*graph.readers[place], *([graph.writers[place]] if place in graph.writers else [])):
            planner.kept_float.setdefault(place_of(op), reason_for_float)


_Choices = tuple[set[Place], set[Place], dict[Place, str]]


def _choices(planner: Planner) -> _Choices:
    return set(planner.wide), set(planner.wide_ports), dict(planner.kept_float)


def _restore(planner: Planner, choices: _Choices) -> None:
    planner.wide, planner.wide_ports, planner.kept_float = set(choices[0]), set(choices[1]), dict(choices[2])
