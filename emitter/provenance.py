"""The metadata entries of a model: where it came from, and the user's own.

The digests are of what the files mean, and not of their bytes: an artifact records the paths and lines of its source,
and a checkpoint may record when it was saved.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from jax2tflite.emitter.frontend.artifact import Artifact
from jax2tflite.emitter.frontend.entry import Entry, variables_of
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.pages import release
from jax2tflite.schemas import PROVENANCE_ENTRY, Options
from jax2tflite.schemas.options import GATE_OPTIONS

# These options affect only the checks. They are left out so that the same model has the same bytes.
_NOT_IN_THE_MODEL = {"parity", "rtol", "atol", "metadata", *GATE_OPTIONS}
_BUDGETS = {"min_snr", "min_top1", "max_kl", "max_accuracy_drop"}
"""Likewise, unless the quantizer searches for a model that meets them."""


class Provenance:
    """Hashes the weights on another core, while the conversion goes on."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        background = ThreadPoolExecutor(1)
        self._artifacts = {
            x.name: background.submit(_digest, x.artifact.weights.values(), _code_digest(x.artifact)) for x in entries
        }
        bound = {id(x): x for entry in entries for _, x in sorted(entry.bound.items())}
        bound |= {id(x): x.initial for x in variables_of(entries) if x.initial.any()}
        self._weights = background.submit(_digest, bound.values()) if bound else None
        background.shutdown(wait=False)

    def entries(self, options: Options, versions: Mapping[str, str]) -> dict[str, bytes]:
        is_searched = options.is_calibrated or options.quantize == "auto"
        omitted = _NOT_IN_THE_MODEL if is_searched else _NOT_IN_THE_MODEL | _BUDGETS
        record = {
            "version": 2,
            "artifacts": {name: digest.result() for name, digest in self._artifacts.items()},
            "weights": self._weights and self._weights.result(),
            "options": options.model_dump(exclude_none=True, exclude=omitted),
            "versions": dict(versions),
        }
        texts = {PROVENANCE_ENTRY: json.dumps(record), **options.metadata_entries}
        return {name: text.encode() for name, text in texts.items()}


def _code_digest(artifact: Artifact) -> bytes:
    """Of the module without its locations, and of the names, which the module keeps in its locations."""
    leaves = [(x.name, x.shape, x.jax_dtype) for x in (*artifact.arguments, *artifact.results)]
    digest = hashlib.sha256(repr((leaves, artifact.kept, artifact.platforms)).encode())
    artifact.module.operation.print(
        file=SimpleNamespace(write=digest.update), binary=True, enable_debug_info=False, assume_verified=True
    )
    return digest.digest()


def _digest(arrays: Iterable[Array], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for array in arrays:
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        release(array)
    return digest.hexdigest()
