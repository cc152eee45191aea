"""The constants of a model: each is stored once, and computed only when it is written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import BinaryIO

import numpy as np

from emitter.ir.graph import Array, Value

Content = Value | Array

_CHUNK = 1 << 18


class Buffers:
    def __init__(self) -> None:
        self.contents: list[Content] = [np.zeros(0, np.uint8)]  # the schema reserves buffer 0 for "none"
        self._alike: dict[Hashable, list[int]] = defaultdict(list)

    def index(self, content: Content) -> int:
        if content.size == 0:
            return 0
        alike = self._alike[_fingerprint(content)]
        for index in alike:
            if self.contents[index] is content or _same_bytes(_array(self.contents[index]), _array(content)):
                return index
        alike.append(len(self.contents))
        self.contents.append(content)
        return alike[-1]


def size_in_bytes(content: Content) -> int:
    return int(content.size * content.dtype.itemsize)


def write(content: Content, file: BinaryIO) -> None:
    """A transposed weight is copied a few rows at a time, which spares both memory and the cache."""
    array = _array(content)
    if array.flags.c_contiguous:
        file.write(array.reshape(-1).view(np.uint8).data)
        return
    rows = max(1, _CHUNK * len(array) // array.size)
    for start in range(0, len(array), rows):
        file.write(np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8).data)


def _array(content: Content) -> Array:
    return content.data if isinstance(content, Value) else content


def _same_bytes(a: Array, b: Array) -> bool:
    word = f"V{a.itemsize}" if a.itemsize > 8 else f"u{a.itemsize}"
    return bool(np.array_equal(a.view(word), b.reshape(a.shape).view(word)))


def _fingerprint(content: Content) -> Hashable:
    """Equal for equal constants that were come by in the same way. It reads only a few elements."""
    if isinstance(content, Value) and (recipe := content.attrs.get("recipe")):
        return recipe.op, recipe.shape, recipe.dtype, *map(_fingerprint, recipe.inputs)
    array = _array(content)
    return array.dtype, array.size, array.flat[:: max(1, array.size // 61)].tobytes()
