"""Finds the op at which a model diverges from JAX, and whether it is wrong, rounding or ill-conditioned."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer import Index, Place
from jax2tflite.emitter.ir import Array, dtypes, reachable
from jax2tflite.emitter.parity import messages
from jax2tflite.emitter.parity.ambiguity import UP_TO_SIGN
from jax2tflite.emitter.parity.cases import Case
from jax2tflite.emitter.parity.comparison import FLOAT32_TOLERANCE, HUGE, Closeness, distance, typical_size
from jax2tflite.emitter.parity.conditioning import is_discontinuous
from jax2tflite.emitter.parity.reference import PERTURBATIONS, NotRunnable, Reference
from jax2tflite.emitter.parity.tracing import MOVING, Tracer
from jax2tflite.emitter.runtimes import RunFailed
from jax2tflite.schemas import Cause, Comparison, Culprit, Options, Step

_JUMP = 30
"""An op that amplifies the error by less than this factor is only rounding."""
_MOST_UNFUSED = 200
_ITERATIONS = (0, 1, 2, 16)
"""The iterations of a loop that are traced."""
_FLIPPED = 0.5
"""A vector with a flipped sign has at least this error."""

Errors = Mapping[Place, float]


@dataclasses.dataclass(frozen=True)
class Failure:
    entry: Entry
    case: Case
    comparison: Comparison
    """The comparison of the output to explain."""
    got: Array
    is_ill_conditioned: bool = False
    """Whether every element that differs is ill-conditioned in JAX."""


def diagnose(failure: Failure, reference: Reference, tracer: Tracer | None, options: Options) -> Culprit:
    """Without a tracer the op stays unknown, but the cause may still be found."""
    symptom = _Symptom(failure, options)
    culprit = Culprit(cause="unknown", remedy="", output=symptom.name)
    with contextlib.suppress(NotRunnable):
        if symptom.name in failure.case.sample.expected and symptom.agrees_with(reference):
            culprit.cause = "expected_differs"
        else:
            with contextlib.suppress(RunFailed):
                culprit = (tracer and _Search(symptom, tracer).from_output()) or culprit
            symptom.judge_whole(culprit, reference)
    culprit.remedy = messages.remedy(culprit, failure.comparison)
    return culprit


class _Symptom:
    """The output that failed."""

    def __init__(self, failure: Failure, options: Options) -> None:
        self.entry, self.case, self.sample, self.got = failure.entry, failure.case, failure.case.sample, failure.got
        self.name, self.is_ill_conditioned = failure.comparison.name, failure.is_ill_conditioned
        self.is_fast = options.numerics == "fast"
        self.want, self.judge = failure.case.want[self.name], Closeness.of(self.entry, options)
        self.error = distance(self.got, self.want)
        self.tolerance = self.judge.defaults[self.name]
        self.noise = self.tolerance / (1000 if self.tolerance == FLOAT32_TOLERANCE else 5)
        """The error that one op's rounding may make."""

    def agrees_with(self, reference: Reference) -> bool:
        """Whether the model matches JAX, in which case the user's expected output is what differs."""
        return self.judge(self.name, self.got, reference.named(reference.run(self.sample).results)[self.name]).passed

    def judge_whole(self, culprit: Culprit, reference: Reference) -> None:
        """Refines the cause from the output alone, if no op was blamed."""
        is_blamed = culprit.cause == "wrong_op" and culprit.exact
        if not is_blamed and any(map(UP_TO_SIGN.search, self.entry.ops)) and self._differs_in_sign_only():
            culprit.cause = "ambiguous"
        if culprit.cause not in ("unknown", "rounding"):
            return
        sensitivity = max(
            distance(reference.named(reference.perturbed(self.sample, n))[self.name], self.want) for n in PERTURBATIONS
        )
        if culprit.op is None:
            culprit.sensitivity, culprit.error_out = sensitivity, self.error
        is_finite = all(np.isfinite(x).all() for x in (self.want, *self.sample.inputs.values()))
        if self.is_fast and not is_finite:
            culprit.cause = "non_finite"
        elif self.is_explained(sensitivity, self.error):
            culprit.cause, culprit.sensitivity = "ill_conditioned", sensitivity

    def is_explained(self, sensitivity: float, error: float) -> bool:
        """Perturbation changes any function by more than rounding does, so very small errors are not explained."""
        return self.is_ill_conditioned and sensitivity >= error / 4 and error > self.tolerance / 10

    def _differs_in_sign_only(self) -> bool:
        return self.error > _FLIPPED and distance(abs(self.got), abs(self.want)) < _JUMP * self.tolerance


