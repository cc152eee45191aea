"""The parity check of a language model: on text, first through its signatures, and then in LiteRT-LM itself."""

import gc
from pathlib import Path

from jax2tflite.emitter.formats.litertlm import engine, gpu_check, logits
from jax2tflite.emitter.formats.litertlm.examination import Examination
from jax2tflite.emitter.ir.pages import trim_heap
from jax2tflite.emitter.parity import messages
from jax2tflite.emitter.parity.reference import NotRunnable, TimedOut
from jax2tflite.emitter.runtimes import RuntimeMissing
from jax2tflite.emitter.targets.gpu import runtime as accelerator

_MORE_TIME = "Raise JAX2TFLITE_LIMIT_RUN_SECONDS"


def check(exam: Examination, model: Path, bundle: Path) -> None:
    """Fills in the verdict. The runtimes run in sequence, so only one has the weights in memory."""
    report = exam.report
    try:
        want = logits.in_jax(exam)
        gc.collect()  # XLA's copy of the weights
        trim_heap()
        got = logits.through_signatures(exam, model, want)
        if got is not None:
            engine.check(exam, bundle, want, got)
            if exam.options.is_for_a_gpu and not any(check.failed for check in report.checks):
                gpu_check.check(exam, bundle, want, got)
    except gpu_check.NoDriver:
        report.notes.append(accelerator.NO_DRIVER)
    except gpu_check.Untried as reason:
        report.verdict, report.summary = "unverified", f"It passes the checks on the CPU. {reason}"
        return
    except (NotRunnable, RuntimeMissing) as reason:
        remedy = _MORE_TIME if isinstance(reason, TimedOut) else "Export the function for the CPU"
        remedy = reason.remedy if isinstance(reason, RuntimeMissing) else remedy
        report.verdict, report.summary = "unverified", messages.could_not_run(reason, remedy)
        return
    if failed := next((check for check in report.checks if check.failed and check.decisive), None):
        remedy = f" {report.culprit.remedy}" if report.culprit else ""
        if failed.status == "hang":
            remedy = f" {_MORE_TIME} if the model is large, or the machine is busy."
        report.verdict = "fail"
        report.summary = f"In {report.runtimes[failed.runtime]}, {failed.detail}.{remedy}"
        return
    facts, report.verdict = exam.facts, "pass"
    report.summary = (
        f"On {facts.tokens} tokens of text, the model has a KL divergence of {facts.kl:.3g} from JAX, and the "
        f"same first choice in {facts.top1:.1%}. The perplexity is {facts.perplexity[engine.ENGINE]:g} in LiteRT-LM, "
        f"and {facts.perplexity['jax']:g} in JAX."
    )
    if report.gpu:
        report.summary += " It passes on the GPU too." if report.gpu.adapter else " No GPU ran it."
