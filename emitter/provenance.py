"""The metadata entries of a model: where it came from, and the user's own."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax2tflite.files.roles import is_macos_metadata
from jax2tflite.schemas import PROVENANCE_ENTRY, Options

# These options affect only the check. They are left out so that the same model has the same bytes.
_NOT_IN_THE_MODEL = {"parity", "rtol", "atol", "min_snr", "min_top1", "max_kl", "metadata"}


def _sha256(path: Path) -> str:
    """Not `file_digest`: after each of its small reads, a thread waits 5 ms for the compiler to let go of the GIL."""
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while chunk := file.read(1 << 24):
            digest.update(chunk)
    return digest.hexdigest()


def _of_a_checkpoint(paths: Sequence[Path]) -> str:
    """The digest of several files is the hash of their sorted hashes."""
    files = [x for path in paths for x in (path.rglob("*") if path.is_dir() else [path]) if x.is_file()]
    digests = sorted(_sha256(x) for x in files if x in paths or not is_macos_metadata(Path(x.name)))
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]


class Provenance:
    """Hashes the files on another core, while the conversion goes on."""

    def __init__(self, artifacts: Mapping[str, Path], weights: Sequence[Path]) -> None:
        background = ThreadPoolExecutor(1)
        self._artifacts = {name: background.submit(_sha256, path) for name, path in artifacts.items()}
        self._weights = background.submit(_of_a_checkpoint, weights) if weights else None
        background.shutdown(wait=False)

    def entries(self, options: Options, versions: Mapping[str, str]) -> dict[str, bytes]:
        record = {
            "version": 1,
            "artifacts": {name: digest.result() for name, digest in self._artifacts.items()},
            "weights": self._weights and self._weights.result(),
            "options": options.model_dump(exclude_none=True, exclude=_NOT_IN_THE_MODEL),
            "versions": dict(versions),
        }
        texts = {PROVENANCE_ENTRY: json.dumps(record), **options.metadata_entries}
        return {name: text.encode() for name, text in texts.items()}
