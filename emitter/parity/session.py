"""One parity check, from the start of a conversion to its verdict."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.ports import with_roles
from jax2tflite.emitter.parity import conditions, culprit, divergence, messages, quantized
from jax2tflite.emitter.parity.cases import Cases
from jax2tflite.emitter.parity.comparison import Closeness
from jax2tflite.emitter.parity.conditioning import Conditioning
from jax2tflite.emitter.parity.samples import LABELS, Sample, is_zero, read_samples, write_sample
from jax2tflite.emitter.parity.tracing import Replay, Tracer
from jax2tflite.emitter.parity.trial import Trial
from jax2tflite.emitter.parity.variables import VariablesTrial
from jax2tflite.emitter.runtimes import Interpreter, Runtime, RuntimeMissing, StatefulRuntime
from jax2tflite.files.folders import StrPath
from jax2tflite.schemas import Culprit, InvalidSamples, Limits, Options, Report

Tracers = Callable[[Replay, Interpreter], Tracer]
AnyTrial = Trial | quantized.QuantizedTrial | VariablesTrial


class Session(contextlib.ExitStack):
    """Enter it first, `begin` once the artifacts are imported, and `check` when there is a model.

    JAX runs while the model is being made. With parity=off the session only refuses diverged weights.
    """

    def __init__(self, options: Options, limits: Limits, failing_inputs: StrPath | None = None) -> None:
        super().__init__()
        self.options, self.limits, self.failing_inputs = options, limits, failing_inputs
        self._cases: list[Cases] = []
        self._gathering: list[Future[None]] = []
        self.samples: dict[str, list[Sample]] = {}
        """The user's samples, by signature."""

    @property
    def is_on(self) -> bool:
        return self.options.parity != "off"

    def begin(self, entries: Sequence[Entry], samples: Sequence[Path]) -> list[Entry]:
        """Returns the entries with their final roles, since samples can show which inputs are state."""
        if self.is_on or self.options.uses_samples:
            self.samples = read_samples(samples, entries, self.limits)
        is_labelled = any(sample.labels for each in self.samples.values() for sample in each)
        if self.is_on and self.options.max_accuracy_drop is not None and not is_labelled:
            raise InvalidSamples(f"`max_accuracy_drop` needs labels. Add an array `{LABELS}` to the samples.")
        arrays = {name: [sample.inputs for sample in each] for name, each in self.samples.items()}
        zeros = [(x.name, port) for x in entries for port in x.inputs if is_zero(port, arrays.get(x.name, []))]
        entries = with_roles(entries, self.options, zeros) if zeros else list(entries)
        for entry in entries:
            divergence.check(entry, self.samples.get(entry.name, []), self.limits.run_seconds)
        if self.is_on:
            given, keeps_nan, is_float = self.samples, self.options.keeps_nan, self.options.quantize == "none"
            self._cases = [Cases(entry, given[entry.name], keeps_nan, self.limits.run_seconds) for entry in entries]
            background = self.enter_context(ThreadPoolExecutor(1))
            self._gathering = [background.submit(cases.gather, is_float, self._cases) for cases in self._cases]
        return entries

    def cases(self) -> list[Cases]:
        """The cases of each signature. Waits until JAX has computed their outputs."""
        for each in self._gathering:
            each.result()
        return self._cases

    def check(
        self,
        report: Report,
        runtimes: Sequence[Runtime],
        tracer: Tracers | None = None,
        quantized_as: str | None = None,
        delivered: Sequence[StatefulRuntime] = (),
    ) -> None:
        """Fill in the verdict and its grounds. The probes run on the first runtime.

        For a quantized model from another converter, `quantized_as` is the value of `quantize` that would make it.
        A model that keeps its state in variables runs in `delivered`. If `runtimes` are others, they run its twin,
        which takes and gives that state.
        """
        has_ports = runtimes is not delivered
        trials = [
            self._float_trial(cases, tracer, quantized_as)
            if self.options.quantize == "none"
            else quantized.QuantizedTrial(cases, self.options, report)
            for cases in self.cases()
            if has_ports
        ]
        every: list[AnyTrial] = [*trials]
        if delivered:
            every.append(VariablesTrial(self._cases, self.options, {x.name: x for x in delivered}, has_ports))
        working, missing = _run(every, runtimes)
        report.runtimes = {runtime.name: runtime.description for runtime in working}
        gaps = [cases.unverified for cases in self._cases if cases.unverified] + missing
        failure = next((found for trial in every if (found := trial.worst_failure(working))), None)
        report.checks = [check for trial in every for check in trial.checks]
        report.notes += [note for cases, trial in zip(self._cases, trials) for note in cases.notes + trial.notes]
        report.untried = [
            x for cases, trial in zip(self._cases, trials) for x in conditions.untried(cases, trial.compared)
        ]
        if failure:
            check, case, report.culprit = failure
            report.verdict = "fail"
            report.summary = messages.failed(check, report, any(cases.reference.has_loop for cases in self._cases))
            if self.failing_inputs:
                write_sample(case.sample, Path(self.failing_inputs))
            return
        report.notes += messages.advice(report.checks, report.runtimes) + messages.untried(report.untried)
        if gaps or not all(any(x.decisive and x.status == "pass" for x in trial.checks) for trial in every):
            report.verdict, report.summary = "unverified", next(iter(gaps), messages.NOTHING_COMPARED)
        else:
            report.verdict, report.summary = "pass", quantized.passed(report.checks, messages.passed(report.checks))

    def _float_trial(self, cases: Cases, tracers: Tracers | None, quantized_as: str | None) -> Trial:
        seconds = self.limits.run_seconds

        def diagnose(failure: culprit.Failure, runtime: Runtime) -> Culprit:
            if quantized_as:
                remedy = messages.quantized(quantized_as)
                return Culprit(cause="quantization", remedy=remedy, output=failure.comparison.name)
            replay = Replay(failure.entry, failure.case.sample, seconds)
            tracer = tracers(replay, runtime) if tracers and isinstance(runtime, Interpreter) else None
            return culprit.diagnose(failure, cases.reference, tracer, self.options)

        judge = Closeness.of(cases.entry, self.options)
        return Trial(cases, judge, diagnose, self.options.keeps_nan, Conditioning(cases, seconds))


def _run(trials: Sequence[AnyTrial], runtimes: Sequence[Runtime]) -> tuple[list[Runtime], list[str]]:
    """Returns the runtimes that ran, and what is wrong with any that does not start."""
    working, missing = [], []
    for runtime in runtimes:
        try:
            for trial in trials:
                trial.run(runtime, probing=runtime is runtimes[0])
            working.append(runtime)
        except RuntimeMissing as reason:
            missing.append(messages.could_not_run(reason, reason.remedy))
        if any(check.status == "hang" and check.decisive for trial in trials for check in trial.checks):
            break  # the verdict is settled, and each further runtime would take as long
    return working, missing
