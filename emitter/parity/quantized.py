"""The parity check of a quantized model, and the remedy to suggest when it fails."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from jax2tflite.emitter.parity.cases import Cases
from jax2tflite.emitter.parity.culprit import Failure
from jax2tflite.emitter.parity.fidelity import Fidelity, shortfall
from jax2tflite.emitter.parity.trial import Trial
from jax2tflite.emitter.runtimes import Runtime
from jax2tflite.schemas import Check, Culprit, Options, Report

_FINER = {
    "int4_weights": ("int8_weights",),
    "int8": ("int16x8", "int8_weights"),
    "int16x8": ("int8_weights",),
    "int8_weights": ("float16",),
}
_LOSES_NAN = (
    "The program tests for NaN, and integers have none, so a quantized op turns a missing value into a number. Replace "
    "NaN before the first layer, or keep the layers before the test in float with `quantize_skip`."
)


class QuantizedTrial(Trial):
    """Each sample must keep the signal-to-noise ratio. Top choices and divergence are means over the samples."""

    def __init__(self, cases: Cases, options: Options, report: Report) -> None:
        judge = Fidelity.of(options, cases.entry.outputs)
        super().__init__(cases, judge, self._explain, options.numerics == "strict")
        self._options, self._is_foreign = options, report.backend is None
        self._losses = report.quantization.losses if report.quantization else []
        self._held_out = report.quantization.held_out.get(cases.entry.name, []) if report.quantization else []

    def run(self, runtime: Runtime, *, probing: bool) -> None:
        """The only probe is for missing values. The others lie outside the ranges that the model was made for."""
        first = len(self.checks)
        super().run(runtime, probing=False)
        checks = [check for check in self.checks[first:] if check.outputs]
        if len(self.checks) - first < len(self._cases.ordinary):
            _by_noise_alone(checks)
        _pool(checks, self._held_out)
        for case in self._cases.probes if probing else ():
            if all(np.isfinite(x).all() for x in case.want.values()):  # the program has removed every NaN
                _by_noise_alone([check := self._check(case, runtime)])
                _pool([check], ())
        self._failures = [each for each in self._failures if each[0].failed]

    def _explain(self, failure: Failure, _: Runtime) -> Culprit:
        if failure.case.sample.origin == "probe":
            return Culprit(cause="non_finite", remedy=_LOSES_NAN, output=failure.comparison.name)
        layer = next((each for each in self._losses if each.layer), None)
        which = "it" if layer and layer is self._losses[0] else f"the {layer and layer.op} that loses most"
        ways = [f"leave {which} in float with quantize_skip={layer.layer}"] if layer else []
        if failure.case.sample.origin != "user":
            ways.append("send samples that are typical of its use")
        if self._options.quantize in ("int8_weights", "int4_weights") and self._options.instead("quantize", "auto"):
            ways.append("have quantize=auto find a precision for each layer")
        if finer := self._options.instead("quantize", *_FINER.get(self._options.quantize, ()), "none"):
            ways.append(f"use {finer}")
        missed = shortfall(failure.comparison)
        limit = (
            "lower `min_snr`" if "min_snr" in missed else "raise `max_kl`" if "max_kl" in missed else "lower `min_top1`"
        )
        ways.append(f"{limit} if that is close enough")
        if self._is_foreign:  # no option of a verification changes the model
            remedy = (
                "Make sure that the model was made from this artifact, with the same weights. If it was, its "
                f"quantization loses this much: convert it again with more precision, or {ways[-1]}."
            )
            return Culprit(cause="quantization", remedy=remedy, output=failure.comparison.name)
        worst = self._losses[0] if self._losses else None
        lead = f"The layer that loses most is {worst.op} at {worst.source}, with {worst.snr:g} dB. " if worst else ""
        return Culprit(
            cause="quantization",
            remedy=f"{lead}You can {', '.join(ways[:-1])}, or {ways[-1]}.",
            output=failure.comparison.name,
            op=worst and worst.op,
            source=worst and worst.source,
        )


def has_int4(options: Options, report: Report) -> bool:
    """Old runtimes lack it."""
    return options.quantize == "int4_weights" or bool(
        report.quantization and "int4" in report.quantization.weight_bytes
    )


def _by_noise_alone(checks: Sequence[Check]) -> None:
    """For checks that are too few to count top choices in."""
    for output in (output for check in checks for output in check.outputs if not output.mismatch):
        output.top1 = output.min_top1 = output.kl = output.max_kl = None
        output.passed = not shortfall(output)


def _pool(checks: Sequence[Check], held_out: Sequence[str]) -> None:
    """Averages each measure over all samples and over the held-out ones, and keeps the worse mean."""
    for measure, worse in (("top1", min), ("kl", max)):
        every, unseen = defaultdict(list), defaultdict[str, list[float]](list)
        scored = [(check, x) for check in checks for x in check.outputs if getattr(x, measure) is not None]
        for check, output in scored:
            every[output.name].append(getattr(output, measure))
            unseen[output.name] += every[output.name][-1:] if check.sample in held_out else []
        means = {name: worse(fmean(each), fmean(unseen[name] or each)) for name, each in every.items()}
        for _, output in scored:
            setattr(output, measure, float(f"{means[output.name]:.6g}"))
            output.passed = not shortfall(output)
    for check in checks:
        if check.status in ("pass", "fail") and not any(output.mismatch for output in check.outputs):
            wrong = [f"{output.name} {shortfall(output)}" for output in check.outputs if not output.passed]
            check.status, check.detail = ("fail", wrong[0]) if wrong else ("pass", "")


def passed(checks: Sequence[Check], summary: str) -> str:
    """The summary of a passing quantized model, or the float model's `summary` if no noise was measured."""
    outputs = [output for check in checks if check.decisive for output in check.outputs]
    snr, least = min(((x.snr, x.min_snr) for x in outputs if x.snr is not None), default=(math.nan, None))
    top1 = min((x.top1 for x in outputs if x.top1 is not None), default=None)
    facts = [] if least is None else [f"a signal-to-noise ratio of {snr:g} dB ({least:g} needed)"]
    facts += [] if top1 is None else [f"{top1:.1%} of JAX's top choices"]
    facts += [f"a KL divergence of {max(kl):.3g}"] if (kl := [x.kl for x in outputs if x.kl is not None]) else []
    return f"At its worst, the quantized model keeps {' and '.join(facts)}." if facts else summary
