"""How each value of the option `format` is labelled as a file."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple


class Format(NamedTuple):
    media_type: str
    extension: str


FORMATS = {
    "tflite": Format("application/octet-stream", ".tflite"),
    "saved_model": Format("application/zip", ".zip"),
    "graph_def": Format("application/octet-stream", ".pb"),
    "tfjs": Format("application/zip", ".zip"),
    "c_header": Format("text/x-c", ".h"),
    "litertlm": Format("application/octet-stream", ".litertlm"),
}


def download_name(artifacts: Sequence[str], extension: str) -> str:
    """What a result is called, after the files of its artifacts."""
    return ("-".join(PurePosixPath(name).stem for name in artifacts)[:100] or "model") + extension
