"""A quantized model that was verified as if it were not."""

from jax2tflite.emitter.tflite import ModelFile, is_quantized
from jax2tflite.schemas import Culprit, Report


def explain_quantization(report: Report, model: ModelFile) -> None:
    """The search for a culprit takes a quantized model's noise for a wrong op, so its finding is replaced."""
    found = report.culprit
    if not found or found.cause not in ("wrong_op", "rounding", "unknown") or not _is_quantized(report, model):
        return
    remedy = (
        "The model is quantized, and was held to a float model's tolerance. "
        "Say how it was quantized with `quantize`, and it is judged by its noise."
    )
    report.summary = report.summary.removesuffix(found.remedy) + remedy
    report.culprit = Culprit(cause="quantization", remedy=remedy, output=found.output)


def _is_quantized(report: Report, model: ModelFile) -> bool:
    widens = report.model is not None and "DEQUANTIZE" in report.model.ops  # float16 weights have no scale
    return widens or any(is_quantized(tensor) for graph in model.subgraphs for tensor in graph.tensors)
