"""The state of a streaming model: the results that its caller passes back in as inputs."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.uses import uses_of
from jax2tflite.emitter.ir import Array, dims, walk
from jax2tflite.emitter.parity import generation
from jax2tflite.emitter.parity.samples import Sample, as_port

STEPS = 8
POSITIONS = re.compile(r"pos|start|offset|index|step|length", re.IGNORECASE)
"""In the name of an integer that says how far a stream has come."""


class State(NamedTuple):
    given: Port
    returned: Port


def paired(inputs: Sequence[Port], outputs: Sequence[Port]) -> list[State]:
    """Inputs with results of their shape and type. Of several, the names decide, and then the order from the end."""
    pairs = itertools.starmap(State, itertools.product(inputs[::-1], outputs[::-1]))
    alike = [x for x in pairs if (x.given.shape, x.given.dtype) == (x.returned.shape, x.returned.dtype)]
    found: dict[int, State] = {}
    taken: set[int] = set()
    for pair in sorted(alike, key=lambda pair: -_likeness(pair)):
        if pair.given.position not in found and pair.returned.position not in taken:
            found[pair.given.position] = pair
            taken.add(pair.returned.position)
    return [found[position] for position in sorted(found)]


def _likeness(pair: State) -> int:
    """How many words their names end in alike. Numbers alone may be places in tuples that do not correspond."""
    words = zip(*(reversed(port.name.split("_")) for port in pair))
    shared = [word for word, _ in itertools.takewhile(lambda both: both[0] == both[1], words)]
    return 0 if all(map(str.isdigit, shared)) else len(shared)


def states_of(entry: Entry) -> list[State]:
    """A result that is computed from an input like it, and has its name or is one of several that go around.

    A result of one input alone, or a function of one result, is more often a filter than a recurrence.
    """
    program = entry.program
    inputs = [port for port in entry.inputs if not port.leaf.jax_dtype.startswith("key")]
    pairs = paired(inputs, entry.outputs)
    read = {x: set(program.inputs.values()).intersection(walk([program.outputs[x.returned.name]])) for x in pairs}
    pairs = [x for x in pairs if program.inputs[x.given.name] in read[x]]
    if named := [x for x in pairs if _likeness(x)]:
        return named
    floats = [x for x in pairs if x.given.dtype.kind == "f" and len(read[x]) > 1] if entry.outputs[1:] else []
    return floats[len(floats) == len(entry.inputs) :]


def inputs_of_a_stream(entry: Entry, states: Sequence[State], samples: Sequence[Sample], number: int) -> list[Sample]:
    """The steps, from the user's samples in turn or else drawn, with positions that count up. The state is empty."""
    if samples:
        alike = [x for x in samples if x.sizes == samples[0].sizes]
        steps = list(itertools.islice(itertools.cycle(alike), STEPS))
    else:
        grown = dims.variables(*(size for x in states for size in x.given.shape))
        data = dims.variables(*(n for x in entry.inputs if x not in dict(states) for n in x.shape))
        wish = {name: STEPS * 2 if name in grown and name not in data else 2 for name in entry.constraints.names}
        sizes = entry.constraints.near(wish) or entry.example
        steps = [_in_order(generation.draw(entry, sizes, 100 * number + i), i, entry) for i in range(STEPS)]
    empty = {x.given.name: np.zeros_like(steps[0].inputs[x.given.name]) for x in states}
    name = f"step {STEPS} of stream {number}"
    return [Sample(name, x.origin, {**x.inputs, **empty}, x.sizes) for x in steps]


def _in_order(sample: Sample, step: int, entry: Entry) -> Sample:
    inputs, uses = dict(sample.inputs), uses_of(entry.program, sample.sizes)
    for port in (x for x in entry.inputs if x.dtype.kind in "iu" and POSITIONS.search(x.name) and uses[x.name].limit):
        shape = inputs[port.name].shape
        length = shape[-1] if shape else 1
        inputs[port.name] = as_port(np.resize(step * length + np.arange(length), shape) % uses[port.name].limit, port)
    return dataclasses.replace(sample, inputs=inputs)


def fed_back(states: Sequence[State], steps: Sequence[Sample], run: Callable[[Sample], Mapping[str, Array]]) -> Sample:
    """The last step, with the state that the others lead to."""
    sample = steps[0]
    for following in steps[1:]:
        results = run(sample)
        carried = {given.name: results[returned.name] for given, returned in states}
        sample = dataclasses.replace(following, inputs={**following.inputs, **carried})
    return sample
