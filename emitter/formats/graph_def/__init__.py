"""A frozen graph, whose input and output nodes have the user's names."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jax2tflite.emitter.formats.plain.for_tensorflow import adapt
from jax2tflite.emitter.formats.plain.frozen import freeze
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program
from jax2tflite.schemas import InvalidOption, LimitExceeded, Limits, Options

__all__ = ["adapt", "output_nodes", "write"]

_LARGEST_MESSAGE = 2**31 - 1


def write(entries: list[Entry], programs: list[Program], output: Path, options: Options, limits: Limits) -> None:
    frozen = freeze(programs, "graph_def")
    if unfit := [name for name in (*frozen.inputs, *frozen.outputs) if name[0] == "_" or not name.isascii()]:
        raise InvalidOption(
            f"A GraphDef cannot have nodes named {', '.join(unfit)}. TensorFlow takes ASCII names that do not begin "
            "with `_`. Rename them, and export again."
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
    _rename(frozen.graph, names | dict(zip(frozen.outputs.values(), output_nodes(frozen.inputs, frozen.outputs))))
    output.write_bytes(frozen.graph.SerializeToString(deterministic=True))


def output_nodes(inputs: Iterable[str], outputs: Iterable[str]) -> list[str]:
    """An output that has an input's name gets its position as a suffix, since both are nodes of one graph."""
    taken, nodes = set(inputs), list(outputs)
    for position in range(len(nodes)):
        while nodes[position] in taken or nodes.count(nodes[position]) > 1:
            nodes[position] += f"_{position}"
    return nodes


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    """All other nodes go under a scope, out of the way of the user's names."""

    def renamed(reference: str) -> str:
        return re.sub(r"[^^:]+", lambda node: names.get(node[0], f"jax/{node[0]}"), reference, count=1)

    for node in graph.node:
        node.name = renamed(node.name)
        node.input[:] = map(renamed, list(node.input))
