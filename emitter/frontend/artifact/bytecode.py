"""Takes the weights out of StableHLO bytecode, so that they stay in the file and MLIR parses only the graph.

MLIR would copy each weight twice, and lends no view of a bfloat16 one. So a large tensor is replaced by a splat of a
marker: an element that no other splat of the module has. The layout is that of MLIR's "Bytecode Format", and the codes
are those of VHLO, which never change.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax2tflite.emitter.ir import SMALL, Array
from jax2tflite.files.file_types import MAGIC

_NEWEST_VERSION = 6
_ENTRIES, _ENTRY_SIZES, _IS_ALIGNED = 2, 3, 0x80
_TENSOR_ATTRIBUTE, _TENSOR_TYPE = 15, 20
# Once or repeated, these are ordinary numbers in every float type, so they come back from MLIR's text unchanged.
_MARKERS = range(0x0400, 0x7B00)
_WIDTHS = (2, 4)  # one byte has too few markers


def split(code: Array) -> tuple[bytes, dict[bytes, Array]]:
    """The code with markers, and each weight's bytes, as a view of the file, by its marker.

    Bytecode in an unknown form is returned whole, for MLIR to parse or reject.
    """
    try:
        return _split(code)
    except (ValueError, IndexError, KeyError):
        return code.tobytes(), {}


class _Reader:
    def __init__(self, data: Array, at: int = 0) -> None:
        self.data, self.at = data, at

    @property
    def has_more(self) -> bool:
        return self.at < self.data.size

    def take(self, size: int) -> Array:
        if self.at + size > self.data.size:
            raise ValueError("past the end")
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self) -> int:
        """The zeros at the low end of the first byte count the bytes that follow."""
        first = int(self.data[self.at])
        size = (first & -first).bit_length() or 9
        return int.from_bytes(self.take(size).tobytes(), "little") >> min(size, 8)


def _encoded(*numbers: int) -> bytes:
    sizes = (max(1, -(-number.bit_length() // 7)) for number in numbers)
    return b"".join(((2 * number + 1) << size - 1).to_bytes(size, "little") for number, size in zip(numbers, sizes))


class _Entry(NamedTuple):
    data: Array
    is_binary: int


def _split(code: Array) -> tuple[bytes, dict[bytes, Array]]:
    file = _Reader(code, len(MAGIC))
    if file.number() > _NEWEST_VERSION:
        raise ValueError("a newer layout")
    file.take(code[file.at : file.at + 1024].tobytes().index(0) + 1)  # the producer's name
    head, sections = code[: file.at].tobytes(), {}
    while file.has_more:
        if (kind := int(file.take(1)[0])) & _IS_ALIGNED or kind in sections:
            raise ValueError("a section that cannot move")
        sections[kind] = file.take(file.number())

    # Attributes and then types, in runs of one dialect.
    sizes, data = _Reader(sections[_ENTRY_SIZES]), _Reader(sections[_ENTRIES])
    counts, runs, entries = (sizes.number(), sizes.number()), [], list[_Entry]()
    while sizes.has_more:
        dialect, count = sizes.number(), sizes.number()
        runs.append((dialect, range(len(entries), len(entries) + count)))
        for _ in range(count):
            size, is_binary = divmod(sizes.number(), 2)
            entries.append(_Entry(data.take(size), is_binary))

    replaced, weights = _marked(entries[: counts[0]], entries[counts[0] :])
    parts = [replaced.get(i) or entry.data.tobytes() for i, entry in enumerate(entries)]
    table = (
        _encoded(dialect, len(run), *(2 * len(parts[i]) + entries[i].is_binary for i in run)) for dialect, run in runs
    )
    new = {_ENTRIES: b"".join(parts), _ENTRY_SIZES: _encoded(*counts) + b"".join(table)}
    contents = {kind: new[kind] if kind in new else section.tobytes() for kind, section in sections.items()}
    return head + b"".join(bytes([kind]) + _encoded(len(x)) + x for kind, x in contents.items()), weights


def _marked(attributes: list[_Entry], types: list[_Entry]) -> tuple[dict[int, bytes], dict[bytes, Array]]:
    """The splat for each weight's place among the attributes, and the weights by marker."""
    tensors = list(_tensors(attributes))
    taken = {elements[:2].tobytes() for _, _, elements in tensors if elements.size <= SMALL}
    markers = (each for number in _MARKERS if (each := number.to_bytes(2, "little")) not in taken)
    replaced, weights = {}, {}
    for place, kind, elements in (each for each in tensors if each[2].size > SMALL):
        count = _element_count(types[kind])
        width, rest = divmod(elements.size, count) if count > SMALL else (0, 0)
        if width in _WIDTHS and not rest and (marker := next(markers, b"") * (width // 2)):
            replaced[place], weights[marker] = _encoded(_TENSOR_ATTRIBUTE, kind, width) + marker, elements
    return replaced, weights


def _tensors(attributes: list[_Entry]) -> Iterator[tuple[int, int, Array]]:
    """Each tensor's index, its type's index, and its bytes. Other dialects use the same code for other layouts."""
    for place, (data, is_binary) in enumerate(attributes):
        if is_binary and data.size > 3 and (reader := _Reader(data)).number() == _TENSOR_ATTRIBUTE:
            kind, size = reader.number(), reader.number() if reader.has_more else 0
            if size == data.size - reader.at:
                yield place, kind, reader.take(size)


def _element_count(tensor_type: _Entry) -> int:
    reader = _Reader(tensor_type.data)
    if not tensor_type.is_binary or reader.number() != _TENSOR_TYPE:
        return 0
    return math.prod(reader.number() // 2 for _ in range(reader.number()))  # the low bit is the sign
