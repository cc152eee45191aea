"""Holds a model to the cases of one signature, on each runtime."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from emitter.parity import wording
from emitter.parity.cases import Case, Cases
from emitter.parity.comparison import Judge
from emitter.parity.culprit import Failure
from emitter.parity.runtimes import RunFailed, Runtime
from schemas.report import Check, Culprit

Diagnose = Callable[[Failure, Runtime], Culprit | None]

_REDRAWS = 3
_NOT_THE_MODELS_FAULT = {
    "ill_conditioned": "JAX itself is unstable on it",
    "non_finite": "NaN or infinity arises in JAX",
}


class Trial:
    def __init__(self, cases: Cases, judge: Judge, diagnose: Diagnose, strict: bool) -> None:
        self._cases, self._judge, self._diagnose, self._strict = cases, judge, diagnose, strict
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self._failures: list[tuple[Check, Case, Runtime, Failure | None]] = []
        self._numbers = itertools.count(len(cases.ordinary) + 1)

    def run(self, runtime: Runtime, *, probing: bool) -> None:
        for case in self._cases.ordinary:
            if self._check(case, runtime).status == "hang":
                return
        for case in self._cases.probes if probing else ():
            if self._check(case, runtime).status == "hang":
                return

    def first_failure(self, runtimes: Sequence[Runtime]) -> tuple[Check, Case, Culprit | None] | None:
        """A generated sample that fails through no fault of the model's gives way to another draw."""
        for redraws in itertools.count():
            if not self._failures:
                return None
            check, case, runtime, failure = self._failures[0]
            culprit = self._diagnose(failure, runtime) if failure else None
            excuse = culprit and check.origin == "generated" and _NOT_THE_MODELS_FAULT.get(culprit.cause)
            may_redraw = excuse and redraws < _REDRAWS * len(self._cases.ordinary)
            if not (other := may_redraw and self._cases.another(case, next(self._numbers))):
                return check, case, culprit
            self._set_aside(case, f"The sample {check.sample} was set aside, since {excuse}.")
            for each in runtimes:
                self._check(other, each)
        raise AssertionError

    def _set_aside(self, case: Case, note: str) -> None:
        self.notes.append(note)
        self._failures = [each for each in self._failures if each[1] is not case]
        for check in self.checks:
            check.decisive &= check.sample != case.sample.name

    def _check(self, case: Case, runtime: Runtime) -> Check:
        sample, entry, failure = case.sample, self._cases.entry, None
        check = Check(
            signature=entry.name,
            sample=sample.name,
            origin=sample.origin,
            sizes=dict(sample.sizes),
            runtime=runtime.name,
            status="inconclusive",
            decisive=runtime.is_decisive and sample.origin != "probe",
        )
        # The user's own NaN and infinity are meant. Ours say nothing of a model that was not asked to follow them.
        finite_only = not runtime.keeps_infinity or not (self._strict or sample.origin == "user")
        check.decisive &= runtime.keeps_infinity or case.is_finite
        try:
            got = runtime.run(entry, sample.inputs)
        except RunFailed as reason:
            check.status, check.detail = reason.status, f"the model {reason}"
            check.decisive = runtime.is_decisive and sample.origin != "probe"
        else:
            wanted = [port.name for port in entry.outputs if port.name in case.want]
            check.outputs = [self._judge(name, got[name], case.want[name], finite_only=finite_only) for name in wanted]
            if wrong := [output for output in check.outputs if not output.passed]:
                wrong.sort(key=lambda output: (not output.mismatch, -(output.passing_rtol or 1)))
                check.status, check.detail = "fail", wording.difference(wrong)
                failure = None if wrong[0].mismatch else Failure(entry, case, wrong[0], got[wrong[0].name])
            elif any(output.elements for output in check.outputs) or case.is_empty(entry):
                check.status = "pass"
            else:
                check.detail = "the model runs, and JAX gives no finite result to compare it with"
        self.checks.append(check)
        if check.failed and check.decisive:
            self._failures.append((check, case, runtime, failure))
        return check
