"""Identifies a .tflite, and a file that was sent as an artifact and is not one."""

import re
from pathlib import Path

from jax2tflite.schemas import InvalidArtifact

MAGIC = b"ML\xefR"
"""The start of MLIR bytecode."""

_REMEDY = "Send the bytes of `jax.export.export(jax.jit(f))(*args).serialize()`."
_LOOKALIKES = {
    rb"\Z": "The artifact is empty. With curl, name the file after an @: --data-binary @model.jaxexport.",
    rb"version https://git-lfs": "This is a Git LFS pointer, not the artifact. Run `git lfs pull` and send it again.",
    rb"....TFL3": f"This is already a .tflite model. {_REMEDY}",
    rb"ML\xefR": f"This is bare StableHLO bytecode, which lacks the arguments' names and shapes. {_REMEDY}",
    rb"(\xef\xbb\xbf)?\s*(module\b|#loc|func\.func|\"builtin\.module)": f"This is StableHLO text. {_REMEDY}",
    rb"\x80[\x02-\x05][^\x00]": f"This is a pickle, which is never loaded. {_REMEDY}",
    rb"PK\x03\x04": f"This is a zip or .npz archive. Unpack it, or send it as samples or weights. {_REMEDY}",
    rb"\x1f\x8b\x08": "The file is gzip-compressed. Unpack it and send the artifact itself.",
    rb"bytearray\(b|b['\"]": "This is Python's printed form of the artifact. Write it to a file opened with 'wb'.",
    rb"[^\x00]{1,200}\.jaxexport\s*\Z": "This is a file's name, not its content. With curl, put an @ before the name.",
}


def check_start(path: Path) -> None:
    """Refuses a file whose first bytes show it to be of another type."""
    start = _start(path)
    for pattern, message in _LOOKALIKES.items():
        if re.match(pattern, start, re.DOTALL):
            raise InvalidArtifact(message)


def is_tflite(path: Path) -> bool:
    return _start(path)[4:8] == b"TFL3"


def not_an_artifact(path: Path) -> InvalidArtifact:
    """The refusal for a file that did not parse."""
    start = _start(path)
    is_binary = not re.fullmatch(rb"[^\x00-\x08\x0e-\x1f]*", start)
    if is_binary and b"\r" not in start and b"\n" not in start and (b"\0" not in start or MAGIC in start):
        return InvalidArtifact(
            "The artifact has lost its line-break bytes, or all after its first zero byte, as `curl -d` makes it do. "
            "Use `curl --data-binary @model.jaxexport`."
        )
    if MAGIC in start or start[2:4] == b"\0\0":
        return InvalidArtifact("The artifact is truncated or corrupted. Export it again, and send it as binary.")
    return InvalidArtifact(f"This is not a jax.export artifact. {_REMEDY}")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)
