"""Standard TFLite metadata: a flatbuffer in a metadata entry, and a zip of the files that it names after the model.

The tables are those of MediaPipe's metadata_schema.fbs, version 1.5.0. Only the `mediapipe` package has generated code
for it, and that brings OpenCV and Matplotlib. So the few tables are declared here, and a test reads them with it.
"""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import flatbuffers
import numpy as np

from jax2tflite.emitter.tflite.model_file import ModelFile

Table = dict[int, Any]
"""A table's fields, by their position in the schema. A union takes two: its type, and its value."""

_FEATURE, _IMAGE, _AUDIO = (np.uint8(n) for n in (1, 2, 4))  # ContentProperties
_NORMALIZATION, _BERT_TOKENIZER = np.uint8(1), np.uint8(4)  # ProcessUnitOptions
_AXIS_LABELS, _VOCABULARY = np.uint8(2), np.uint8(5)  # AssociatedFileType
_RGB = np.uint8(1)
_PARSER_VERSION = "1.5.0"


def features(name: str, labels: str | None = None) -> Table:
    """A TensorMetadata. `labels` is the file that names the positions of its last axis."""
    return {0: name, 3: {0: _FEATURE, 1: {}}} | _labelled(labels)


def image(name: str, normalization: tuple[float, float] | None) -> Table:
    unit = normalization and {0: _NORMALIZATION, 1: dict(enumerate(np.array([x], "<f4") for x in normalization))}
    return {0: name, 3: {0: _IMAGE, 1: {0: _RGB}}} | ({4: [unit]} if unit else {})


def masks(name: str, labels: str | None) -> Table:
    """A segmenter's output. Its content is a grayscale image along the axes 1 and 2."""
    return {0: name, 3: {0: _IMAGE, 1: {0: np.uint8(2)}, 2: {0: np.uint32(1), 1: np.uint32(2)}}} | _labelled(labels)


def audio(name: str, sample_rate: int) -> Table:
    return {0: name, 3: {0: _AUDIO, 1: {0: np.uint32(sample_rate), 1: np.uint32(1)}}}


def _labelled(labels: str | None) -> Table:
    return {6: [{0: labels, 2: _AXIS_LABELS}]} if labels else {}


def no_activation() -> Table:
    """A segmenter's CustomMetadata, which says that its scores are used as they are."""
    return {0: "SEGMENTER_METADATA", 1: np.frombuffer(_flatbuffer({1: "1.0.0"}, b"V001"), np.uint8)}


def subgraph(
    inputs: Sequence[Table], outputs: Sequence[Table], vocabulary: str | None, custom: Sequence[Table]
) -> Table:
    tokenizer = {0: _BERT_TOKENIZER, 1: {0: [{0: vocabulary, 2: _VOCABULARY}]}}
    return {2: inputs, 3: outputs} | ({5: [tokenizer]} if vocabulary else {}) | ({9: custom} if custom else {})


def write(model: ModelFile, path: Path, name: str, described: Table, files: Mapping[str, Sequence[str]]) -> None:
    """Writes the model with this SubGraphMetadata, and with these files, each given as its lines."""
    model.metadata["TFLITE_METADATA"] = _flatbuffer({0: name, 3: [described], 7: _PARSER_VERSION}, b"M001")
    model.write(path)
    if not files:
        return
    with path.open("r+b") as file:
        file.seek(0, 2)
        with zipfile.ZipFile(file, "w") as archive:  # uncompressed, since MediaPipe reads the files in place
            for filename, lines in files.items():
                member = zipfile.ZipInfo(filename)
                member.create_system = 3  # as on Linux, so that every system writes the same bytes
                archive.writestr(member, "".join(f"{line}\n" for line in lines))


def _flatbuffer(root: Table, identifier: Literal[b"M001", b"V001"]) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_packed(builder, root), identifier)
    return bytes(builder.Output())


def _packed(builder: Any, x: Any) -> Any:
    """The offset of a string, a vector or a table."""
    if isinstance(x, str):
        return builder.CreateString(x)
    if isinstance(x, np.ndarray):
        return builder.CreateNumpyVector(x)
    if not isinstance(x, dict):
        offsets = [_packed(builder, each) for each in x]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    inner = {slot: _packed(builder, field) for slot, field in x.items() if not isinstance(field, np.integer)}
    builder.StartObject(max(x, default=-1) + 1)
    for slot, field in x.items():
        if slot in inner:
            builder.PrependUOffsetTRelativeSlot(slot, inner[slot], 0)
        else:
            (builder.PrependUint8Slot if field.itemsize == 1 else builder.PrependUint32Slot)(slot, int(field), 0)
    return builder.EndObject()
