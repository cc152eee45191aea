"""The trial of a quantized model, and what to tell its user when it fails."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from jax2tflite.emitter.parity.cases import Cases
from jax2tflite.emitter.parity.culprit import Failure
from jax2tflite.emitter.parity.fidelity import Fidelity, shortfall
from jax2tflite.emitter.parity.trial import Trial
from jax2tflite.emitter.runtimes import Runtime
from jax2tflite.schemas import Check, Culprit, LayerLoss, Options, Report

_FINER = {"int4_weights": "int8_weights", "int8": "int16x8", "int16x8": "int8_weights", "int8_weights": "float16"}


class QuantizedTrial(Trial):
    """Each sample must keep the signal-to-noise ratio. Top choices are counted over all samples together."""

    def __init__(self, cases: Cases, options: Options, report: Report) -> None:
        super().__init__(cases, Fidelity.of(options), self._explain, options.numerics == "strict")
        self._options = options
        self._losses = report.quantization.losses if report.quantization else []

    def run(self, runtime: Runtime, *, probing: bool) -> None:
        """Probes are left out, as they lie outside the ranges that the model was made for."""
        first = len(self.checks)
        super().run(runtime, probing=False)
        checks = [check for check in self.checks[first:] if check.outputs]
        if len(self.checks) - first < len(self._cases.ordinary):  # too few to count top choices in
            for output in (output for check in checks for output in check.outputs if not output.mismatch):
                output.top1 = output.min_top1 = None
                output.passed = not shortfall(output)
        _pool_top1(checks)
        self._failures = [each for each in self._failures if each[0].failed]

    def _explain(self, failure: Failure, _: Runtime) -> Culprit:
        ways = [_skip(self._losses)] if self._losses else []
        if failure.case.sample.origin != "user":
            ways.append("send samples that are typical of its use")
        ways.append(f"use quantize={_FINER.get(self._options.quantize, 'none')}")
        snr, least = failure.comparison.snr, failure.comparison.min_snr
        is_noisy = snr is not None and least is not None and snr < least
        ways.append(f"lower `{'min_snr' if is_noisy else 'min_top1'}` if that is close enough")
        worst = self._losses[0] if self._losses else None
        lead = f"The layer that loses most is {worst.op} at {worst.source}, with {worst.snr:g} dB. " if worst else ""
        return Culprit(
            cause="quantization",
            remedy=f"{lead}You can {', '.join(ways[:-1])}, or {ways[-1]}.",
            output=failure.comparison.name,
            op=worst and worst.op,
            source=worst and worst.source,
        )


def _skip(losses: Sequence[LayerLoss]) -> str:
    name = losses[0].source.name
    return f"leave it in float with quantize_skip={name}" if name else "leave layers in float with `quantize_skip`"


def _pool_top1(checks: Sequence[Check]) -> None:
    shares = defaultdict(list)
    for output in (output for check in checks for output in check.outputs if output.top1 is not None):
        shares[output.name].append(output.top1 or 0)
    for check in checks:
        for output in check.outputs:
            if output.top1 is not None:
                output.top1 = round(fmean(shares[output.name]), 6)
                output.passed = not shortfall(output)
        if check.status in ("pass", "fail") and not any(output.mismatch for output in check.outputs):
            wrong = [f"{output.name} {shortfall(output)}" for output in check.outputs if not output.passed]
            check.status, check.detail = ("fail", wrong[0]) if wrong else ("pass", "")


def passed(checks: Sequence[Check], summary: str) -> str:
    """In the place of the float model's `summary`, if there is anything to say of noise."""
    outputs = [output for check in checks if check.decisive for output in check.outputs]
    snr, least = min(((x.snr, x.min_snr) for x in outputs if x.snr is not None), default=(math.nan, None))
    top1 = min((x.top1 for x in outputs if x.top1 is not None), default=None)
    facts = [] if least is None else [f"a signal-to-noise ratio of {snr:g} dB ({least:g} needed)"]
    facts += [] if top1 is None else [f"{top1:.1%} of JAX's top choices"]
    return f"At its worst, the quantized model keeps {' and '.join(facts)}." if facts else summary
