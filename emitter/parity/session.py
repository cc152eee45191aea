"""One parity check, from the start of a conversion to its verdict."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

from jax2tflite.emitter import targets
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.parity import conditions, culprit, deployment, divergence, foreign, quantized, wording
from jax2tflite.emitter.parity.cases import Cases
from jax2tflite.emitter.parity.comparison import Closeness
from jax2tflite.emitter.parity.matching import Matcher
from jax2tflite.emitter.parity.samples import Sample, read_samples, write_sample
from jax2tflite.emitter.parity.steadiness import Steadiness
from jax2tflite.emitter.parity.tracing import Build, BuildTracer, Replay, Tracer
from jax2tflite.emitter.parity.trial import Trial
from jax2tflite.emitter.runtimes import Compiled, Interpreter, Runtime, RuntimeMissing, Worker, arm
from jax2tflite.emitter.targets.gpu import check as accelerated
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.schemas import Culprit, Limits, Options, Report

Tracers = Callable[[Replay, Interpreter], Tracer]


@dataclasses.dataclass
class Session:
    """Enter it first, `begin` once the artifacts are imported, and `check` when there is a model.

    The interpreters load, and JAX runs, while the model is being made. With parity=off it only refuses
    diverged weights.
    """

    options: Options
    limits: Limits
    failing_inputs: Path | None = None

    def __enter__(self) -> Self:
        self.stack = contextlib.ExitStack()
        self._cases: list[Cases] = []
        self._gathering: list[Future[None]] = []
        self._current = self._old = None
        self._quantized_as: str | None = None
        """For a model from elsewhere, the value of `quantize` that would make it."""
        self._arm: list[Worker] = []
        self.samples: dict[str, list[Sample]] = {}
        """The user's, by signature."""
        if self.is_on and self.options.format in ("tflite", "c_header"):
            self._current = Worker.current(self.limits.run_seconds)
            self.stack.callback(self._current.close)
            has_old_runtime = targets.named(self.options.target).has_old_runtime
            has_old_runtime &= self.options.quantize != "int4_weights"
            if has_old_runtime and (old := Worker.old(self.limits.run_seconds)):
                self._old = self.stack.enter_context(contextlib.closing(old))
            for package in ("ai_edge_litert", "tflite_runtime")[: 1 + has_old_runtime]:
                if emulated := arm.worker(package, self.limits.run_seconds):
                    self._arm.append(self.stack.enter_context(contextlib.closing(emulated)))
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    @property
    def is_on(self) -> bool:
        return self.options.parity != "off"

    def begin(self, entries: Sequence[Entry], samples: Sequence[Path]) -> None:
        if self.is_on or self.options.learns:
            self.samples = read_samples(samples, entries, self.limits)
        for entry in entries:
            divergence.check(entry, self.samples.get(entry.name, []), self.limits.run_seconds)
        if self.is_on:
            given, strict = self.samples, self.options.numerics == "strict"
            self._cases = [Cases(entry, given[entry.name], strict, self.limits.run_seconds) for entry in entries]
            background = self.stack.enter_context(ThreadPoolExecutor(1))
            self._gathering = [
                background.submit(cases.gather, self.options.quantize == "none") for cases in self._cases
            ]

    def cases(self) -> list[Cases]:
        """Those of each signature, once JAX has given their results."""
        for each in self._gathering:
            each.result()
        return self._cases

    def check_tflite(
        self,
        report: Report,
        model: StoredModel,
        graphs: ModelFile,
        build: Build | None,
        devices: Sequence[Runtime] = (),
    ) -> None:
        """`check` in the interpreters, with the facts for a deployer. A model from elsewhere has no `build`."""
        if not self._current:
            return
        xnnpack = Interpreter("xnnpack", self._current, model, delegated=True)
        runtimes: list[Runtime] = [xnnpack, Interpreter("builtin", self._current, model, delegated=False)]
        if build and (reason := Compiled.obstacle(graphs)):
            report.notes.append(reason)
        elif build:
            runtimes.append(Compiled("compiled_model", self._current, graphs, model.path))
        runtimes += accelerated.loaded(devices, report)
        suits_old = not quantized.has_int4(self.options, report)
        if self._old and suits_old:
            # Another converter never promised that its model runs there.
            runtimes.append(Interpreter("tflite_runtime", self._old, model, True, is_decisive=build is not None))
        for name, worker in zip(("arm_xnnpack", "arm_tflite_runtime")[: 1 + suits_old], self._arm):
            runtimes.append(arm.Emulated(name, worker, model, True, is_decisive=bool(build) or name == "arm_xnnpack"))
        tracer = partial(BuildTracer, build=build) if build else partial(Matcher, graphs=graphs)
        self._quantized_as = None if build else foreign.quantization_of(graphs)
        self.check(report, runtimes, tracer)
        ran = {x.signature for x in report.checks if x.runtime == xnnpack.name and (x.outputs or not x.failed)}
        if len(ran) == len(self._cases) and not any(x.status == "hang" and x.decisive for x in report.checks):
            report.deployment = deployment.survey(graphs, xnnpack, self._cases)
        accelerated.survey(report, runtimes, xnnpack, self._cases, self.options)

    def check(self, report: Report, runtimes: Sequence[Runtime], tracer: Tracers | None = None) -> None:
        """Fill in the verdict and its grounds. The probes run on the first runtime."""
        if not self.is_on:
            return
        trials = [
            self._float_trial(cases, tracer)
            if self.options.quantize == "none"
            else quantized.QuantizedTrial(cases, self.options, report)
            for cases in self.cases()
        ]
        working, missing = _run(trials, runtimes)
        report.runtimes = {runtime.name: runtime.description for runtime in working}
        doubts = [cases.unverified for cases in self._cases if cases.unverified] + missing
        failure = next((found for trial in trials if (found := trial.worst_failure(working))), None)
        report.checks = [check for trial in trials for check in trial.checks]
        report.notes += [note for cases, trial in zip(self._cases, trials) for note in cases.notes + trial.notes]
        report.untried = [
            x for cases, trial in zip(self._cases, trials) for x in conditions.untried(cases, trial.compared)
        ]
        report.notes += (
            [] if failure else wording.advice(report.checks, report.runtimes) + wording.untried(report.untried)
        )

        if failure:
            check, case, report.culprit = failure
            report.verdict = "fail"
            report.summary = wording.failed(check, report, any(cases.reference.has_loop for cases in self._cases))
            if self.failing_inputs:
                write_sample(case.sample, self.failing_inputs)
        elif doubts or not all(any(x.decisive and x.status == "pass" for x in trial.checks) for trial in trials):
            report.verdict, report.summary = "unverified", next(iter(doubts), wording.NOTHING_COMPARED)
        else:
            report.verdict, report.summary = "pass", quantized.passed(report.checks, wording.passed(report.checks))

    def _float_trial(self, cases: Cases, tracers: Tracers | None) -> Trial:
        seconds = self.limits.run_seconds

        def diagnose(failure: culprit.Failure, runtime: Runtime) -> Culprit:
            if self._quantized_as:
                remedy = wording.quantized(self._quantized_as)
                return Culprit(cause="quantization", remedy=remedy, output=failure.comparison.name)
            replay = Replay(failure.entry, failure.case.sample, seconds)
            tracer = tracers(replay, runtime) if tracers and isinstance(runtime, Interpreter) else None
            return culprit.diagnose(failure, cases.reference, tracer, self.options)

        judge, strict = Closeness.of(cases.entry, self.options), self.options.numerics == "strict"
        return Trial(cases, judge, diagnose, strict, Steadiness(cases, seconds))


def _run(trials: Sequence[Trial], runtimes: Sequence[Runtime]) -> tuple[list[Runtime], list[str]]:
    """Returns the runtimes that ran, and what is wrong with any that does not start."""
    working, missing = [], []
    for runtime in runtimes:
        try:
            for trial in trials:
                trial.run(runtime, probing=runtime is runtimes[0])
            working.append(runtime)
        except RuntimeMissing as reason:
            missing.append(
                f"The check could not run: {reason}. {reason.remedy}, or accept the model with parity=report."
            )
        if any(check.status == "hang" and check.decisive for trial in trials for check in trial.checks):
            break  # the verdict is settled, and each further runtime would take as long
    return working, missing
