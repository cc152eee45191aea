"""Code that calls a signature, to paste into a program. It feeds zeros, in the example's shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from jax2tflite.reports.snippets import javascript, kotlin, python, swift
from jax2tflite.schemas.formats import FORMATS, download_name
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.signature import Signature

LANGUAGES = {"python": "Python", "kotlin": "Kotlin", "swift": "Swift", "javascript": "JavaScript"}

_WRITERS: dict[str, dict[str, Callable[[Signature, str], Iterable[str]]]] = {
    "tflite": {
        "python": python.litert,
        "kotlin": kotlin.litert,
        "swift": swift.litert,
        "javascript": javascript.litert,
    },
    "saved_model": {"python": python.saved_model},
    "graph_def": {"python": python.graph_def},
    "tfjs": {"javascript": javascript.tfjs},
}


def code(signature: Signature, format_name: str, model_file: str) -> dict[str, str]:
    """The snippet in each language whose runtime loads the format."""
    writers = _WRITERS.get(format_name, {})
    return {
        language: "".join(f"{line}\n" for line in write(signature, model_file)) for language, write in writers.items()
    }


def name_files(report: Report, artifacts: Sequence[str], model_file: str | None = None) -> None:
    """Record the artifacts' names in the report, and write the code that loads `model_file` (default: the download)."""
    report.artifacts = list(artifacts)
    format_name = report.options.get("format", "tflite")
    model_file = model_file or download_name(artifacts, FORMATS[format_name].extension)
    for signature in report.signatures if report.backend else ():
        signature.code = code(signature, format_name, model_file)
