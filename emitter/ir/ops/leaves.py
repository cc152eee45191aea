"""The graph's leaves: inputs, loop variables, constants, and values that depend only on shapes."""

from typing import Any

import numpy as np

from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import I32, DType
from jax2tflite.emitter.ir.evaluation import compute
from jax2tflite.emitter.ir.pages import release
from jax2tflite.emitter.ir.value import Array, Type, Value


class Placeholder(Value, is_distinct=True):
    shape: Shape
    dtype: DType


class Input(Placeholder):
    """An input of the program."""


class Unknown(Placeholder):
    """A placeholder for the result of an unsupported op, so that the ops after it can be checked too."""


class Variable(Placeholder):
    """A loop-carried variable."""

    def free_variables(self) -> frozenset[Value]:
        return frozenset([self])


class Constant(Value, is_constant=True, is_distinct=True):
    """`source` is an array or, for a large constant that is folded lazily, the op that computes it."""

    source: Array | Value

    def infer(self) -> Type:
        return self.source.shape, self.source.dtype

    @property
    def known(self) -> Array:
        """A lazily folded constant is recomputed on each access."""
        if not isinstance(self.source, Value):
            return self.source
        operands = [each.data for each in self.source.inputs]
        result = compute(self.source, *operands)
        for each in operands:
            release(each)
        return result

    @property
    def scalar(self) -> Any:
        return self.known.item() if self.size == 1 else None


class Sizes(Value):
    """A tensor of integers, of which some are symbolic dimensions."""

    sizes: Shape
    shape: Shape
    dtype: DType

    @property
    def known(self) -> Array:
        return np.array(self.sizes, object).reshape(self.shape)


class Sized(Value, kw_only=True):
    """An op whose kernel takes some of its size attributes as tensors. The last pass adds those operands."""

    size_operands: tuple[Value, ...] = ()


class Iota(Sized, numpy=lambda length: np.arange(length)):
    length: Dim

    def infer(self) -> Type:
        return (self.length,), I32


class ShapeOf(Value):
    x: Value

    def infer(self) -> Type:
        return (self.x.rank,), I32
