"""The parity check of a quantized model: on samples, along streams, and at the ends of the range of sizes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import messages, state
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.fidelity import shortfall
from jax2tflite.emitter.parity.scoring import Score, Scorer
from jax2tflite.emitter.parity.trial import new_check
from jax2tflite.emitter.runtimes import Interpreter, RunFailed, Runtime
from jax2tflite.schemas import Check, Comparison, Culprit, Options, Report

_LOSES_NAN = (
    "The program tests for NaN, and integers have none, so a quantized op turns a missing value into a number. Replace "
    "NaN before the first layer, or keep the layers before the test in float with `quantize_skip`."
)

Scores = dict[str, Score]
"""By output."""


class QuantizedTrial:
    """Each sample must keep the signal-to-noise ratio. The other measures are taken over all samples together."""

    def __init__(self, cases: Cases, options: Options, report: Report) -> None:
        self._cases, self._options, self._is_foreign = cases, options, report.backend is None
        self._samples = [case for case in cases.ordinary if not case.stream]
        self._streams = [case for case in cases.ordinary if case.stream]
        along = [list(case.marks.values()) for case in self._streams]
        self._scorer = Scorer(cases.entry, options, [case.want for case in self._samples], *along)
        self._losses = report.quantization.losses if report.quantization else []
        self._held_out = report.quantization.held_out.get(cases.entry.name, []) if report.quantization else []
        outputs = (x for each in report.signatures if each.name == cases.entry.name for x in each.outputs)
        self._scales = {x.name: x.scale for x in outputs}
        self._ran: list[tuple[Check, Case]] = []
        self.notes: list[str] = []

    @property
    def checks(self) -> list[Check]:
        return [check for check, _ in self._ran]

    @property
    def compared(self) -> list[Case]:
        """The cases that count towards the verdict."""
        return [case for check, case in self._ran if check.decisive and check.status != "inconclusive"]

    def run(self, runtime: Runtime, *, probing: bool) -> None:
        chosen = self._cases.ordinary[: runtime.most_samples]
        samples = [case for case in chosen if not case.stream]
        self._judge_together(samples, runtime, by_noise_alone=len(samples) < len(self._samples))
        for case in chosen[len(samples) :]:
            self._judge_stream(case, runtime)
        for case in self._cases.probes if probing else ():
            if all(np.isfinite(x).all() for x in case.want.values()):  # or the program does not remove every NaN
                self._judge_together([case], runtime, by_noise_alone=True)

    def _judge_together(self, cases: Sequence[Case], runtime: Runtime, by_noise_alone: bool) -> None:
        """`by_noise_alone` is for cases that are too few to count top choices in."""
        scored: list[tuple[Check, Case, Scores]] = []
        for case in cases:
            if (check := self._started(case, runtime)) is None:
                break
            try:
                got = runtime.run(self._cases.entry, case.sample.inputs)
                labels = {} if by_noise_alone else case.sample.labels
                scored.append((check, case, self._scores(check, runtime, got, case.want, labels)))
            except RunFailed as reason:
                check.status, check.detail = reason.status, f"the model {reason}"
        unseen = [i for i, (check, *_) in enumerate(scored) if check.sample in self._held_out]
        self._pool([scores for *_, scores in scored], unseen, by_noise_alone)
        for check, case, scores in scored:
            self._conclude(check, case, [x.comparison for x in scores.values()])

    def _judge_stream(self, case: Case, runtime: Runtime) -> None:
        """The model runs on its own state. Each output is reported at the marked step at which it is worst."""
        assert case.stream
        if (check := self._started(case, runtime)) is None:
            return
        try:
            stream, run = self._affordable(case.stream, runtime)
            marked = ((step, got) for step, (_, got) in enumerate(stream.play(run)) if step in case.marks)
            scored = [self._scores(check, runtime, got, case.marks[step], {}) for step, got in marked]
        except RunFailed as reason:
            check.status, check.detail = reason.status, f"the model {reason}"
            return
        self._pool(scored, (), by_noise_alone=stream.length < case.stream.length)
        outputs = ([scores[name].comparison for scores in scored] for name in scored[0])
        self._conclude(check, case, [min(each, key=_quality) for each in outputs])

    def _affordable(self, stream: state.Stream, runtime: Runtime) -> tuple[state.Stream, state.Run]:
        """A long stream runs in this process, once it has begun well in the runtime's own. If it cannot, it is cut."""
        if (
            stream.length >= state.USUAL_STEPS
            and isinstance(runtime, Interpreter)
            and not self._cases.reference.has_loop
        ):
            next(stream.play(runtime.run))
            if run := runtime.in_process():
                return stream, run
        is_first = runtime.name == self.checks[0].runtime
        length = stream.length if is_first else state.STEPS if runtime.most_samples else state.USUAL_STEPS
        return dataclasses.replace(stream, length=min(stream.length, length)), runtime.run

    def _started(self, case: Case, runtime: Runtime) -> Check | None:
        """None after a hang, since each further run would take as long."""
        if any(check.status == "hang" and check.runtime == runtime.name for check, _ in self._ran[-1:]):
            return None
        self._ran.append((check := new_check(self._cases, case, runtime), case))
        check.decisive &= runtime.keeps_infinity or case.is_finite
        return check

    def _scores(
        self, check: Check, runtime: Runtime, got: state.Arrays, wants: state.Arrays, labels: Mapping[str, Array]
    ) -> Scores:
        finite_only = not runtime.keeps_infinity or not (self._options.numerics == "strict" or check.origin == "user")
        scores = {}
        for name in (port.name for port in self._cases.entry.outputs if port.name in wants):
            comparison = self._scorer.judge(name, got[name], wants[name], finite_only=finite_only)
            scores[name] = self._scorer.score(name, got[name], wants[name], labels.get(name), comparison)
        return scores

    def _pool(self, scored: Sequence[Scores], unseen: Sequence[int], by_noise_alone: bool) -> None:
        for name in {name for scores in scored for name in scores}:
            among = [i for i, scores in enumerate(scored) if name in scores]
            scores = [scored[i][name] for i in among]
            for output in (x.comparison for x in scores if by_noise_alone):
                output.top1 = output.min_top1 = output.kl = output.max_kl = None
            self._scorer.pool(scores, [n for n, i in enumerate(among) if i in unseen], self._scales.get(name))

    def _conclude(self, check: Check, case: Case, outputs: list[Comparison]) -> None:
        check.outputs = outputs
        if mismatched := [x for x in outputs if x.mismatch]:
            check.status, check.detail = "fail", messages.difference(mismatched)
        elif wrong := next((x for x in outputs if not x.passed), None):
            check.status, check.detail = "fail", f"{wrong.name} {shortfall(wrong)}"
        elif not any(x.elements for x in outputs) and not case.is_empty(self._cases.entry):
            check.status, check.detail = "inconclusive", messages.NOTHING_FINITE

    def worst_failure(self, _: Sequence[Runtime]) -> tuple[Check, Case, Culprit | None] | None:
        """The worst failure on a sample, or else on a probe."""
        failures = [(check, case) for check, case in self._ran if check.failed and check.decisive]
        if not failures:
            return None
        check, case = min(
            failures,
            key=lambda x: (x[0].origin == "probe", min(map(_quality, x[0].outputs), default=(False, -math.inf))),
        )
        wrong = [x for x in check.outputs if not x.passed]
        is_noise = wrong and not any(x.mismatch for x in wrong)
        return check, case, self._explain(case, wrong[0]) if is_noise else None

    def _explain(self, case: Case, output: Comparison) -> Culprit:
        """Says what no option would change. A conversion adds the options that it has tried."""
        if case.sample.origin == "probe" and not case.is_finite:
            return Culprit(cause="non_finite", remedy=_LOSES_NAN, output=output.name)
        if (channels := output.channels) and channels.below_scale and channels.snr < channels.min_snr:
            remedy = (
                f"An integer tensor has one scale, and that of {output.name}, {self._scales[output.name]:.3g}, is too "
                "coarse for them. Return two outputs, with these channels in one of their own."
            )
            return Culprit(cause="quantization", remedy=remedy, output=output.name)
        worst = self._losses[0] if self._losses else None
        lead = f"The layer that loses most is {worst.op} at {worst.source}, with {worst.snr:g} dB. " if worst else ""
        if self._is_foreign:  # no option of a verification changes the model
            lead = (
                "Make sure that the model was made from this artifact, with the same weights. If it was, its "
                "quantization loses this much: convert it again with more precision. "
            )
        elif case.sample.origin == "probe":
            lead += "Send samples of this size too, or exclude it with a constraint or `dims`. "
        elif case.sample.origin != "user":
            lead += "These inputs are generated, so send samples that are typical of the model's use. "
        missed = shortfall(output)
        limit = next((f"raise `{x}`" for x in ("max_kl", "max_accuracy_drop") if x in missed), None)
        limit = limit or f"lower `{'min_snr' if 'min_snr' in missed else 'min_top1'}`"
        return Culprit(
            cause="quantization",
            remedy=f"{lead}If that is close enough, {limit}.",
            output=output.name,
            op=worst and worst.op,
            source=worst and worst.source,
        )


