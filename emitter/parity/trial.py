"""Runs a float model on the cases of one signature, on each runtime, and compares the outputs."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import messages
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.comparison import Judge
from jax2tflite.emitter.parity.conditioning import Conditioning, Review
from jax2tflite.emitter.parity.culprit import Failure
from jax2tflite.emitter.runtimes import RunFailed, Runtime
from jax2tflite.schemas import Check, Comparison, Culprit

Diagnose = Callable[[Failure, Runtime], Culprit | None]

_REDRAWS = 3


class Trial:
    def __init__(
        self, cases: Cases, judge: Judge, diagnose: Diagnose, keeps_nan: bool, conditioning: Conditioning
    ) -> None:
        """With `keeps_nan`, NaN and infinity must match too."""
        self._cases, self._judge, self._diagnose, self._keeps_nan = cases, judge, diagnose, keeps_nan
        self._conditioning = conditioning
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self._failures: list[tuple[Check, Case, Runtime, Failure | None]] = []
        self._ran: list[tuple[Check, Case]] = []
        self._numbers = itertools.count(len(cases.ordinary) + 1)
        self._has_tie = False

    @property
    def compared(self) -> list[Case]:
        """The cases that count towards the verdict."""
        return [case for check, case in self._ran if check.decisive and check.status != "inconclusive"]

    def run(self, runtime: Runtime, *, probing: bool) -> None:
        for case in self._cases.ordinary[: runtime.most_samples] + (self._cases.probes if probing else []):
            if self._check(case, runtime).status == "hang":
                return

    def worst_failure(self, runtimes: Sequence[Runtime]) -> tuple[Check, Case, Culprit | None] | None:
        """The worst failure on a sample, or else on a probe.

        A generated sample whose failure is not the model's fault is replaced by a new draw.
        """
        redraws = _REDRAWS * len(self._cases.ordinary)
        while self._failures:
            check, case, runtime, failure = max(
                self._failures, key=lambda x: (x[0].origin != "probe", _severity(x[0].outputs))
            )
            may_redraw = check.origin == "generated" and redraws
            excuse = "it is ill-conditioned in JAX itself" if failure and failure.is_ill_conditioned else None
            if not (may_redraw and excuse and self._redrawn(case, excuse, runtimes)):
                culprit = self._diagnose(self._with_widest_rtol(failure), runtime) if failure else None
                cause = culprit and culprit.cause
                if culprit and cause == "tie":
                    self._accept_tie(case, f"{culprit.op}, {culprit.source}")
                    continue
                excuse = self._out_of_range(case, runtime) if may_redraw and cause == "non_finite" else None
                if not (excuse and self._redrawn(case, excuse, runtimes)):
                    return check, case, culprit
            redraws -= 1
        return None

    def _with_widest_rtol(self, failure: Failure) -> Failure:
        """Widens the failure's `passing_rtol`, so that the suggested tolerance passes every check."""
        widest = max(_severity(check.outputs) for check, *_ in self._failures)
        if failure.comparison.passing_rtol is None or widest == math.inf:
            return failure
        return dataclasses.replace(failure, comparison=failure.comparison.model_copy(update={"passing_rtol": widest}))

    def _out_of_range(self, case: Case, runtime: Runtime) -> str | None:
        if not runtime.keeps_infinity:
            return "NaN or infinity arises in JAX"
        return self._conditioning.out_of_range(case, self._keeps_nan)

    def _redrawn(self, case: Case, excuse: str, runtimes: Sequence[Runtime]) -> bool:
        if other := self._cases.another(case, next(self._numbers)):
            self.notes.append(f"The sample {case.sample.name} was set aside for another, since {excuse}.")
            self._failures = [each for each in self._failures if each[1] is not case]
            for check in self.checks:
                check.decisive &= check.sample != case.sample.name
            for runtime in runtimes:
                self._check(other, runtime)
        return other is not None

    def _accept_tie(self, case: Case, place: str | None) -> None:
        """Passes those failures of the case that the tie explains."""
        if not self._has_tie:
            self.notes.append(messages.tie(case.sample.name, place))
        self._has_tie = True
        for check in (x for x, own, _, why in self._failures if own is case and why and why.is_ill_conditioned):
            check.status, check.detail = "pass", messages.AT_A_TIE
            for output in check.outputs:
                output.passed, output.excused, output.outside = True, output.excused + output.outside, 0
        self._failures = [each for each in self._failures if each[0].failed]

    def _check(self, case: Case, runtime: Runtime) -> Check:
        sample, failure, got = case.sample, None, {}
        check = new_check(self._cases, case, runtime)
        try:
            failure = self._compare(check, case, runtime, got := runtime.run(self._cases.entry, sample.inputs))
            if case.stream and check.status == "pass":
                self._on_its_own_state(check, case, runtime)
        except RunFailed as reason:
            check.status, check.detail = reason.status, f"the model {reason}"
        is_failed_probe = check.failed and check.decisive and sample.origin == "probe"
        if is_failed_probe and (excuse := self._excuse(check, case, runtime, got)):
            check.decisive, check.detail = False, f"{check.detail}, but {excuse}"
        self.checks.append(check)
        self._ran.append((check, case))
        if check.failed and check.decisive:
            self._failures.append((check, case, runtime, failure))
        return check

    def _on_its_own_state(self, check: Check, case: Case, runtime: Runtime) -> None:
        """Reruns a passing stream on the model's own state. Drift only adds a note."""
        assert case.stream
        *_, (_, got) = case.stream.play(runtime.run)
        outputs = [self._judge(x.name, got[x.name], case.want[x.name], finite_only=True) for x in check.outputs]
        if wrong := [output for output in outputs if not output.passed]:
            note = f"Rounding builds up in the state: at {case.sample.name}, {messages.difference(wrong)}."
            self.notes += [note] if runtime.name == self.checks[0].runtime else []
        else:
            check.outputs = outputs

    def _excuse(self, check: Check, case: Case, runtime: Runtime, got: Mapping[str, Array]) -> str | None:
        """Why a probe that failed does not show the model to be wrong."""
        if check.status == "hang" and self._conditioning.may_not_terminate(case):
            return "the loop's termination depends on rounding in JAX too"
        if check.status != "fail" or any(output.mismatch for output in check.outputs):
            return None
        wrong = [output for output in check.outputs if not output.passed]
        if reason := self._conditioning.ambiguity(case, got, wrong):
            return reason
        return self._out_of_range(case, runtime) if runtime.keeps_infinity else None

    def _compare(self, check: Check, case: Case, runtime: Runtime, got: Mapping[str, Array]) -> Failure | None:
        """Fills in the check. Returns the worst of any outputs whose numbers differ."""
        entry = self._cases.entry
        # NaN and infinity in the user's samples always count. Generated ones count only with `keeps_nan`.
        finite_only = not runtime.keeps_infinity or not (self._keeps_nan or check.origin == "user")
        check.decisive &= runtime.keeps_infinity or case.is_finite
        wanted = [port.name for port in entry.outputs if port.name in case.want]
        check.outputs = [self._judge(name, got[name], case.want[name], finite_only=finite_only) for name in wanted]
        review = self._reviewed(check, case, got, finite_only)
        if wrong := [output for output in check.outputs if not output.passed]:
            wrong.sort(key=lambda output: (not output.mismatch, -_severity([output])))
            check.status, check.detail = "fail", messages.difference(wrong)
            failure = Failure(entry, case, wrong[0], got[wrong[0].name], review.is_ill_conditioned)
            return None if wrong[0].mismatch else failure
        if review.is_tie:
            check.detail = messages.AT_A_TIE
            self._accept_tie(case, None if self._has_tie else self._conditioning.tie_in(case.sample))
        elif review.proves_little and check.origin == "probe":
            check.status, check.detail = "inconclusive", "the model runs, but this probe is ill-conditioned in JAX"
        elif not any(output.elements + output.excused for output in check.outputs) and not case.is_empty(entry):
            check.status, check.detail = "inconclusive", messages.NOTHING_FINITE
        return None

    def _reviewed(self, check: Check, case: Case, got: Mapping[str, Array], finite_only: bool) -> Review:
        """Compares again, without the elements that are ill-conditioned in JAX."""
        wrong = [output for output in check.outputs if not output.passed]
        if not check.decisive or not wrong or any(output.mismatch for output in wrong):
            return Review({})
        review = self._conditioning.review(case, got, wrong, finite_only)
        for i, name in enumerate(output.name for output in check.outputs):
            if name in review.excused and (count := int(review.excused[name].sum())):
                rest = np.where(review.excused[name], case.want[name], got[name])
                check.outputs[i] = self._judge(name, rest, case.want[name], finite_only=finite_only)
                check.outputs[i].elements -= count
                check.outputs[i].excused = count
        return review


def new_check(cases: Cases, case: Case, runtime: Runtime) -> Check:
    """A check that passes, until a run or a comparison says otherwise."""
    return Check(
        signature=cases.entry.name,
        sample=case.sample.name,
        origin=case.sample.origin,
        sizes=dict(case.sample.sizes),
        runtime=runtime.name,
        status="pass",
        decisive=runtime.is_decisive,
    )


def _severity(outputs: Sequence[Comparison]) -> float:
    """Infinite where no `rtol` would help, as when there are no outputs at all."""
    return max((output.passing_rtol or math.inf for output in outputs if not output.passed), default=math.inf)
