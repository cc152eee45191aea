"""Reads the structure of any .tflite, and leaves its weights on the disk."""

import contextlib
import re
import shutil
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.tflite.kernels import BUILTIN_NAMES, oldest_runtime, release_of
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import text_of, type_of
from jax2tflite.emitter.tflite.uses import as_lists
from jax2tflite.files.file_types import is_tflite
from jax2tflite.schemas import InvalidModel, ModelFacts

_OUTPUTS_FIELD = 8
_WITH_SIGNATURES = "2.7.0"
"""The first release that can call any of a model's signatures by name."""
_LONGEST_ENTRY = 1 << 16


class StoredModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not is_tflite(path):
            raise InvalidModel("The model is not a .tflite file. Give the artifact first, and then the model.")
        with _refusing_corruption():
            self._root = schema.Model.GetRootAs(memoryview(np.memmap(path, mode="r")))
            self._codes = [schema.OperatorCodeT.InitFromObj(x) for x in _listed(self._root, "OperatorCodes")]
            for code in self._codes:
                code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            self._subgraphs = _listed(self._root, "Subgraphs")
            self._signatures = [schema.SignatureDefT.InitFromObj(x) for x in _listed(self._root, "SignatureDefs")]
            names = [_name(code) for code in self._codes]
            ops = Counter(names[op.OpcodeIndex()] for graph in self._subgraphs for op in _listed(graph, "Operators"))
            oldest = max(oldest_runtime(self._codes), _WITH_SIGNATURES if self._signatures else "0", key=release_of)
            self.facts = ModelFacts(size=path.stat().st_size, ops=dict(ops.most_common()), oldest_runtime=oldest)

    def unpacked(self) -> ModelFile:
        """The graphs of a file from elsewhere, in the form that our own have. A tensor has a buffer if it has data."""
        model = ModelFile()
        with _refusing_corruption():
            model.operator_codes = self._codes
            model.subgraphs = [schema.SubGraphT.InitFromObj(each) for each in self._subgraphs]
            filled = [bool(each.DataLength() or each.Size()) for each in _listed(self._root, "Buffers")]
            for subgraph in model.subgraphs:
                as_lists(subgraph)
                for tensor in subgraph.tensors:
                    tensor.buffer *= filled[tensor.buffer]
            for key in self.signature_keys:
                position, sides = self.ports(key)
                for index in (index for named, in_order in sides for index in (*named.values(), *in_order)):
                    type_of(model.subgraphs[position].tensors[index])  # raises if there is no such tensor or type
        return model

    @property
    def signature_keys(self) -> list[str]:
        """A model without signatures has one, with an empty key: its first subgraph."""
        return [text_of(each.signatureKey) for each in self._signatures] or [""]

    def ops_newer_than(self, release: str) -> list[str]:
        """Each op that this release lacks, with the release that it needs."""
        needs = {_name(code): oldest_runtime([code]).removesuffix(".0") for code in self._codes}
        return [f"{name} ({since})" for name, since in needs.items() if release_of(since) > release_of(release)]

    def text_metadata(self) -> dict[str, str]:
        with _refusing_corruption():
            entries = {text_of(x.Name()): self.buffer(x.Buffer()) for x in _listed(self._root, "Metadata")}
        texts = {name: text_of(x.tobytes().rstrip(b"\0")) for name, x in entries.items() if x.size <= _LONGEST_ENTRY}
        return {name: text for name, text in texts.items() if not re.search("[\0-\x08\ufffd]", text)}

    def _signature(self, key: str) -> Any:
        named = [each for each in self._signatures if text_of(each.signatureKey) == key]
        return next(iter(named or self._signatures), None)

    def key_for(self, key: str) -> str:
        """The key of the signature that `ports` reads. Empty if the model has none."""
        return text_of(getattr(self._signature(key), "signatureKey", None))

    def ports(self, key: str) -> tuple[int, list[tuple[dict[str, int], list[int]]]]:
        """The subgraph of that signature, or else of the first; its inputs and outputs, by name and in order."""
        signature = self._signature(key)
        subgraph = signature.subgraphIndex if signature else 0
        sides = (getattr(signature, side, None) or () for side in ("inputs", "outputs"))
        by_name = ({text_of(each.name): each.tensorIndex for each in side} for side in sides)
        return subgraph, list(zip(by_name, (_indices(self._subgraphs[subgraph], x) for x in ("Inputs", "Outputs"))))

    def buffer(self, index: int) -> Array:
        """A view of its bytes, which lie after the flatbuffer in a large file."""
        stored = self._root.Buffers(index)
        if stored.DataLength():
            return np.asarray(stored.DataAsNumpy())
        return np.frombuffer(self._root._tab.Bytes[stored.Offset() : stored.Offset() + stored.Size()], np.uint8)

    def copy_with_outputs(self, subgraph: int, tensors: Sequence[int], path: Path) -> None:
        """A copy in which these tensors are outputs too, as only those outlive a run, or exist under a delegate."""
        shutil.copyfile(self.path, path)
        graph = self._subgraphs[subgraph]
        outputs = list(dict.fromkeys([*_indices(graph, "Outputs"), *tensors]))
        field, end = graph._tab.Pos + graph._tab.Offset(_OUTPUTS_FIELD), -(-self.facts.size // 4) * 4
        with path.open("r+b") as file:
            file.seek(end)
            file.write(struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))
            file.seek(field)
            file.write(struct.pack("<I", end - field))


@contextlib.contextmanager
def _refusing_corruption() -> Iterator[None]:
    try:
        yield
    except (struct.error, IndexError, KeyError, ValueError, TypeError, AttributeError):
        raise InvalidModel("The model is truncated or corrupted. Convert it again, and send it as binary.") from None


def _name(code: Any) -> str:
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        return text_of(code.customCode)
    return BUILTIN_NAMES.get(code.builtinCode, f"BUILTIN_{code.builtinCode}")


def _listed(table: Any, field: str) -> list[Any]:
    count = getattr(table, f"{field}Length")()
    if count > len(table._tab.Bytes):
        raise ValueError(f"{count} {field}")
    return [getattr(table, field)(i) for i in range(count)]


def _indices(table: Any, field: str) -> list[int]:
    """Without the -1 that stands for an absent operand."""
    return [index for index in _listed(table, field) if index >= 0]
