"""How each value of the option `format` is labelled as a file."""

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
}
