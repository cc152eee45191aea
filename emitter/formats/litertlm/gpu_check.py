"""Checks the bundle on LiteRT-LM's GPU back end, in float32 and in float16."""

from collections.abc import Mapping
from pathlib import Path

from jax2tflite.emitter.formats.litertlm.engine import ENGINE, ROUNDING, answer_of, score
from jax2tflite.emitter.formats.litertlm.examination import Examination
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import RunFailed, Worker
from jax2tflite.emitter.targets.gpu import runtime as accelerator
from jax2tflite.schemas import Gpu

_GPU_FLOAT32, _GPU_FLOAT16 = "litert_lm_gpu_float32", "litert_lm_gpu_float16"
_FLOAT16_ROUNDING = 0.05


class NoDriver(Exception):
    """The machine has no GPU driver."""


class Untried(Exception):
    """The driver failed or was too slow, which says nothing about the model."""


def check(exam: Examination, bundle: Path, want: Array, got: Array) -> None:
    """Float16 does not change the verdict, since the bundle asks for float32."""
    passages = exam.text.passages[: accelerator.most_samples(bundle)]
    assert exam.report.model
    exam.report.gpu = gpu = Gpu(ops=sum(exam.report.model.ops.values()))
    environment, description = accelerator.with_lavapipe(), "LiteRT-LM {} on the GPU in float"
    with exam.trying(_GPU_FLOAT32, "litert_lm", description + "32", environment) as (worker, check):
        model = {"model": str(bundle), "mode": "gpu"}
        _load(worker, model, gpu)
        detail = score(exam, _GPU_FLOAT32, worker, model, passages, want, got, ROUNDING)
        if not detail and exam.facts.question:  # only generation runs the GPU's sampler
            answer, on_cpu = answer_of(exam, worker, model), exam.facts.answers[ENGINE]
            if answer != on_cpu and exam.options.quantize == "none":  # the CPU rounds a quantized layer's input
                detail = f"the answer is {answer!r}, and on the CPU it is {on_cpu!r}"
        if detail:
            check.status, check.detail = "fail", detail
    if check.status == "inconclusive":
        raise Untried(f"On the GPU, {check.detail}. Check it on a machine with a GPU.")
    if check.failed:
        return
    with exam.trying(_GPU_FLOAT16, "litert_lm", description + "16", environment) as (worker, check):
        model, check.decisive = {"model": str(bundle), "mode": "gpu float16"}, False
        if detail := score(exam, _GPU_FLOAT16, worker, model, passages, want, got, _FLOAT16_ROUNDING):
            check.status, check.detail = "fail", detail
    outcome = f"In float16, {check.detail}." if check.failed else "It also passes in float16, if an app sets that."
    exam.report.notes.append(f"The bundle asks the GPU for float32. {outcome}")


def _load(worker: Worker, model: Mapping[str, str], gpu: Gpu) -> None:
    """LiteRT-LM loads a model only if the accelerator takes all of its ops."""
    try:
        worker.request(**model)
    except RunFailed as failure:
        gpu.adapter = accelerator.adapter_of(worker)
        if not gpu.adapter:
            breakdown = accelerator.breakdown_of(worker, failure)
            raise (Untried(accelerator.why_none_ran(breakdown)) if breakdown else NoDriver()) from None
        if failure.status == "hang" and worker.why_slow:
            raise RunFailed("inconclusive", f"{failure}, {worker.why_slow}") from None
        raise
    gpu.adapter, gpu.delegated_ops = accelerator.adapter_of(worker) or accelerator.UNNAMED, gpu.ops