def _quality(output: Comparison) -> tuple[bool, float]:
    return output.passed, math.inf if output.snr is None else output.snr


def has_int4(options: Options, report: Report) -> bool:
    """Old runtimes lack it."""
    return options.quantize == "int4_weights" or bool(
        report.quantization and "int4" in report.quantization.weight_bytes
    )


def passed(checks: Sequence[Check], summary: str) -> str:
    """The summary of a passing quantized model, or the float model's `summary` if no noise was measured."""
    outputs = [output for check in checks if check.decisive for output in check.outputs]
    snr, least = min(((x.snr, x.min_snr) for x in outputs if x.snr is not None), default=(math.nan, None))
    top1 = min((x.top1 for x in outputs if x.top1 is not None), default=None)
    facts = [] if least is None else [f"a signal-to-noise ratio of {snr:g} dB ({least:g} needed)"]
    facts += [] if top1 is None else [f"{top1:.1%} of JAX's top choices"]
    facts += [f"a KL divergence of {max(kl):.3g}"] if (kl := [x.kl for x in outputs if x.kl is not None]) else []
    summary = f"At its worst, the quantized model keeps {' and '.join(facts)}." if facts else summary
    accuracy = max((x.accuracy for x in outputs if x.accuracy), key=lambda x: x.drop, default=None)
    return f"{summary} It has {accuracy}." if accuracy else summary
