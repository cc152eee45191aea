"""The metadata entries of a model: where it came from, and the user's own."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax2tflite.files import digests
from jax2tflite.schemas import PROVENANCE_ENTRY, Options

# These options affect only the check. They are left out so that the same model has the same bytes.
_NOT_IN_THE_MODEL = {"parity", "rtol", "atol", "min_snr", "min_top1", "max_kl", "metadata"}


class Provenance:
    """Hashes the files on another core, while the conversion goes on."""

    def __init__(self, artifacts: Mapping[str, Path], weights: Sequence[Path]) -> None:
        background = ThreadPoolExecutor(1)
        self._artifacts = {name: background.submit(digests.of_a_file, path) for name, path in artifacts.items()}
        self._weights = background.submit(digests.of_a_checkpoint, weights) if weights else None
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
