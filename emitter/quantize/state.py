"""Calibrates the state of a streaming model: the outputs that its caller passes back in as inputs."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.ports import states_of
from jax2tflite.emitter.parity import state
from jax2tflite.emitter.parity.samples import is_zero
from jax2tflite.emitter.quantize.calibration import Inputs, Observer, Samples
from jax2tflite.emitter.quantize.graph import Graph, Place
from jax2tflite.emitter.tflite import type_of
from jax2tflite.schemas import InvalidSamples, Options, listed

_STEPS_FROM_ZERO, _STEPS_BESIDE_SAMPLES = 64, 8
"""How many steps of each stream are calibrated on, if the samples have no state and if they have."""
_STILL_GROWING, _GROWING_STEADILY = 1.2, 1.8
"""Ratios of a state's peak in a stream's second half to that in its first. A sum doubles."""
_USE_FLOATS = "Keep it in an integer type if it is a count, or use quantize_io=float."


@dataclasses.dataclass
class Streams:
    samples: dict[str, Sequence[Inputs]]
    """The user's samples, and steps of the streams."""
    played: list[state.Stream] = dataclasses.field(default_factory=list)
    pairs: list[tuple[Place, Place]] = dataclasses.field(default_factory=list)
    """Each state's input and result. With one scale for both, a caller can copy its bytes."""
    unknown_ranges: dict[Place, str] = dataclasses.field(default_factory=dict)
    """The inputs whose range is not known, and why."""
    notes: list[str] = dataclasses.field(default_factory=list)


def streams_of(graph: Graph, entries: Sequence[Entry], samples: Samples, options: Options) -> Streams:
    """What to calibrate on. State gets its range from the samples, and from streams that run until it is steady."""
    found, observer = Streams(dict(samples)), functools.cache(lambda: Observer(graph.model))

    def run(entry: Entry, inputs: Inputs) -> Inputs:
        return observer().run(entry.name, inputs)

    for entry in entries if options.is_calibrated else ():
        name, (inputs, _), given = entry.name, graph.model.ports(entry.name), samples[entry.name]
        places = {port: inputs[port.name] for port in entry.inputs}
        floats = [port for port, place in places.items() if type_of(graph.tensor(place)) == "float32"]
        zeros = [port for port in floats if graph.readers[places[port]] and is_zero(port, given)]
        streams, growing = [], list[Port]()
        if given and any(port.partners for port in floats):
            first = state.from_start(entry, given)
            if states_of(entry):
                first, is_steady = state.until_steady(first, run)
                streams = [first, *state.slower(first, given, run)]
                growing = [] if is_steady else list(_growing(first, run, zeros))
            streams += state.after_others(
                first, [(other, samples[other.name]) for other in entries if samples[other.name]]
            )
        count = _STEPS_FROM_ZERO if any(port.partners for port in zeros) else _STEPS_BESIDE_SAMPLES
        found.samples[name] = [*given, *(step for x in streams for step, _ in x.marked(run, count).values())]
        found.played += streams
        fed = [port for port in zeros if port.partners and not port.variable]
        if pairs := [f"{port.partners[0]} into {port.name}" for port in fed if streams]:
            found.notes.append(f"State was zero in every sample, so calibration fed back {listed(pairs)}.")
        found.pairs += [
            (places[port], graph.model.ports(other)[1][output])
            for port in floats
            for other, output in state.partners_of(entry, port)
        ]
        unknown = {port: "is zero in every sample" for port in zeros if is_zero(port, found.samples[name])}
        for port, why in (unknown | dict.fromkeys(growing, "keeps growing when its result is fed back")).items():
            found.unknown_ranges[places[port]] = reason = f"The input {port.name} {why}, so its range is not known."
            if options.quantize_io == "integer" and port in floats:
                remedy = "Send samples from the middle of real runs, or use quantize_io=float."
                raise InvalidSamples(f"{reason} {remedy if port in zeros else _USE_FLOATS}")
    return found


def _growing(stream: state.Stream, run: state.Run, zeros: Sequence[Port]) -> Iterator[Port]:
    """The states that grow to the stream's end. One that merely settles slowly has a range if the samples show it."""
    states = states_of(stream.entry)
    peaks = [[np.abs(x[each.returned.name]).max(initial=0) for each in states] for _, x in stream.play(run)]
    early, late = (half.max(0) for half in np.array_split(np.array(peaks, np.float64), 2))
    for (port, _), first, second in zip(states, early, late):
        if not second <= (_STILL_GROWING if port in zeros else _GROWING_STEADILY) * first:
            yield port
