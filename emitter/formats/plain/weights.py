"""The large constants, which a graph takes as arguments so that TensorFlow does not copy them about."""

import hashlib
from collections.abc import Hashable

import numpy as np

from jax2tflite.emitter.backends.tensorflow.graph import data_constants
from jax2tflite.emitter.ir import Array, Program, Value
from jax2tflite.emitter.ir.schedule import Block, schedule

_INLINE_ELEMENTS = 1024


class Weights:
    """Equal arrays are kept once, whichever signatures and gradients use them."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._positions: dict[Hashable, int] = {}

    def scheduled(self, program: Program) -> tuple[Block, dict[Value, int]]:
        """The program's main block, and where in `arrays` each of its large constants is."""
        block = schedule(list(program.inputs.values()), list(program.outputs.values()))
        return block, {x: self._position(x.data) for x in data_constants(block) if x.size > _INLINE_ELEMENTS}

    def _position(self, data: Array) -> int:
        array = np.ascontiguousarray(data)
        key = (array.dtype, array.shape, hashlib.sha256(array.data).digest())
        if key not in self._positions:
            self._positions[key] = len(self.arrays)
            self.arrays.append(array)
        return self._positions[key]
