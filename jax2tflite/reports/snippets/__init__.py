"""Code that calls a signature, to paste into a program. It feeds zeros, in the example's shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from jax2tflite.reports.snippets import javascript, kotlin, python, swift
from jax2tflite.reports.snippets.common import Model
from jax2tflite.schemas.declarations import TARGETS
from jax2tflite.schemas.formats import FORMATS, download_name
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.signature import RESET, Signature

LANGUAGES = {"python": "Python", "kotlin": "Kotlin", "swift": "Swift", "javascript": "JavaScript"}

_WRITERS: dict[str, dict[str, Callable[[Signature, Model], Iterable[str]]]] = {
    "tflite": {
        "python": python.litert,
        "kotlin": kotlin.litert,
        "swift": swift.litert,
        "javascript": javascript.litert,
    },
    "saved_model": {"python": python.saved_model},
    "graph_def": {"python": python.graph_def},
    "onnx": {"python": python.onnx},
    "tfjs": {"javascript": javascript.tfjs},
}


def code(signature: Signature, report: Report, model_file: str) -> dict[str, str]:
    """The snippet in each language whose runtime loads the model's format and suits its target."""
    writers = _WRITERS.get(report.options.get("format", "tflite"), {})
    target = TARGETS[report.options.get("target", "portable")]
    model = Model(
        file=model_file,
        oldest_runtime=report.model.oldest_runtime if report.model else "0",
        suits_old_runtime=report.suits_old_runtime,
        on_gpu=target.needs_gpu,
        cpu_fallback=bool(report.options.get("cpu_fallback")),
        keeps_state=bool(report.state),
    )
    if model.keeps_state and signature.name == RESET:  # The other signatures' code calls it.
        return {}
    return {
        language: "".join(f"{line}\n" for line in writers[language](signature, model))
        for language in target.languages
        if language in writers
    }


def name_files(report: Report, artifacts: Sequence[str], model_file: str | None = None) -> None:
    """Record the artifacts' names in the report, and write the code that loads `model_file` (default: the download)."""
    report.artifacts = list(artifacts)
    if report.backend:  # A verified model keeps its own name, and gets no code.
        model_file = model_file or download_name(artifacts, FORMATS[report.options.get("format", "tflite")].extension)
        if report.model_file:
            report.model_file.name = model_file
        for signature in report.signatures:
            signature.code = code(signature, report, model_file)