class _Search:
    """Searches the function, or a region of it that the tracer has entered, for the culprit."""

    def __init__(self, symptom: _Symptom, tracer: Tracer) -> None:
        self.symptom, self.tracer, self.replay = symptom, tracer, tracer.replay
        self.sites, self.operands = self.replay.sites, self.replay.dataflow.operands

    def from_output(self) -> Culprit | None:
        (port,) = (port for port in self.symptom.entry.outputs if port.name == self.symptom.name)
        result = self.replay.dataflow.results[port.position]
        if result is None or result not in self.sites:
            return None
        errors = self.tracer.errors({x: self.operands[x] for x in self._ancestors([result], {})})
        return self._located(result, errors | {result: self.symptom.error})

    def from_results_of(self, index: Index) -> Culprit | None:
        """None if the region in isolation shows only rounding errors."""
        results = [name for place, name in self.replay.dataflow.names.items() if place[0] == index]
        errors = self.tracer.errors({x: self.operands[x] for x in self._ancestors(results, {})})
        worst = max(
            (x for x in results if x in errors and x[0][: len(index)] == index), key=errors.__getitem__, default=None
        )
        return self._located(worst, errors) if worst and errors[worst] >= _JUMP * self.symptom.noise else None

    def _located(self, result: Place, errors: Errors) -> Culprit:
        path, position = self._suspect(result, errors)
        fused = [place for place in self._ancestors([path[position]], errors) if self._is_worth_tracing(place)]
        closer = self.tracer.closer(fused[-_MOST_UNFUSED:])
        # If the error vanishes in the unfused model, the bug is in a pass or later, and not in a lowering.
        is_exact = closer is not None and len(fused) == 1
        if closer and closer.get(path[position], 0) > errors[path[position]] / _JUMP:
            errors, is_exact = {**closer, **errors}, True
            path, position = self._suspect(result, errors)
        culprit = self._described(path, position, errors, is_exact)
        if culprit.cause in ("wrong_op", "rounding") and self.tracer.lacks_weights(path[position]):
            culprit.cause = "weights_differ"
        if culprit.op not in ("while", "case") or culprit.cause not in ("wrong_op", "non_finite"):
            return culprit
        return next(self._within(path[position][0], culprit), culprit)

    def _within(self, index: Index, outer: Culprit) -> Iterator[Culprit]:
        branches = sorted({key[len(index)] for key, _ in self.replay.entry.inner if key[: len(index)] == index != key})
        taken = self.symptom.case.taken.get(index, -1)
        for number in _ITERATIONS if outer.op == "while" else [branch for branch in branches if taken >> branch & 1]:
            found = None
            with contextlib.suppress(NotRunnable, RunFailed), self.tracer.inside(index, number) as tracer:
                found = tracer and _Search(self.symptom, tracer).from_results_of(index)
            if found:
                part = f"iteration {number + 1} of the loop" if outer.op == "while" else f"branch {number} of the case"
                found.inside = ", in ".join(filter(None, [found.inside, f"{part} at {outer.source}"]))
                found.trace += outer.trace[outer.position :]
                yield found

    def _is_worth_tracing(self, place: Place) -> bool:
        return place in self.sites and (self.sites[place][1].is_small or not self.sites[place][1].is_constant)

    def _ancestors(self, starts: Sequence[Place], stops: Errors) -> list[Place]:
        """The `starts` and their ancestors in program order, not going past the `stops`."""
        found = reachable(starts, lambda place: (x for x in self.operands.get(place, ()) if x not in stops))
        return [place for place in self.operands if place in found]

    def _suspect(self, result: Place, errors: Errors) -> tuple[list[Place], int]:
        """The path to the result through the worst operands, and where on it the error grows most.

        An error that leads nowhere, as in a branch that a mask discards, is not on that path.
        """
        worst: dict[Place, Place] = {}
        for place, operands in self.operands.items():
            if measured := [x if x in errors else worst[x] for x in operands if x in errors or x in worst]:
                worst[place] = max(measured, key=errors.__getitem__)
        path = [result]
        while path[-1] in worst:
            path.append(worst[path[-1]])
        path.reverse()
        along = [errors[place] for place in path]
        growth = [after / max(before, self.symptom.noise) for before, after in itertools.pairwise([0, *along])]
        if max(growth) >= _JUMP:
            return path, growth.index(max(growth))
        return path, next(i for i, error in enumerate(along) if error >= min(self.symptom.tolerance, along[-1]))

    def _described(self, path: list[Place], position: int, errors: Errors, is_exact: bool) -> Culprit:
        symptom = self.symptom
        trace = [Step(op=self.sites[x][0].op, source=self.sites[x][0].source, error=errors[x]) for x in path]
        place, step = path[position], trace[position]
        error_in = trace[position - 1].error if position else 0.0
        computed = [x for x in self.operands[place] if x in self.sites and self.sites[x][1].known is None]
        reference = self.replay.tapped([place, *computed])
        values = [x.astype(dtypes.in_model(x.dtype)) for x in reference.perturbed(symptom.sample, 0)]
        sensitivity = max(distance(reference.perturbed(symptom.sample, draw)[0], values[0]) for draw in PERTURBATIONS)

        cause: Cause = "wrong_op" if step.error >= _JUMP * max(error_in, symptom.noise) else "rounding"
        if MOVING.fullmatch(step.op) and position and _may_be_inherited(step.error, error_in, *values):
            cause = "rounding"
        if UP_TO_SIGN.search(step.op) and values[0].ndim > 1 and step.error > _FLIPPED:
            cause = "ambiguous"
        elif symptom.is_fast and _leaves_finite_numbers(*values):
            cause = "non_finite"
        elif symptom.is_explained(sensitivity, step.error):
            is_tie = is_discontinuous(step.op, self.sites[place][1].is_discrete) and error_in < symptom.tolerance
            cause = "tie" if is_tie else "ill_conditioned"
        while cause in ("rounding", "ill_conditioned") and position and MOVING.fullmatch(trace[position].op):
            position -= 1  # a movement op only exposes an earlier error
        return Culprit(
            cause=cause,
            remedy="",
            output=symptom.name,
            op=trace[position].op,
            source=trace[position].source,
            exact=is_exact,
            error_in=trace[position - 1].error if position else 0.0,
            error_out=trace[position].error,
            sensitivity=sensitivity,
            trace=trace,
            position=position,
        )


def _may_be_inherited(error_out: float, error_in: float, result: Array, *operands: Array) -> bool:
    """Errors are relative, so they seem to grow where an op selects the small elements of its operand."""
    sizes = (np.abs(x[np.abs(x) < HUGE]).max(initial=0) for x in operands if x.dtype.kind in "fc")
    return bool(error_out * typical_size(result) < 2 * error_in * max(sizes, default=0))


def _leaves_finite_numbers(result: Array, *operands: Array) -> bool:
    """An operand of -inf does not count: it is a mask, which every mode of `numerics` supports."""
    return not np.isfinite(result).all() or not all((np.isfinite(x) | (x == -np.inf)).all() for x in operands)
