"""Streams: runs of several steps, in which a model's state is fed back. The check and the calibration share them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.ports import states_of
from jax2tflite.emitter.frontend.uses import uses_of
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.parity import generation, sizes
from jax2tflite.emitter.parity.samples import as_port, shape_at, start_of

Arrays = Mapping[str, Array]
Run = Callable[[Entry, Arrays], Arrays]

STEPS = 8
"""The length of a float model's streams, and the least length of a quantized model's."""
USUAL_STEPS = 64
"""The length of a quantized model's streams, unless its state is slow or the model is large."""
_MOST_STEPS, _STREAMED_ELEMENTS = 2048, 1 << 29
_FORGOTTEN = 0.05
"""Two states count as equal if they differ by this share of their largest value."""
_HELD_SAMPLES, _AS_LARGE = 4, 1.25


@dataclasses.dataclass(frozen=True)
class Stream:
    name: str
    entry: Entry
    inputs: Sequence[Arrays]
    """The steps take these in turn. Their state is used only until a result replaces it."""
    length: int = STEPS
    opening: tuple[Entry, Arrays] | None = None
    """A call of another signature that makes the state. It is repeated if this signature carries no state itself."""
    positions: Mapping[Port, int] = dataclasses.field(default_factory=dict)
    """The inputs that count up from step to step, each with the value at which it wraps around."""

    def play(self, run: Run, start: int = 0) -> Iterator[tuple[Arrays, Arrays]]:
        """Each step's inputs and outputs, from step `start` on."""
        carried: dict[tuple[str, str], Array] = {}

        def call(entry: Entry, given: Arrays) -> tuple[Arrays, Arrays]:
            fed = {name: carried.get((entry.name, name), x) for name, x in given.items()}
            inputs = {name: x if x.shape == given[name].shape else given[name] for name, x in fed.items()}
            outputs = run(entry, inputs)
            carried.update({end: outputs[port.name] for port in entry.outputs for end in partners_of(entry, port)})
            return inputs, outputs

        repeats_opening = not states_of(self.entry)
        for step in range(start, self.length):
            if self.opening and (step == start or repeats_opening):
                call(*self.opening)
            yield call(self.entry, self.given(step))

    def marked(self, run: Run, count: int) -> dict[int, tuple[Arrays, Arrays]]:
        """Plays it, and keeps `count` evenly spread steps, and a few early ones, where a state changes most."""
        marks = {0, 1, STEPS - 1, *(-(-self.length * n // count) - 1 for n in range(1, count + 1))}
        return {step: pair for step, pair in enumerate(self.play(run)) if step in marks}

    def given(self, step: int) -> Arrays:
        inputs = dict(self.inputs[step % len(self.inputs)])
        for port, limit in self.positions.items():
            shape = inputs[port.name].shape
            length = shape[-1] if shape else 1
            counted = np.resize(step * length + np.arange(length), shape)
            inputs[port.name] = as_port(counted % (limit or STEPS * length), port)
        return inputs


def partners_of(entry: Entry, port: Port) -> list[tuple[str, str]]:
    """The signature and the name of each of a port's partners."""
    return [(other or entry.name, name) for other, _, name in (each.rpartition("/") for each in port.partners)]


def from_start(entry: Entry, samples: Sequence[Arrays], number: int = 1) -> Stream:
    """The user's samples in turn, or generated inputs with increasing positions. The state is at its start."""
    states, positions = [x.given for x in states_of(entry)], {}
    if samples:
        inputs = [x for x in samples if all(x[name].shape == first.shape for name, first in samples[0].items())]
    else:
        grown = dims.variables(*(size for x in states for size in x.shape))
        data = dims.variables(*(size for x in entry.inputs if x not in states for size in x.shape))
        target = {name: STEPS * 2 if name in grown and name not in data else 2 for name in entry.constraints.names}
        chosen = entry.constraints.near(target) or entry.example
        inputs = [generation.draw(entry, chosen, 100 * number + i).inputs for i in range(STEPS)]
        uses = uses_of(entry.program, chosen)
        positions = {x: uses[x.name].limit or 0 for x in entry.inputs if x.role == "position"}
    empty = {x.name: start_of(x, inputs[0][x.name]) for x in states}
    return Stream(f"stream {number}", entry, [{**x, **empty} for x in inputs], positions=positions)


def after_others(stream: Stream, others: Sequence[tuple[Entry, Sequence[Arrays]]]) -> Iterator[Stream]:
    """The stream as it goes on from each other signature that makes its state. `others` come with their samples."""
    entry, first = stream.entry, stream.inputs[0]
    for other, samples in others:
        links = [(x, name) for x in other.outputs for to, name in partners_of(other, x) if to == entry.name]
        for inputs in (samples or from_start(other, []).inputs) if links and other.name != entry.name else ():
            known = sizes.of_inputs(other, inputs)
            if all(shape_at(port, known) == first[name].shape for port, name in links):
                yield dataclasses.replace(stream, name=f"the stream after {other.name}", opening=(other, inputs))
                break


def until_steady(stream: Stream, run: Run) -> tuple[Stream, bool]:
    """Lengthens a stream until its state has forgotten the first half of it. Also returns whether that happened.

    A second run that starts halfway then ends in the same state. The stream stops short of NaN and infinity.
    """
    entry, states = stream.entry, states_of(stream.entry)
    work = sizes.work(sizes.element_counts(entry), sizes.of_inputs(entry, stream.inputs[0]))
    most = min(max(_STREAMED_ELEMENTS // (1 + work), STEPS), _MOST_STEPS)
    length = min(max(USUAL_STEPS, 2 * len(stream.inputs)), most)
    for done, (_, outputs) in enumerate(dataclasses.replace(stream, length=most).play(run), 1):
        if done > STEPS and not all(np.isfinite(outputs[x.returned.name]).all() for x in states):
            return dataclasses.replace(stream, length=done - 1), False
        if done == length:
            stream, length = dataclasses.replace(stream, length=done), min(2 * length, most)
            _, later = next(itertools.islice(stream.play(run, done // 2), done - done // 2 - 1, None))
            if all(_is_near(later[x.returned.name], outputs[x.returned.name]) for x in states):
                return stream, True
    return stream, False


def _is_near(x: Array, y: Array) -> bool:
    x, y = x.astype(np.complex128), y.astype(np.complex128)
    with np.errstate(all="ignore"):
        return bool(np.abs(x - y).max(initial=0) <= _FORGOTTEN * np.abs(y).max(initial=0))


def slower(stream: Stream, samples: Sequence[Arrays], run: Run) -> Iterator[Stream]:
    """Variants of a stream that are more like real use, in which inputs change far more slowly than samples in turn.

    One starts from the samples' largest state. One holds each of a few inputs for a long time, unless that makes
    results larger than samples from the middle of real runs ever do.
    """
    entry, first = stream.entry, stream.inputs[0]
    states = [x.given for x in states_of(entry)]
    floats, data = ([x for x in among if x.dtype.kind == "f"] for among in (states, entry.inputs))
    alike = [x for x in samples if all(x[name].shape == array.shape for name, array in first.items())]

    def largest(among: Sequence[Arrays], ports: Sequence[Port]) -> list[Arrays]:
        return sorted(among, key=lambda x: -sum(float(np.abs(x[port.name]).sum()) for port in ports))

    def held(chosen: Sequence[Arrays], steps: int) -> Stream:
        inputs = [x for x in chosen for _ in range(steps)]
        return dataclasses.replace(stream, name="the stream of held inputs", inputs=inputs, length=len(inputs))

    def output_sizes(results: Iterable[Arrays]) -> Array:
        return np.array(
            [[np.linalg.norm(x[port.name].astype(np.complex128)) for port in entry.outputs] for x in results]
        )

    longest = min(stream.length, _MOST_STEPS // _HELD_SAMPLES)
    if not any((x[port.name] != start_of(port, x[port.name])).any() for x in alike for port in floats):
        if floats and stream.length > max(USUAL_STEPS, 2 * len(stream.inputs)):
            yield held(largest(stream.inputs, data)[:_HELD_SAMPLES], longest)
        return
    start = {x.name: largest(alike, floats)[0][x.name] for x in states}
    yield dataclasses.replace(
        stream, name="the stream from a sample's state", inputs=[{**x, **start} for x in stream.inputs]
    )
    if stream.length >= USUAL_STEPS:
        chosen = stream.inputs[:: -(-len(stream.inputs) // _HELD_SAMPLES)]
        limits = _AS_LARGE * output_sizes(run(entry, x) for x in alike).max(0)
        for variant in (held(chosen, longest), held(chosen, longest // 4)):
            if (output_sizes(x for _, x in variant.marked(run, len(chosen)).values()) <= limits).all():
                yield variant
                break
