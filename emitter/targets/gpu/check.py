"""What the parity check adds on the GPU accelerator: how much of the model it took, and what float16 does to it."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.fidelity import Fidelity, shortfall
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.parity.tracing import batches, tensors_of
from jax2tflite.emitter.parity.trial import new_check
from jax2tflite.emitter.runtimes import Interpreter, RunFailed, Runtime, bind
from jax2tflite.emitter.targets.gpu import limits
from jax2tflite.emitter.targets.gpu.runtime import Accelerator, why_none_ran
from jax2tflite.emitter.tflite import ModelFile, operators, size_of, type_of
from jax2tflite.schemas import Check, Gpu, Obstacle, Report

LARGEST_HALF = 65504
_LEAST_SNR = 30.0
_MOST_OVERFLOWS = 5


def runtimes(model: ModelFile, path: Path, parity: Session, report: Report) -> list[Runtime]:
    """The accelerator in float32, if it finds a driver. Starts the report's `gpu` section."""
    gpu = Accelerator.of(model, path, parity.limits.run_seconds, with_cpu=any(limits.misfits(model)))
    parity.callback(gpu.worker.close)
    left, count = gpu.load(), len(operators(model))
    report.gpu = Gpu(ops=count, adapter=gpu.adapter or None, delegated_ops=count - left if gpu.adapter else None)
    why_not = why_none_ran(gpu.breakdown)
    report.notes.append(f"The GPU accelerator took {count - left} of {count} ops." if gpu.adapter else why_not)
    return [gpu] if gpu.adapter else []


def measure_float16(report: Report, runtimes: Sequence[Runtime], cpu: Interpreter, parity: Session) -> None:
    """Float16 does not change the verdict, since an app can ask for float32."""
    signatures, options = parity.cases(), parity.options
    if not report.gpu or report.verdict != "pass":
        return
    if not (gpu := next((each.in_float16() for each in runtimes if isinstance(each, Accelerator)), None)):
        report.summary += " No GPU ran it."
        return
    report.runtimes[gpu.name] = gpu.description
    judge = Fidelity(min(_LEAST_SNR, math.inf if options.quantize == "none" else Fidelity.of(options).min_snr), 0.5)
    tried = [(x, case, _checked(gpu, x, case, judge)) for x in signatures for case in x.ordinary[: gpu.most_samples]]
    report.checks += [check for _, _, check in tried]
    report.gpu.float16_snr = min((x.snr for *_, each in tried for x in each.outputs if x.snr is not None), default=None)
    if failure := next((each for each in tried if each[2].failed), None):
        cases, case, check = failure
        with contextlib.suppress(RunFailed):
            report.gpu.float16_overflows = likeliest(overflows(gpu.model, cpu, cases.entry, case.sample.inputs))
        cause = "".join(f" {each}" for each in report.gpu.float16_overflows[:1]) or " No overflow was found."
        report.notes.append(
            f"In float16, the accelerator's default, {check.detail} on {check.sample}.{cause} "
            "Have the app ask for float32, or keep the numbers smaller."
        )


def _checked(gpu: Accelerator, cases: Cases, case: Case, judge: Fidelity) -> Check:
    check = new_check(cases, case, gpu)
    try:
        got = gpu.run(cases.entry, case.sample.inputs)
    except RunFailed as reason:
        return check.model_copy(update={"status": reason.status, "detail": f"the model {reason}"})
    check.outputs = [judge(name, got[name], want, finite_only=True) for name, want in case.want.items()]
    if wrong := next((x for x in check.outputs if not x.passed), None):
        ratio = f"has a signal-to-noise ratio of {wrong.snr:g} dB" if shortfall(wrong) and wrong.snr else "differs"
        check.status, check.detail = "fail", f"{wrong.name} {ratio}"
    return check


def overflows(model: ModelFile, cpu: Interpreter, entry: Entry, inputs: Mapping[str, Array]) -> list[Obstacle]:
    """The ops at which the numbers, as the CPU computes them, first leave float16's range."""
    binding = bind(cpu.model, entry)
    main = [op for op in operators(model) if op.subgraph == binding.subgraph]
    peaks = {index: _peak(inputs[name]) for name, index in binding.inputs.items()}
    floats = (op for op in main if type_of(op.outputs[0]) == "float32")
    for batch in batches({op.raw.outputs[0]: size_of(op.outputs[0]) for op in floats}):
        peaks |= zip(batch, map(_peak, tensors_of(cpu, binding, inputs, batch)))
    found = []
    for op in main:
        if all(peaks.get(i, 0) <= LARGEST_HALF or i in binding.inputs.values() for i in op.raw.inputs):
            count = size_of(op.inputs[0]) / size_of(op.outputs[0]) if op.name == "MEAN" else 1
            if (peak := peaks.get(op.raw.outputs[0], 0) * count) > LARGEST_HALF:
                what = "Its sum" if count > 1 else "It"
                reason = f"{what} reaches {peak:.3g}, and float16 ends at {LARGEST_HALF}."
                found.append(Obstacle(op=op.name, source=op.source, reason=reason))
    return found


def likeliest(found: Sequence[Obstacle]) -> list[Obstacle]:
    """A few of the overflows. A mask's huge number is mostly harmless, so it is named last."""
    return sorted(dict.fromkeys(found), key=lambda each: each.op.startswith("SELECT"))[:_MOST_OVERFLOWS]


def _peak(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0)) if x.dtype.kind == "f" else 0
