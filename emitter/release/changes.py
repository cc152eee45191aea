"""Compares two models: their signatures, their latency, and their outputs on the same inputs."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.comparison import HUGE, errors
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.release import inputs
from jax2tflite.emitter.release.subject import Subject
from jax2tflite.emitter.runtimes import RunFailed, RuntimeMissing
from jax2tflite.emitter.runtimes.interpreter import Run
from jax2tflite.schemas.release import DeclaredTensor, LatencyChange, ModelComparison, OutputChange

_LOADS, _FEWEST_ROUNDS, _MOST_ROUNDS = 3, 4, 14
_SECONDS_PER_ROUND, _SECONDS_PER_LOAD = 0.003, 0.7
_WORTH_RELOADING = 2e-5


class _Unmeasured(Exception):
    """The message says why a signature cannot be compared."""


def compare(old: Subject, new: Subject, samples: inputs.Samples) -> ModelComparison:
    """`samples` are by the new model's names. A signature that has none gets random inputs."""
    pairs = signature_pairs(old, new)
    changes = [f"The signature `{x}` is gone." for x in old.signatures if x not in pairs.values()]
    changes += [f"The signature `{x}` is new." for x in new.signatures if x not in pairs]
    result = ModelComparison(old=old.description, new=new.description, signature_changes=changes)
    for key, old_key in pairs.items():
        pair = _Pair(old, old_key, new, key, result)
        pair.compare_signatures()
        try:
            pair.measure(samples.get(key) or [inputs.generated(new, key)])
        except _Unmeasured as reason:
            result.unmeasured.append(str(reason))
    return result


def signature_pairs(old: Subject, new: Subject) -> dict[str, str]:
    """For each signature of the new model, the old model's that it is compared with."""
    if len(old.signatures) == len(new.signatures) == 1:
        return dict(zip(new.signatures, old.signatures))
    return {key: key for key in new.signatures if key in old.signatures}


def tensor_pairs(old: Sequence[DeclaredTensor], new: Sequence[DeclaredTensor]) -> dict[str, str]:
    """For each new name, the old one: the same, or else the lost name of a tensor of its place, type and shape."""
    old_names, new_names = ({x.name for x in side} for side in (old, new))
    lost, gained = [x for x in old if x.name not in new_names], [x for x in new if x.name not in old_names]
    renamed = {b.name: a.name for a, b in zip(lost, gained) if len(lost) == len(gained) and a.spelled == b.spelled}
    return {x.name: renamed.get(x.name, x.name) for x in new if x.name in old_names or x.name in renamed}


