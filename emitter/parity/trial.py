"""Holds a model to the cases of one signature, on each runtime."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import wording
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.comparison import Judge
from jax2tflite.emitter.parity.culprit import Failure
from jax2tflite.emitter.runtimes import RunFailed, Runtime
from jax2tflite.schemas import Check, Comparison, Culprit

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
        for case in self._cases.ordinary[: runtime.most_samples] + (self._cases.probes if probing else []):
            if self._check(case, runtime).status == "hang":
                return

    def worst_failure(self, runtimes: Sequence[Runtime]) -> tuple[Check, Case, Culprit | None] | None:
        """The worst, so that a tolerance which passes it passes all.

        A generated sample that fails through no fault of the model's gives way to another draw.
        """
        redraws = _REDRAWS * len(self._cases.ordinary)
        while self._failures:
            check, case, runtime, failure = max(self._failures, key=lambda each: _severity(each[0].outputs))
            culprit = self._diagnose(failure, runtime) if failure else None
            excuse = _NOT_THE_MODELS_FAULT.get(culprit.cause) if culprit and check.origin == "generated" else None
            other = self._cases.another(case, next(self._numbers)) if excuse and redraws else None
            if other is None:
                return check, case, culprit
            self._set_aside(case, f"The sample {check.sample} was set aside for another, since {excuse}.")
            redraws -= 1
            for each in runtimes:
                self._check(other, each)
        return None

    def _set_aside(self, case: Case, note: str) -> None:
        self.notes.append(note)
        self._failures = [each for each in self._failures if each[1] is not case]
        for check in self.checks:
            check.decisive &= check.sample != case.sample.name

    def _check(self, case: Case, runtime: Runtime) -> Check:
        sample, failure = case.sample, None
        check = Check(
            signature=self._cases.entry.name,
            sample=sample.name,
            origin=sample.origin,
            sizes=dict(sample.sizes),
            runtime=runtime.name,
            status="pass",
            decisive=runtime.is_decisive and sample.origin != "probe",
        )
        try:
            failure = self._compare(check, case, runtime, runtime.run(self._cases.entry, sample.inputs))
        except RunFailed as reason:
            check.status, check.detail = reason.status, f"the model {reason}"
        self.checks.append(check)
        if check.failed and check.decisive:
            self._failures.append((check, case, runtime, failure))
        return check

    def _compare(self, check: Check, case: Case, runtime: Runtime, got: Mapping[str, Array]) -> Failure | None:
        """Fills in the check. Returns the worst of any outputs whose numbers differ."""
        entry = self._cases.entry
        # The user's own NaN and infinity are meant. Ours say nothing of a model that was not asked to follow them.
        finite_only = not runtime.keeps_infinity or not (self._strict or check.origin == "user")
        check.decisive &= runtime.keeps_infinity or case.is_finite
        wanted = [port.name for port in entry.outputs if port.name in case.want]
        check.outputs = [self._judge(name, got[name], case.want[name], finite_only=finite_only) for name in wanted]
        if wrong := [output for output in check.outputs if not output.passed]:
            wrong.sort(key=lambda output: (not output.mismatch, -_severity([output])))
            check.status, check.detail = "fail", wording.difference(wrong)
            return None if wrong[0].mismatch else Failure(entry, case, wrong[0], got[wrong[0].name])
        if not any(output.elements for output in check.outputs) and not case.is_empty(entry):
            check.status, check.detail = "inconclusive", "the model runs, and JAX gives no finite result to compare"
        return None


def _severity(outputs: Sequence[Comparison]) -> float:
    """Infinite where no `rtol` would help, as when there are no outputs at all."""
    return max((output.passing_rtol or math.inf for output in outputs if not output.passed), default=math.inf)
