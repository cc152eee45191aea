"""How each value of the option `format` is labelled as a file."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jax2tflite.schemas import declarations


class Format(NamedTuple):
    media_type: str
    extension: str


FORMATS = {name: Format(each.media_type, each.extension) for name, each in declarations.FORMATS.items()}


def download_name(artifacts: Sequence[str], extension: str) -> str:
    """What a result is called, after the files of its artifacts."""
    return ("-".join(PurePosixPath(name).stem for name in artifacts)[:100] or "model") + extension