class _Pair:
    """One signature of both models. Its methods add to the comparison."""

    def __init__(self, old: Subject, old_key: str, new: Subject, key: str, result: ModelComparison) -> None:
        self._old, self._new, self._result = old, new, result
        self._before, self._after = old.signatures[old_key], new.signatures[key]
        self._inputs = tensor_pairs(self._before.inputs, self._after.inputs)
        self._outputs = tensor_pairs(self._before.outputs, self._after.outputs)
        self._where = f" of `{key}`" if len(new.signatures) > 1 else ""

    def compare_signatures(self) -> None:
        before, after, changes = self._before, self._after, self._result.signature_changes
        if before.name != after.name:
            changes.append(f"The signature `{before.name or '(none)'}` is now `{after.name or '(none)'}`.")
        changes += self._side_changes("input", before.inputs, after.inputs, self._inputs)
        changes += self._side_changes("output", before.outputs, after.outputs, self._outputs)

    def _side_changes(
        self, side: str, old: Sequence[DeclaredTensor], new: Sequence[DeclaredTensor], pairs: Mapping[str, str]
    ) -> Iterator[str]:
        by_name, where = {x.name: x for x in old}, self._where
        yield from (f"The {side} `{x.name}`{where}, {x.spelled}, is gone." for x in old if x.name not in pairs.values())
        for x in new:
            if x.name not in pairs:
                yield f"The {side} `{x.name}`{where}, {x.spelled}, is new."
            elif (was := by_name[pairs[x.name]]).name != x.name:
                yield f"The {side} `{was.name}`{where} is renamed to `{x.name}`."
            elif was.spelled != x.spelled:
                yield f"The {side} `{x.name}`{where} was {was.spelled}, and is now {x.spelled}."
            elif bool(was.scale) != bool(x.scale):
                yield f"The {side} `{x.name}`{where} is {'now' if x.scale else 'no longer'} quantized."
            elif (was.scale, was.zero_point) != (x.scale, x.zero_point):  # Each calibration changes these.
                self._result.notes.append(
                    f"The {side} `{x.name}`{where} has the scale {x.scale:.6g} and the zero point {x.zero_point}, in "
                    f"place of {was.scale:.6g} and {was.zero_point}. An app must read them from the model."
                )
        if list(pairs.values()) != [x.name for x in old if x.name in pairs.values()]:
            yield f"The {side}s{where} are in another order: {', '.join(f'`{x}`' for x in pairs)}."

    def measure(self, samples: Sequence[Sample]) -> None:
        if not len(self._inputs) == len(self._before.inputs) == len(self._after.inputs):
            raise _Unmeasured(f"The inputs{self._where} differ, so the two models cannot run on the same ones.")
        for model in (self._old, self._new):  # Timing another signature has changed the state.
            model.reset()
        drifts = {name: _Drift() for name in self._outputs}
        for sample in samples:
            got, want = (self._run(model, sample).outputs for model in (self._new, self._old))
            for name, drift in list(drifts.items()):
                if (new := got[name]).shape == (old := want[self._outputs[name]]).shape:
                    drift.add(sample, new, old)
                else:
                    shapes = f"{list(new.shape)}, and the old model's {list(old.shape)}"
                    self._result.unmeasured.append(f"The output `{name}`{self._where} has the shape {shapes}.")
                    del drifts[name]
        self._result.outputs += [drift.result(self._after.name, name) for name, drift in drifts.items()]
        self._result.latency.append(self._timed(samples[0]))

    def _run(self, model: Subject, sample: Sample, seconds: float = 0) -> Run:
        try:
            if model is self._new:
                return model.run(self._after.name, sample.inputs, seconds)
            return model.run(self._before.name, inputs.renamed(sample, self._inputs).inputs, seconds)
        except (RunFailed, RuntimeMissing) as failure:
            raise _Unmeasured(f"On {sample.name}{self._where}, {model.title.lower()} {failure}.") from None

    def _timed(self, sample: Sample) -> LatencyChange:
        """Where a model's weights happen to lie in memory changes its speed, so each is loaded several times."""
        rounds = self._rounds(sample)
        for load in range(1, _LOADS if max(rounds[-1]) > _WORTH_RELOADING else 0):
            for model in self._in_turn(load):
                model.unload()
            for model in self._in_turn(load):
                self._run(model, sample)  # A first run also packs the weights.
            rounds += self._rounds(sample)
        old, new = 1000 * np.array(rounds).T
        low, ratio, high = (round(float(x), 3) for x in np.percentile(new / old, [25, 50, 75]))
        return LatencyChange(
            signature=self._after.name,
            old_ms=float(f"{np.median(old):.3g}"),
            new_ms=float(f"{np.median(new):.3g}"),
            ratio=ratio,
            low=low,
            high=high,
            rounds=len(rounds),
            shapes={name: list(x.shape) for name, x in sample.inputs.items()},
        )

    def _rounds(self, sample: Sample) -> list[tuple[float, float]]:
        """The old and the new model's seconds. They take turns, so that the machine's load affects both alike."""
        rounds, deadline = list[tuple[float, float]](), time.monotonic() + _SECONDS_PER_LOAD
        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < deadline):
            seconds = {
                x: max(self._run(x, sample, _SECONDS_PER_ROUND).seconds, 1e-9) for x in self._in_turn(len(rounds))
            }
            rounds.append((seconds[self._old], seconds[self._new]))
        return rounds

    def _in_turn(self, turn: int) -> tuple[Subject, Subject]:
        return (self._old, self._new) if turn % 2 else (self._new, self._old)


class _Drift:
    """Accumulates one output's differences, so that no sample's outputs need to be kept."""

    def __init__(self) -> None:
        self._errors: list[tuple[float, Sample]] = []
        self._largest = self._power = 0.0
        self._ordinary = self._elements = self._differing = self._rows = self._agreeing = 0
        self._is_discrete = False

    @np.errstate(all="ignore")
    def add(self, sample: Sample, new: Array, old: Array) -> None:
        error, self._is_discrete = errors(new, old), old.dtype.kind in "biu"
        sizes = np.abs(old.astype(np.result_type(old, np.float64)))
        ordinary = sizes[sizes < HUGE]  # A mask's sentinel would hide every other change.
        self._errors.append((math.sqrt(np.square(error).sum() / max(ordinary.size, 1)), sample))
        self._largest = max(self._largest, float(error.max(initial=0)))
        self._power += float(np.square(ordinary).sum())
        self._ordinary += ordinary.size
        self._elements += old.size
        self._differing += int(np.count_nonzero(error))
        if old.dtype.kind == "f" and old.size and old.ndim and old.shape[-1] > 1:
            self._rows += old.size // old.shape[-1]
            self._agreeing += int(np.count_nonzero(new.argmax(-1) == old.argmax(-1)))

    def result(self, signature: str, name: str) -> OutputChange:
        error, worst = max(self._errors, key=lambda pair: pair[0])
        if self._is_discrete or not error:
            drift = self._differing / max(self._elements, 1)
        else:
            drift = error / math.sqrt(self._power / self._ordinary) if self._power else math.inf
        return OutputChange(
            signature=signature,
            name=name,
            drift=_finite(drift),
            max_abs_difference=_finite(self._largest),
            top1=self._agreeing / self._rows if self._rows else None,
            worst_sample=worst.name,
            samples=len(self._errors),
            generated=worst.origin != "user",
        )


def _finite(number: float) -> float | None:
    return float(f"{number:.6g}") if math.isfinite(number) else None
