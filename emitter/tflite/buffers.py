"""The constants of a model: each is stored once, and computed only when it is written."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.content import Content, as_array, fingerprint, same_elements
from jax2tflite.emitter.ir.pages import release

_CHUNK = 1 << 17
SPILLED_BYTES = 128 << 20


class Buffers:
    def __init__(self) -> None:
        self.contents: list[Content] = [np.zeros(0, np.uint8)]  # the schema reserves buffer 0 for "none"
        self._alike: dict[Hashable, list[int]] = defaultdict(list)

    def index(self, content: Content) -> int:
        if content.size == 0:
            return 0
        alike = self._alike[fingerprint(content)]
        for index in alike:
            if same_elements(self.contents[index], content):
                return index
        alike.append(len(self.contents))
        self.contents.append(content)
        return alike[-1]


def size_in_bytes(content: Content) -> int:
    return int(content.size * content.dtype.itemsize)


def write(content: Content, path: Path, offset: int) -> None:
    """A transposed weight is copied a few rows at a time, so that it is transposed within the CPU's cache."""
    array = np.atleast_1d(as_array(content))
    rows = _CHUNK * len(array) // array.size | 1  # a power of two would put a column's elements in one set of the cache
    parts = (
        [array] if array.flags.c_contiguous else (array[at : at + rows].copy("K") for at in range(0, len(array), rows))
    )
    with path.open("r+b") as file:
        file.seek(offset)
        for part in parts:
            file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    release(array)


class Spill(contextlib.ExitStack):
    """Moves arrays to one temporary file, if they will total over `SPILLED_BYTES`. Their views outlive the context."""

    def __init__(self, total_bytes: int) -> None:
        super().__init__()
        self._mapped: Array | None = None
        if total_bytes > SPILLED_BYTES:
            self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file.truncate(total_bytes)
            self._mapped = np.memmap(self._file, mode="r")
            self._file.seek(0)

    def stored(self, array: Array) -> Array:
        """Writes through the file, since a full disk would crash a write to the mapping."""
        if self._mapped is None:
            return array
        start = self._file.tell()
        self._file.write(np.ascontiguousarray(array).data)
        self._file.flush()
        return self._mapped[start : start + array.nbytes].view(array.dtype, np.ndarray).reshape(array.shape)
