"""Calibrates the state of a streaming model: the outputs that its caller passes back in as inputs."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.ports import State, states_of
from jax2tflite.emitter.parity.samples import is_zero
from jax2tflite.emitter.quantize.calibration import Inputs, Observer, Samples
from jax2tflite.emitter.quantize.graph import Graph, Place
from jax2tflite.emitter.tflite import type_of
from jax2tflite.schemas import InvalidSamples, Options, listed

_FEWEST_STEPS = 64
_STILL_GROWING = 1.2


@dataclasses.dataclass
class Streams:
    samples: dict[str, Sequence[Inputs]]
    pairs: list[tuple[Place, Place]] = dataclasses.field(default_factory=list)
    """Each state's input and result. With one scale for both, a caller can copy its bytes."""
    unknown_ranges: dict[Place, str] = dataclasses.field(default_factory=dict)
    """The inputs whose range is not known, and why."""
    notes: list[str] = dataclasses.field(default_factory=list)


def streams_of(graph: Graph, entries: Sequence[Entry], samples: Samples, options: Options) -> Streams:
    """What to calibrate on. State that is zero in every sample gets its numbers from the model's own results."""
    found = Streams(dict(samples))
    for entry in entries if options.is_calibrated else ():
        name, (inputs, _) = entry.name, graph.model.ports(entry.name)
        places = {port: inputs[port.name] for port in entry.inputs}
        floats = [port for port, place in places.items() if type_of(graph.tensor(place)) == "float32"]
        zeros = [port for port in floats if graph.readers[places[port]] and is_zero(port, samples[name])]
        unknown = dict.fromkeys(zeros, "is zero in every sample")
        if fed := [state for state in states_of(entry) if state.given in zeros]:
            found.samples[name], growing = _streamed(Observer(graph.model), name, samples[name], fed)
            unknown = {port: why for port, why in unknown.items() if is_zero(port, found.samples[name])}
            unknown |= dict.fromkeys(growing, "is zero in every sample, and keeps growing when its result is fed back")
            pairs = [f"{each.returned.name} into {each.given.name}" for each in fed]
            found.notes.append(f"State was zero in every sample, so calibration fed back {listed(pairs)}.")
        partners = ((port, *partner.rpartition("/")) for port in floats for partner in port.partners)
        found.pairs += [
            (places[port], graph.model.ports(other or name)[1][output]) for port, other, _, output in partners
        ]
        for port, why in unknown.items():
            found.unknown_ranges[places[port]] = reason = f"The input {port.name} {why}, so its range is not known."
            if options.quantize_io == "integer":
                raise InvalidSamples(f"{reason} Send samples from the middle of real runs, or use quantize_io=float.")
    return found


def _streamed(
    observer: Observer, signature: str, samples: Sequence[Inputs], states: Sequence[State]
) -> tuple[list[Inputs], list[Port]]:
    """The samples as the steps of a stream, gone through at least twice, and the states that did not settle."""
    steps: list[Inputs] = []
    carried: Inputs = {}
    for inputs in itertools.islice(itertools.cycle(samples), max(_FEWEST_STEPS, 2 * len(samples))):
        steps.append({**inputs, **{name: x for name, x in carried.items() if x.shape == inputs[name].shape}})
        results = observer.run(signature, steps[-1])
        carried = {each.given.name: results[each.returned.name] for each in states}

    def grows(state: State) -> bool:
        early, late = np.array_split([np.abs(step[state.given.name]).max(initial=0) for step in steps], 2)
        return not late.max() <= _STILL_GROWING * early.max()

    return steps, [state.given for state in states if grows(state)]
