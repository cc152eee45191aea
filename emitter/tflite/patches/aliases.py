"""Keeps the runtime from overwriting a tensor that is still to be read.

Its memory planner lets a RESHAPE share its operand's memory, and lets a few kernels write over an operand that has no
other reader. It counts the readers of that operand, and of the first tensor in that memory, but of none in between.
So after `x = a * a + b`, `x.reshape(-1) * c` may destroy `x`. This edits the file, since the TFLite converter moves
reshapes about.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import is_resizable, size_of, type_of
from jax2tflite.emitter.tflite.uses import Operator, new_operator, new_tensor

VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BITCAST")
_OVERWRITTEN = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}
"""How many of each kernel's first operands it may write over."""


def protect_aliases(model: ModelFile) -> None:
    for subgraph in range(len(model.subgraphs)):
        flow = _Flow(model, subgraph)
        hazards = [(op, at) for op in flow.operators for at in flow.overwritable(op) if flow.is_needed_later(op, at)]
        for op, position in hazards:
            read_a_copy(op, position)


def read_a_copy(op: Operator, position: int) -> None:
    """A float is copied by MAXIMUM, which delegates take, and any other type by CAST."""
    graph, index = op.model.subgraphs[op.subgraph], op.raw.inputs[position]
    name, inputs = ("MAXIMUM", [index, index]) if type_of(graph.tensors[index]) == "float32" else ("CAST", [index])
    op.raw.inputs[position] = result = new_tensor(op.model, op.subgraph, index)
    graph.operators.insert(graph.operators.index(op.raw), raw := new_operator(op.model, name, inputs, [result]))
    Operator(op.model, op.subgraph, raw).require_version()


class _Flow:
    """The writer and the readers of each tensor of a subgraph."""

    def __init__(self, model: ModelFile, subgraph: int) -> None:
        self.graph = model.subgraphs[subgraph]
        self.operators = [Operator(model, subgraph, raw) for raw in self.graph.operators]
        self.writers = {index: op for op in self.operators for index in op.raw.outputs}
        self.readers: dict[int, list[Operator]] = defaultdict(list)
        for op in self.operators:
            for index in op.raw.inputs:
                self.readers[index].append(op)

    def overwritable(self, op: Operator) -> Iterator[int]:
        """The positions of the operands in whose memory it may put its result."""
        for position, index in enumerate(op.raw.inputs[: _OVERWRITTEN.get(op.name, 0)]):
            is_spent = index in self.writers and len(self.readers[index]) == 1
            if is_spent and _may_be_as_large(self.graph.tensors[index], op.outputs[0]):
                yield position

    def is_needed_later(self, op: Operator, position: int) -> bool:
        """A delegate changes the order of operators, so only those that `op` depends on are sure to come first."""
        index, is_shared = op.raw.inputs[position], False
        while (writer := self.writers[index]).name in VIEWS and writer.raw.inputs[0] in self.writers:
            is_shared |= len(self.readers[index]) > 1
            index = writer.raw.inputs[0]
        if len(self.readers[index]) > 1:  # the planner sees these readers, unless it is in the memory of another
            is_shared = any(True for _ in self.overwritable(writer))
        return is_shared and not self._users(index) <= self._ancestors(op)

    def _users(self, index: int) -> set[Operator]:
        """The operators that read the tensor, or a view of it."""
        own = self.readers[index]
        return set(own).union(*(self._users(op.raw.outputs[0]) for op in own if op.name in VIEWS))

    def _ancestors(self, op: Operator) -> set[Operator]:
        return reachable([op], lambda each: (self.writers[i] for i in each.raw.inputs if i in self.writers))


def _may_be_as_large(x: Any, y: Any) -> bool:
    """The planner leaves tensors of up to four bytes alone."""
    size = size_of(y)
    return is_resizable(y) or (size == size_of(x) and (size > 1 or type_of(y) == "int64"))
