"""Finds the state of a streaming model: the results that its caller passes back in as inputs."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.quantize.calibration import Inputs, Observer, Samples
from jax2tflite.emitter.quantize.graph import Graph, Place, sizes_of
from jax2tflite.emitter.tflite import text_of, type_of
from jax2tflite.schemas import InvalidSamples, Options, listed

_FEWEST_STEPS = 64
_STILL_GROWING = 1.2


class Port(NamedTuple):
    name: str
    place: Place


class State(NamedTuple):
    given: Port
    returned: Port


@dataclasses.dataclass
class Streams:
    samples: dict[str, Sequence[Inputs]]
    pairs: list[tuple[Place, Place]] = dataclasses.field(default_factory=list)
    """Each state's input and result. With one scale for both, a caller can copy its bytes."""
    doubts: dict[Place, str] = dataclasses.field(default_factory=dict)
    """The inputs whose range is not known, and why."""
    notes: list[str] = dataclasses.field(default_factory=list)


def streams_of(graph: Graph, samples: Samples, options: Options) -> Streams:
    """What to calibrate on. State that is zero in every sample gets its numbers from the model's own results."""
    found = Streams(dict(samples))
    for signature in graph.model.signatures if options.is_calibrated else ():
        name = text_of(signature.signatureKey)
        inputs, outputs = (
            [Port(text_of(each.name), (signature.subgraphIndex, each.tensorIndex)) for each in side]
            for side in (signature.inputs, signature.outputs)
        )
        floats = [port for port in inputs if type_of(graph.tensor(port.place)) == "float32"]
        idle = [port for port in floats if graph.readers[port.place] and _is_idle(port, samples[name])]
        states = _states(graph, inputs, outputs, idle)
        doubts = dict.fromkeys(idle, "is zero in every sample")
        if fed := [state for state in states if state.given in idle]:
            found.samples[name], growing = _streamed(Observer(graph.model), name, samples[name], fed)
            doubts = {port: why for port, why in doubts.items() if _is_idle(port, found.samples[name])}
            doubts |= dict.fromkeys(growing, "is zero in every sample, and keeps growing when its result is fed back")
            pairs = [f"{each.returned.name} into {each.given.name}" for each in fed]
            found.notes.append(f"State was zero in every sample, so calibration fed back {listed(pairs)}.")
        found.pairs += [(each.given.place, each.returned.place) for each in states]
        for port, why in doubts.items():
            found.doubts[port.place] = f"The input {port.name} {why}, so its range is not known."
            if options.quantize_io == "integer":
                raise InvalidSamples(
                    f"{found.doubts[port.place]} Send samples from the middle of real runs, or use quantize_io=float."
                )
    return found


def _is_idle(port: Port, samples: Sequence[Inputs]) -> bool:
    return any(each[port.name].size for each in samples) and not any(each[port.name].any() for each in samples)


def _states(graph: Graph, inputs: list[Port], outputs: list[Port], idle: list[Port]) -> list[State]:
    """A result has the shape of its input, and is computed from it. Of several, the name decides, and then the order.

    The first input is taken for the data, unless it is idle or has a result's name.
    """
    floats = [port for port in inputs if type_of(graph.tensor(port.place)) == "float32"]
    sources = {port.place: {port} for port in floats}
    for op in graph.ops.values():
        reached = set().union(*(sources.get((op.subgraph, i), ()) for i in op.raw.inputs))
        sources.update(((op.subgraph, i), reached) for i in op.raw.outputs)

    def fits(given: Port, returned: Port) -> bool:
        first, second = graph.tensor(given.place), graph.tensor(returned.place)
        is_alike = (sizes_of(first), first.type) == (sizes_of(second), second.type)
        return is_alike and given in sources.get(returned.place, ())

    def likeness(pair: tuple[Port, Port]) -> int:
        given, returned = (set(port.name.split("_")) for port in pair)
        return len({word for word in given & returned if not word.isdigit()})

    # Results such as (y, h) and inputs such as (x, h) may all have one shape. Then the last go together.
    pairs = [pair for pair in itertools.product(floats[::-1], outputs[::-1]) if fits(*pair)]
    states: list[State] = []
    for given, returned in sorted(pairs, key=lambda pair: (-likeness(pair), pair[0] not in idle)):
        is_free = all(given != each.given and returned.place != each.returned.place for each in states)
        is_likely = given in idle or likeness((given, returned)) or (given != inputs[0] and len(outputs) > 1)
        if is_free and is_likely:
            states.append(State(given, returned))
    return states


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
