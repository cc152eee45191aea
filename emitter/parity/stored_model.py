"""Reads the structure of any .tflite, and leaves its weights on the disk."""

from __future__ import annotations

import dataclasses
import re
import shutil
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.backends.versions import BUILTIN_NAMES, oldest_runtime
from jax2tflite.emitter.entry import Entry
from jax2tflite.schemas.problem import InvalidModel
from jax2tflite.schemas.report import ModelFacts

_CORRUPTION = (struct.error, IndexError, KeyError, ValueError, TypeError, AttributeError)
_OUTPUTS_FIELD = 8
_FIRST_STABLEHLO_RUNTIME = "2.16.0"


@dataclasses.dataclass(frozen=True)
class Binding:
    """The tensors that hold a signature's inputs and outputs, by the artifact's names."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    by_name: bool = True


class Mismatch(Exception):
    """The model's inputs and outputs are not the artifact's."""


class StoredModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            if file.read(8)[4:] != b"TFL3":
                raise InvalidModel("The model is not a .tflite file. Give the artifact first, and then the model.")
        try:
            self._root = schema.Model.GetRootAs(memoryview(np.memmap(path, mode="r")))
            self._codes = [schema.OperatorCodeT.InitFromObj(x) for x in _listed(self._root, "OperatorCodes")]
            for code in self._codes:
                code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            self._subgraphs = _listed(self._root, "Subgraphs")
            self._signatures = [schema.SignatureDefT.InitFromObj(x) for x in _listed(self._root, "SignatureDefs")]
            self._names = [_name(code) for code in self._codes]
            self.facts = self._facts()
        except _CORRUPTION:
            raise _corrupted() from None

    def _facts(self) -> ModelFacts:
        ops = Counter(self._names[op.OpcodeIndex()] for graph in self._subgraphs for op in _listed(graph, "Operators"))
        releases = [oldest_runtime(code for code in self._codes if code.builtinCode in BUILTIN_NAMES)]
        releases += [_FIRST_STABLEHLO_RUNTIME for name in ops if name.startswith("STABLEHLO_")]
        return ModelFacts(
            size=self.path.stat().st_size, ops=dict(ops.most_common()), oldest_runtime=max(releases, key=_natural)
        )

    def unpacked(self) -> ModelFile:
        """The graphs of a file from elsewhere, in the form that our own have. A tensor has a buffer if it has data."""
        model = ModelFile()
        try:
            model.operator_codes = self._codes
            model.subgraphs = [schema.SubGraphT.InitFromObj(each) for each in self._subgraphs]
            filled = [bool(each.DataLength() or each.Size()) for each in _listed(self._root, "Buffers")]
            for subgraph in model.subgraphs:
                subgraph.operators = subgraph.operators or []
                for tensor in subgraph.tensors:
                    tensor.buffer *= filled[tensor.buffer]
                for each in (subgraph, *subgraph.operators):
                    each.inputs, each.outputs = ([] if x is None else x.tolist() for x in (each.inputs, each.outputs))
            if max([0, *(each.subgraphIndex for each in self._signatures)]) >= len(model.subgraphs):
                raise IndexError
        except _CORRUPTION:
            raise _corrupted() from None
        return model

    def bind(self, entry: Entry) -> Binding:
        """By the signature's names where they are the artifact's. Other converters have their own, so else in order."""
        named = [each for each in self._signatures if _text(each.signatureKey) == entry.name]
        signature = next(iter(named or self._signatures), None)
        subgraph = signature.subgraphIndex if signature else 0
        inputs, outputs = (
            {_text(each.name): each.tensorIndex for each in getattr(signature, side, None) or ()}
            for side in ("inputs", "outputs")
        )
        wanted_inputs, wanted_outputs = ([port.name for port in side] for side in (entry.inputs, entry.outputs))
        graph = self._subgraphs[subgraph]
        if graph.InputsLength() < len(wanted_inputs):  # some converters drop what the function does not use
            wanted_inputs = [port.name for port in entry.inputs if port.position in entry.artifact.kept]
        return Binding(
            subgraph,
            _matched("inputs", wanted_inputs, inputs, _indices(graph, "Inputs")),
            _matched("outputs", wanted_outputs, outputs, _indices(graph, "Outputs")),
            by_name=set(inputs) == set(wanted_inputs) and set(outputs) == set(wanted_outputs),
        )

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


def _corrupted() -> InvalidModel:
    return InvalidModel("The model is truncated or corrupted. Convert it again, and send it as binary.")


def _matched(side: str, wanted: Sequence[str], named: Mapping[str, int], in_order: Sequence[int]) -> dict[str, int]:
    if set(named) == set(wanted):
        return {name: named[name] for name in wanted}
    if len(in_order) != len(wanted):
        advice = " If it holds weights that the function takes as arguments, send those." if side == "inputs" else ""
        raise Mismatch(f"it has {len(in_order)} {side}, and the artifact has {len(wanted)}.{advice}".rstrip("."))
    if len(named) == len(wanted) and len({re.sub(r"_?\d+", "", name) for name in named}) == 1:
        in_order = [named[name] for name in sorted(named, key=_natural)]  # args_0, args_1: the converter reorders them
    return dict(zip(wanted, in_order))


def _natural(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _name(code: Any) -> str:
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        return _text(code.customCode)
    return BUILTIN_NAMES.get(code.builtinCode, f"BUILTIN_{code.builtinCode}")


def _listed(table: Any, field: str) -> list[Any]:
    count = getattr(table, f"{field}Length")()
    if count > len(table._tab.Bytes):
        raise ValueError(f"{count} {field}")
    return [getattr(table, field)(i) for i in range(count)]


def _indices(table: Any, field: str) -> list[int]:
    """Without the -1 that stands for an absent operand."""
    return [index for index in _listed(table, field) if index >= 0]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
