"""A .tflite under construction, and its serialization. Both back ends fill one."""

import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Value, dims
from jax2tflite.emitter.tflite import buffers
from jax2tflite.emitter.tflite.kernels import oldest_runtime

_ALIGNMENT = 64
LARGEST_FLATBUFFER = 2**31 - 1
_DATA_FIELD, _OFFSET_FIELD = 4, 6


class ModelFile:
    def __init__(self) -> None:
        self.subgraphs: list[Any] = []
        self.operator_codes: list[Any] = []
        self.signatures: list[Any] = []
        self.buffers = buffers.Buffers()
        self.metadata: dict[str, bytes] = {}
        self.values: dict[tuple[int, int], Value] = {}
        """What each (subgraph, tensor) holds, where that is known."""
        self._codes: dict[int, int] = {}

    def operator_code(self, builtin: int, version: int) -> int:
        """All uses of a builtin share one entry, with the highest version among them."""
        if builtin not in self._codes:
            self._codes[builtin] = len(self.operator_codes)
            self.operator_codes.append(
                schema.OperatorCodeT(deprecatedBuiltinCode=min(builtin, 127), builtinCode=builtin)
            )
        code = self.operator_codes[self._codes[builtin]]
        code.version = max(code.version, version)
        return self._codes[builtin]

    def describe(self, subgraph: int, index: int, value: Value, example: Mapping[str, int]) -> None:
        """Give a tensor the name and shape of the value that it holds."""
        tensor = self.subgraphs[subgraph].tensors[index]
        self.values[subgraph, index] = value
        tensor.name = f"{(value.origin and value.origin.source.name) or value.name}#{index}"
        tensor.shape = [max(0, dims.evaluate(size, example)) for size in value.shape]
        signature = list(dims.declared(value.shape))
        tensor.shapeSignature = signature if -1 in signature else None

    def add_signature(self, key: str, subgraph: int, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        graph = self.subgraphs[subgraph]
        graph.name = key
        sides = [list(zip(inputs, graph.inputs, strict=True)), list(zip(outputs, graph.outputs, strict=True))]
        for name, index in reversed(sides[0] + sides[1]):
            graph.tensors[index].name = name
        maps = [[schema.TensorMapT(name=name, tensorIndex=index) for name, index in side] for side in sides]
        self.signatures.append(schema.SignatureDefT(*maps, signatureKey=key, subgraphIndex=subgraph))

    def ports(self, key: str) -> list[dict[str, tuple[int, int]]]:
        """The subgraph and the tensor of each of a signature's inputs, and of each of its outputs, by name."""
        each = next(each for each in self.signatures if each.signatureKey == key)
        return [{x.name: (each.subgraphIndex, x.tensorIndex) for x in maps} for maps in (each.inputs, each.outputs)]

    def write(self, path: Path) -> None:
        """Writes the flatbuffer with empty buffers, appends the real ones, aligned, and patches the offsets to them.

        Up to 2 GB they are ordinary vectors. A flatbuffer cannot reach further, so larger files use `offset`.
        """
        runtime = oldest_runtime(self.operator_codes).encode().ljust(16, b"\0")
        metadata = {"min_runtime_version": runtime, **self.metadata}
        head = self._flatbuffer(metadata, by_offset=False)
        padded_sizes = (buffers.size_in_bytes(x) + 2 * _ALIGNMENT for x in self.buffers.contents)
        by_offset = len(head) + sum(padded_sizes) > LARGEST_FLATBUFFER
        if by_offset:
            head = self._flatbuffer(metadata | {"buffer_location": b"outside flatbuffers"}, by_offset=True)
        model = schema.Model.GetRootAs(head)
        with path.open("wb") as file, ThreadPoolExecutor(2) as writers:
            end, writes = len(head), []
            for index, content in enumerate(self.buffers.contents):
                table, size = model.Buffers(index)._tab, buffers.size_in_bytes(content)
                start = -(-(end + 4) // _ALIGNMENT) * _ALIGNMENT
                if table.Offset(_OFFSET_FIELD):
                    struct.pack_into("<Q", head, table.Pos + table.Offset(_OFFSET_FIELD), start)
                elif size and not by_offset:
                    field = table.Pos + table.Offset(_DATA_FIELD)
                    struct.pack_into("<I", head, field, start - 4 - field)
                else:
                    continue
                file.seek(start - 4)
                file.write(struct.pack("<I", size % 2**32))
                writes.append(writers.submit(buffers.write, content, path, start))
                end = start + size
            for each in writes:
                each.result()
            file.seek(end)
            file.write(bytes(_ALIGNMENT))  # XNNPACK may read a little past a weight
            file.seek(0)
            file.write(head)

    def _flatbuffer(self, metadata: Mapping[str, bytes], by_offset: bool) -> bytearray:
        entries = [
            schema.MetadataT(name, self.buffers.index(np.frombuffer(data, np.uint8))) for name, data in metadata.items()
        ]
        inline = {entry.buffer: np.frombuffer(data, np.uint8) for entry, data in zip(entries, metadata.values())}

        def stand_in(index: int, size: int) -> Any:
            if by_offset and size and index not in inline:
                return schema.BufferT(offset=1, size=size)
            return schema.BufferT(data=inline.get(index, np.zeros(0, np.uint8)) if size else None)

        model = schema.ModelT(
            version=3,
            operatorCodes=self.operator_codes,
            subgraphs=self.subgraphs,
            description="jax2tflite",
            buffers=[stand_in(i, buffers.size_in_bytes(x)) for i, x in enumerate(self.buffers.contents)],
            metadata=entries,
            signatureDefs=self.signatures,
        )
        builder = flatbuffers.Builder(1 << 16)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return builder.Output()
