"""A finished model, read as a graph."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import Array, Program, Value, ops, walk
from jax2tflite.emitter.passes.quantize.patterns import Moving
from jax2tflite.emitter.passes.quantize.statistics import ROTATION
from jax2tflite.emitter.tflite import ModelFile, Operator, elements, operators, shape_of, type_of
from jax2tflite.emitter.tflite.kernels import KERNELS

Place = tuple[int, int]
"""A subgraph and one of its tensors. An operator goes by its first result, which is the same in a copy of the model."""

MOVES = frozenset(kernel.name for kernel in KERNELS if kernel.op and issubclass(kernel.op, Moving))
"""These copy or average their operands. On integers they need one scale for those and the result."""


class Graph:
    def __init__(self, model: ModelFile, programs: Sequence[Program] = ()) -> None:
        self.model, self._programs = model, programs
        self.ops = {place_of(op): op for op in operators(model)}
        self.writers = {(op.subgraph, i): op for op in self.ops.values() for i in op.raw.outputs}
        self.readers: dict[Place, list[Operator]] = defaultdict(list)
        self.uses: dict[int, list[Operator]] = defaultdict(list)
        """The readers of each buffer."""
        for op in self.ops.values():
            for index in dict.fromkeys(i for i in op.raw.inputs if i >= 0):
                self.readers[op.subgraph, index].append(op)
                self.uses[self.tensor((op.subgraph, index)).buffer].append(op)
        self.mains = [each.subgraphIndex for each in model.signatures]
        """The signatures' subgraphs, as opposed to those of loops and branches."""
        self.inputs = [(main, i) for main in self.mains for i in model.subgraphs[main].inputs]
        self.outputs = [(main, i) for main in self.mains for i in model.subgraphs[main].outputs]
        self.layers = {place: op for place, op in self.ops.items() if weights_of(op)}
        """The ops with weights, including table lookups."""
        self._largest: dict[int, float] = {}

    def tensor(self, place: Place) -> Any:
        return self.model.subgraphs[place[0]].tensors[place[1]]

    def floats(self, op: Operator) -> list[Place]:
        """Its operands that are float32."""
        places = ((op.subgraph, i) for i in op.raw.inputs if i >= 0)
        return [place for place in places if type_of(self.tensor(place)) == "float32"]

    def computed(self, op: Operator) -> list[Place]:
        """Its float32 operands that are not constants."""
        return [place for place in self.floats(op) if not self.tensor(place).buffer]

    def constants(self, op: Operator) -> list[Array]:
        return [elements(self.model, x) for x in map(self.tensor, self.floats(op)) if x.buffer]

    def largest(self, constant: Any) -> float:
        if constant.buffer not in self._largest:
            data = elements(self.model, constant)
            self._largest[constant.buffer] = float(np.maximum(data.max(), -data.min()))
        return self._largest[constant.buffer]

    def is_tied(self, weights: Any) -> bool:
        """Whether they are both a table and a layer's weights, and so must be rounded alike for both."""
        return {op.kernel.is_layer for op in self.uses[weights.buffer] if weights_of(op)} == {True, False}

    def is_norm(self, op: Operator) -> bool:
        """Whether it is the op of a normalization layer that divides by the standard deviation."""
        return op.name == "MUL" and any(self.writers[x].name == "RSQRT" for x in self.floats(op) if x in self.writers)

    def raw(self) -> set[Place]:
        """The inputs, and what plain arithmetic makes of them before any layer."""
        found = set(self.inputs)
        for place, op in self.ops.items():
            is_plain = op.name in MOVES or op.name in ("ADD", "SUB", "MUL", "DIV", "CAST")
            if is_plain and found.issuperset(self.computed(op) or [data_of(op)]):
                found.add(place)
        return found

    @cached_property
    def unguarded(self) -> list[Value]:
        """The programs' values as they were before the guards, inputs first."""
        return walk(x for program in self._programs for x in program.tracked)

    @cached_property
    def sources(self) -> dict[Place, set[Value]]:
        """For each operator, the `unguarded` values that it was emitted for.

        An operator whose result is none of them, such as part of a guard, belongs to the same values as its readers.
        Such a layer is identified by its weights instead, since it may have been flattened together with its readers.
        """
        held, layers = (defaultdict[Value | None, set[Value]](set) for _ in range(2))
        found: dict[Place, set[Value]] = {}
        for old, new in (pair for program in self._programs for pair in program.tracked.items()):
            held[new].add(old)
        for layer in (x for x in self.unguarded if isinstance(x, ops.Layer)):
            layers[layer.weights].add(layer)
        for place, op in reversed(self.ops.items()):
            own = held[self.model.values.get(place)] or layers[self.weights_value(op)]
            found[place] = own or {x for reader in self.readers[place] for x in found[place_of(reader)]}
        return found

    def by_operator(self, reasons: Mapping[Value, str]) -> dict[Place, str]:
        """Transfers an analysis of the `unguarded` values to the operators."""
        found = {place: [reasons[x] for x in values if x in reasons] for place, values in self.sources.items()}
        return {place: min(each) for place, each in found.items() if each}

    def weights_value(self, op: Operator) -> Any:
        """The constant of the IR that a dense or convolution layer has as weights. None for other ops."""
        return self.model.values.get((op.subgraph, op.raw.inputs[1])) if is_plain_layer(op) else None


def place_of(op: Operator) -> Place:
    return op.subgraph, op.raw.outputs[0]


def data_of(op: Operator) -> Place:
    return op.subgraph, op.raw.inputs[op.kernel.data]


def weights_of(op: Operator) -> Any:
    """The float constant that a layer multiplies by, or that a gather reads from. None if there is none."""
    places = {"GATHER": [0], "BATCH_MATMUL": [1, 0]}.get(op.name, [1] if op.kernel.is_layer else [])
    if op.name in ("FULLY_CONNECTED", "BATCH_MATMUL") and _is_rotation(op):
        return None
    return next((x for i in places if (x := op.inputs[i]).buffer and type_of(x) == "float32"), None)


def _is_rotation(op: Operator) -> bool:
    """Whether it is one that `rotation` added, and so none of the user's layers."""
    matrix = op.inputs[1]
    is_alike = matrix.buffer and shape_of(matrix) == ROTATION.shape
    return bool(is_alike and np.array_equal(elements(op.model, matrix), ROTATION.T))


def bias_position(op: Operator) -> int:
    return max(op.kernel.data, 1) + 1


def bias_of(op: Operator) -> Any:
    return op.inputs[bias_position(op)] if len(op.inputs) > bias_position(op) else None


def is_plain_layer(op: Operator) -> bool:
    """Whether it is a dense or convolution layer with computed data, and constant weights and bias."""
    if not op.kernel.is_layer or op.name == "BATCH_MATMUL":
        return False
    computed = [position for position, x in enumerate(op.inputs) if type_of(x) == "float32" and not x.buffer]
    return computed == [op.kernel.data] and bool(weights_of(op))


def keeps_channels(op: Operator) -> bool:
    """Whether it is a plain layer whose weights' last axis is that of its data, as it is without groups."""
    return is_plain_layer(op) and shape_of(op.inputs[op.kernel.data])[-1] == shape_of(op.inputs[1])[-1]
