"""The SHA-256 digests of a user's files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from jax2tflite.files.roles import is_macos_metadata


def of_a_file(path: Path) -> str:
    """Not `file_digest`: after each of its small reads, a thread waits 5 ms for the compiler to let go of the GIL."""
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while chunk := file.read(1 << 24):
            digest.update(chunk)
    return digest.hexdigest()


def of_a_checkpoint(paths: Sequence[Path]) -> str:
    """The digest of several files is the hash of their sorted hashes."""
    files = [x for path in paths for x in (path.rglob("*") if path.is_dir() else [path]) if x.is_file()]
    hashes = sorted(of_a_file(x) for x in files if x in paths or not is_macos_metadata(Path(x.name)))
    return hashlib.sha256("".join(hashes).encode()).hexdigest() if hashes[1:] else hashes[0]
