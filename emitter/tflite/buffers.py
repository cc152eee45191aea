"""The constants of a model: each is stored once, and computed only when it is written."""

import contextlib
import mmap
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from jax2tflite.emitter.ir.content import Content, as_array, fingerprint, same_elements

_CHUNK = 1 << 17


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


def release(view: object) -> None:
    """Drop the pages of the mapped file that this is a view of. They are read again if they are needed."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    if isinstance(view, mmap.mmap):
        with contextlib.suppress(AttributeError):  # Windows has no madvise
            view.madvise(mmap.MADV_DONTNEED)
