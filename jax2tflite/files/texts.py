"""Reads a language model's samples, which are text."""

from collections.abc import Sequence
from pathlib import Path

from jax2tflite.schemas import InvalidSamples, LimitExceeded
from jax2tflite.schemas.problem import concerning

_MOST_BYTES = 8 << 20


def read_text_samples(paths: Sequence[Path]) -> str:
    """The files' texts, as the paragraphs of one."""
    if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
        raise LimitExceeded(f"The samples hold over {_MOST_BYTES} bytes of text. Some 100,000 are all that is used.")
    return "\n\n".join(_read(path, number) for number, path in enumerate(paths, 1))


def _read(path: Path, number: int) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        with concerning(path, name := f"Sample {number}"):
            raise InvalidSamples(f"{name} is not text in UTF-8. With format=litertlm, send a .txt saved as that.")
    return text.strip()
