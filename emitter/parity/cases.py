"""Test cases: samples, each with the outputs that the model should give for it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer import Index
from jax2tflite.emitter.frontend.ports import states_of
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import generation, messages, probes, sizes as sizing, state
from jax2tflite.emitter.parity.reference import LIGHT, NotRunnable, Reference, TimedOut
from jax2tflite.emitter.parity.samples import EXPECTED, Sample, format_sizes
from jax2tflite.schemas import Origin

_SEND_EXPECTED = f"Send samples that hold each output as `{EXPECTED}NAME`, or accept the model with parity=report."
_SEND_SAMPLES = "Send samples on which the function is defined, or accept the model with parity=report."
_PROBED_ELEMENTS, _FEWEST_PROBES, _MOST_PROBES = 1 << 29, 3, 48
_CHEAP_ELEMENTS = 1 << 19
_MARKS = 16
_PROBED_OPS, _MOST_SIZES = 4000, 5
"""A probe of new values costs one run, and a probe of new sizes costs a compilation."""


@dataclasses.dataclass(frozen=True)
class Case:
    sample: Sample
    want: Mapping[str, Array]
    """The expected outputs by name. An output is missing if neither JAX nor the user supplied it."""
    style: int = 0
    """How a generated sample was drawn."""
    taken: Mapping[Index, int] = dataclasses.field(default_factory=dict)
    """For each instrumented condition, a bit for each branch that JAX took."""
    stream: state.Stream | None = None
    """The stream that ends in this sample. The model runs it on its own state."""
    marks: Mapping[int, Mapping[str, Array]] = dataclasses.field(default_factory=dict)
    """For a quantized model, the expected outputs at some of the stream's steps."""

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(x).all() for x in (*self.sample.inputs.values(), *self.want.values()))

    def is_empty(self, entry: Entry) -> bool:
        """Whether all outputs are empty, so that only shapes and types can be checked."""
        return len(self.want) == len(entry.outputs) and not any(x.size for x in self.want.values())

    @property
    def is_all_nan(self) -> bool:
        """Whether the outputs are all NaN, which would hide any bug."""
        outputs = [x for x in self.want.values() if x.size]
        return bool(outputs) and all(np.isnan(x).all() for x in outputs)

    @property
    def is_constant(self) -> bool:
        """Whether every output is uniform. An output of one element counts as uniform only if it is 0."""
        return all((x == (x.flat[0] if x.size > 1 else 0)).all() for x in self.want.values())


