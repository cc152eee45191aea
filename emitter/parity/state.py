"""Runs a streaming model for several steps, feeding its state back."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.ports import State
from jax2tflite.emitter.frontend.uses import uses_of
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.parity import generation
from jax2tflite.emitter.parity.samples import Sample, as_port

STEPS = 8


def inputs_of_a_stream(entry: Entry, states: Sequence[State], samples: Sequence[Sample], number: int) -> list[Sample]:
    """A stream's steps: the user's samples in turn, or generated ones with increasing positions. State is zero."""
    if samples:
        alike = [x for x in samples if x.sizes == samples[0].sizes]
        steps = list(itertools.islice(itertools.cycle(alike), STEPS))
    else:
        grown = dims.variables(*(size for x in states for size in x.given.shape))
        data = dims.variables(*(n for x in entry.inputs if x not in dict(states) for n in x.shape))
        target = {name: STEPS * 2 if name in grown and name not in data else 2 for name in entry.constraints.names}
        sizes = entry.constraints.near(target) or entry.example
        steps = [_in_order(generation.draw(entry, sizes, 100 * number + i), i, entry) for i in range(STEPS)]
    empty = {x.given.name: np.zeros_like(steps[0].inputs[x.given.name]) for x in states}
    name = f"step {STEPS} of stream {number}"
    return [Sample(name, x.origin, {**x.inputs, **empty}, x.sizes) for x in steps]


def _in_order(sample: Sample, step: int, entry: Entry) -> Sample:
    inputs, uses = dict(sample.inputs), uses_of(entry.program, sample.sizes)
    for port in (x for x in entry.inputs if x.role == "position"):
        shape = inputs[port.name].shape
        length = shape[-1] if shape else 1
        positions = np.resize(step * length + np.arange(length), shape)
        inputs[port.name] = as_port(positions % (uses[port.name].limit or STEPS * length), port)
    return dataclasses.replace(sample, inputs=inputs)


def fed_back(states: Sequence[State], steps: Sequence[Sample], run: Callable[[Sample], Mapping[str, Array]]) -> Sample:
    """The last step, with the state that running the earlier steps produces."""
    sample = steps[0]
    for following in steps[1:]:
        results = run(sample)
        carried = {given.name: results[returned.name] for given, returned in states}
        sample = dataclasses.replace(following, inputs={**following.inputs, **carried})
    return sample
