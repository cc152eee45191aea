"""The memory that a model's computed tensors hold. Each is live from the operator that writes it to its last reader."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import type_of
from jax2tflite.emitter.tflite.uses import Operator, called_fields

Shapes = Sequence[Sequence[int]]
"""Of each tensor of a subgraph."""


class Liveness:
    def __init__(self, model: ModelFile, subgraph: int, shapes: Shapes) -> None:
        self._graph, self._shapes = model.subgraphs[subgraph], shapes
        every = (Operator(model, subgraph, raw) for raw in self._graph.operators)
        self.ops = [op for op in every if not op.widens_weights]
        self._last = {i: n for n, op in enumerate(self.ops) for i in (*op.raw.outputs, *op.raw.inputs)}
        self._last |= dict.fromkeys(self._graph.outputs, len(self.ops) - 1)

    def held(self, writers: Iterable[int]) -> list[int]:
        """At each operator, the live bytes that the operators at these positions wrote."""
        changes = [0] * (len(self.ops) + 1)
        for n in writers:
            for i in self.ops[n].raw.outputs:
                changes[n] += self._size(i)
                changes[self._last[i] + 1] -= self._size(i)
        return list(itertools.accumulate(changes[:-1]))

    def peak(self, inside: Iterable[int]) -> int:
        """`inside` has, for each operator, the peak of the subgraphs that it calls."""
        totals = map(sum, zip(self.held(range(len(self.ops))), inside))
        return sum(map(self._size, self._graph.inputs)) + max(totals, default=0)

    def _size(self, index: int) -> int:
        return bytes_of(self._graph.tensors[index], self._shapes[index])


def bytes_of(tensor: Any, shape: Sequence[int]) -> int:
    """A variable's handle is an int32."""
    return math.prod(shape) * np.dtype(type_of(tensor).replace("resource", "int32")).itemsize


def peak_bytes(model: ModelFile, subgraph: int, shapes: Sequence[Shapes]) -> int:
    """Of a subgraph, with every loop and branch that it may enter. `shapes` are by subgraph."""

    def inside(op: Operator) -> int:
        return max((peak_bytes(model, getattr(op.options, x), shapes) for x in called_fields(op.options)), default=0)

    liveness = Liveness(model, subgraph, shapes[subgraph])
    return liveness.peak(map(inside, liveness.ops))