class Cases:
    """The cases of one signature. `gather` may run on a background thread."""

    def __init__(self, entry: Entry, samples: Sequence[Sample], keeps_nan: bool, seconds: float) -> None:
        self.entry, self._samples, self._keeps_nan = entry, samples, keeps_nan
        self.reference = Reference(entry, seconds)
        self.ordinary: list[Case] = []
        self.probes: list[Case] = []
        self.notes: list[str] = []
        self.unverified: str | None = None
        """Why these cases cannot verify the model, and the remedy."""

    @property
    def given(self) -> list[state.Arrays]:
        """The inputs of the user's samples."""
        return [x.inputs for x in self._samples]

    def in_jax(self, inputs: state.Arrays) -> state.Arrays:
        return self._run(Sample("", "generated", inputs, sizing.of_inputs(self.entry, inputs))).want

    def gather(self, is_float: bool, signatures: Sequence["Cases"]) -> None:
        """The other `signatures` of the model may make this one's state."""
        try:
            self.ordinary = [self._given(sample) for sample in self._samples] or list(self._generated())
        except TimedOut as reason:
            remedy = (
                "Send samples on which it ends" if self.reference.has_loop else "Raise JAX2TFLITE_LIMIT_RUN_SECONDS"
            )
            self.unverified = f"{reason}. {remedy}, or accept the model with parity=report."
        if self.unverified:
            return
        if all(case.is_all_nan for case in self.ordinary):
            self.unverified = f"JAX itself gives only NaN on the inputs tried, which proves nothing. {_SEND_SAMPLES}"
        with contextlib.suppress(NotRunnable):
            self._add_streams(is_float, signatures)
        for sample in self._probes() if is_float else self._probes_if_quantized():
            with contextlib.suppress(NotRunnable):
                self.probes.append(self._run(sample))
        if not self.unverified and self.entry.inputs and all(case.is_constant for case in self.ordinary + self.probes):
            self.notes.append("Each of JAX's outputs is constant on the inputs tried, so they prove little.")
        if self.reference.work(self.ordinary[0].sample.sizes) > LIGHT:
            for each in signatures:
                each.reference.release()

    def _add_streams(self, is_float: bool, signatures: Sequence["Cases"]) -> None:
        """A quantized model is calibrated for realistic state, so its streams replace samples of random state."""
        if not any(port.partners for port in self.entry.inputs):
            return
        by_name, given = {x.entry.name: x for x in signatures}, self.given
        origin: Origin = "user" if given else "generated"

        def run(entry: Entry, inputs: state.Arrays) -> state.Arrays:
            return by_name[entry.name].in_jax(inputs)

        first, streams = state.from_start(self.entry, given), list[state.Stream]()
        if states_of(self.entry) and is_float:
            streams = [first]
        elif states_of(self.entry):
            first, is_steady = state.until_steady(first, run)
            streams = [first, *state.slower(first, given, run)]
            streams += [] if given else [dataclasses.replace(state.from_start(self.entry, [], 2), length=first.length)]
            self.notes += [] if is_steady else [messages.not_steady(self.entry.name, first.length)]
        streams += state.after_others(first, [(x.entry, x.given) for x in signatures])

        found = []
        for stream in streams:
            steps = stream.marked(run, 1 if is_float else _MARKS)
            last, name = steps[stream.length - 1][0], f"{stream.length} steps of {stream.name}"
            case = self._run(Sample(name, origin, last, sizing.of_inputs(self.entry, last)))
            if case.is_finite and not case.is_constant:
                found.append(dataclasses.replace(case, stream=stream, marks={n: x for n, (_, x) in steps.items()}))
        self.ordinary = found if found and not is_float and not given else self.ordinary + found

    def _probes_if_quantized(self) -> Iterator[Sample]:
        """Missing values and other sizes. The other probes lie outside the ranges that the model was made for."""
        yield from probes.of_missing_data(self.entry, self.ordinary[0].sample)
        allowed = sizing.Range(
            self.entry, [x.sample.inputs for x in self.ordinary[::-1] if not x.stream or not self._samples]
        )
        self.notes += [messages.unreached(name, *sizes) for name, sizes in allowed.unreached.items()]
        for inputs in allowed.samples(1):
            sizes = sizing.of_inputs(self.entry, inputs)
            yield Sample(f"the sizes {format_sizes(sizes)}", "probe", inputs, sizes)

    def _probes(self) -> Iterator[Sample]:
        first = self.ordinary[0].sample
        work = self.reference.work(first.sizes)
        runs = min(max(_PROBED_ELEMENTS // (1 + work), _FEWEST_PROBES), _MOST_PROBES)
        yield from itertools.islice(probes.of_values(self.entry, first, self._keeps_nan), runs)
        yield from probes.of_finer_values(self.entry, first, self._keeps_nan) if work <= _CHEAP_ELEMENTS else ()
        compilations = min(max(_PROBED_OPS // (1 + self.entry.ops.total()), 1), _MOST_SIZES)
        yield from itertools.islice(probes.of_sizes(self.entry, [x.sample for x in self.ordinary]), compilations)

    def _run(self, sample: Sample, style: int = 0) -> Case:
        outcome = self.reference.run(sample)
        return Case(sample, {**self.reference.named(outcome.results), **sample.expected}, style, outcome.taken)

    def another(self, case: Case, number: int) -> Case | None:
        """A new sample of the same sizes, to replace a generated case that proved inconclusive."""
        count = len(generation.STYLES)
        with contextlib.suppress(NotRunnable):
            for step in range(1, count + 1):
                other = self._drawn(case.sample.sizes, number, (case.style + step) % count)
                if other.is_finite and not other.is_constant:
                    return other
        return None

    def _given(self, sample: Sample) -> Case:
        if len(sample.expected) == len(self.entry.outputs):
            return Case(sample, sample.expected)
        try:
            return self._run(sample)
        except NotRunnable as reason:
            self._cannot_run(reason)
            return Case(sample, sample.expected)

    def _generated(self) -> Iterator[Case]:
        for number, sizes in enumerate(generation.planned_sizes(self.entry), 1):
            try:
                yield self._best_draw(sizes, number)
            except NotRunnable as reason:
                self._cannot_run(reason)
                yield Case(generation.draw(self.entry, sizes, number), {})  # the model must at least run
                return

    def _best_draw(self, sizes: Mapping[str, int], number: int) -> Case:
        tried = []
        for style in range(len(generation.STYLES) if self.entry.inputs else 1):
            tried.append(case := self._drawn(sizes, number, style))
            if case.is_finite and not case.is_constant:
                return case
        return max(tried, key=lambda case: sum(int(np.isfinite(x).sum()) for x in case.want.values()))

    def _drawn(self, sizes: Mapping[str, int], number: int, style: int) -> Case:
        return self._run(generation.draw(self.entry, sizes, number, style), style)

    def _cannot_run(self, reason: NotRunnable) -> None:
        if isinstance(reason, TimedOut):
            raise reason
        self.unverified = f"There is no reference to compare the model with: {reason}. {_SEND_EXPECTED}"
