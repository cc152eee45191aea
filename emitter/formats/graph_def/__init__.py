"""A frozen graph, whose input and output nodes have the user's names."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from jax2tflite.emitter.formats.plain import PlainFormat
from jax2tflite.emitter.formats.plain.frozen import freeze
from jax2tflite.emitter.formats.plain.runtime import InTensorFlow
from jax2tflite.emitter.ir import Program
from jax2tflite.schemas import InvalidOption, LimitExceeded, Report

_LARGEST_MESSAGE = 2**31 - 1


class GraphDef(PlainFormat):
    def save(self, programs: list[Program]) -> None:
        frozen = freeze(programs, "graph_def")
        if unfit := [name for name in (*frozen.inputs, *frozen.outputs) if name[0] == "_" or not name.isascii()]:
            raise InvalidOption(
                f"A GraphDef cannot have nodes named {', '.join(unfit)}. TensorFlow takes ASCII names that do not "
                "begin with `_`. Rename them, and export again."
            )
        size = frozen.graph.ByteSize() + sum(array.nbytes + 64 for array in frozen.weights.values())
        if size > _LARGEST_MESSAGE:
            raise LimitExceeded(
                f"A GraphDef holds at most 2 GiB, and this one needs {size} bytes. Use `format=saved_model`."
            )

        for node in frozen.graph.node:
            if node.name in frozen.weights:
                node.attr["value"].tensor.tensor_content = frozen.weights[node.name].tobytes()
        names = {node: name for name, node in frozen.inputs.items()}
        _rename(frozen.graph, names | dict(zip(frozen.outputs.values(), self.output_names(programs[0]))))
        self.output.write_bytes(frozen.graph.SerializeToString(deterministic=True))

    def output_names(self, program: Program) -> list[str]:
        """An output that has an input's name gets its position as a suffix, since both are nodes of one graph."""
        nodes = list(program.outputs)
        for position in range(len(nodes)):
            while nodes[position] in program.inputs or nodes.count(nodes[position]) > 1:
                nodes[position] += f"_{position}"
        return nodes

    def check(self, report: Report) -> None:
        (entry,), (written,), signature = self.entries, report.signatures, SignatureDef()
        for port in entry.inputs:
            signature.inputs[port.name].name = f"{port.name}:0"
        for port, node in zip(entry.outputs, written.outputs):
            signature.outputs[port.name].name = f"{node.name}:0"
        graph = tf.compat.v1.GraphDef.FromString(self.output.read_bytes())
        self.parity.check(report, [InTensorFlow(self.parity, graph, {entry.name: signature})])


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    """All other nodes go under a scope, out of the way of the user's names."""

    def renamed(reference: str) -> str:
        return re.sub(r"[^^:]+", lambda node: names.get(node[0], f"jax/{node[0]}"), reference, count=1)

    for node in graph.node:
        node.name = renamed(node.name)
        node.input[:] = map(renamed, list(node.input))


FORMAT = GraphDef
