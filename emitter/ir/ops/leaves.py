"""Values that are given, and values that only sizes decide."""

from typing import Any

import numpy as np

from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import I32, DType
from jax2tflite.emitter.ir.evaluation import compute
from jax2tflite.emitter.ir.value import Array, Type, Value


class Placeholder(Value, is_distinct=True):
    shape: Shape
    dtype: DType


class Input(Placeholder):
    """Of the program."""


class Unknown(Placeholder):
    """Stands for the result of an op that was refused, so that the ops after it can be tried too."""


class Variable(Placeholder):
    """Of a loop."""

    def free_variables(self) -> frozenset[Value]:
        return frozenset([self])


class Constant(Value, is_constant=True, is_distinct=True):
    """`constant` makes one of an array. A large one that is derived from others has the op that derives it instead."""

    source: Array | Value

    def infer(self) -> Type:
        return self.source.shape, self.source.dtype

    @property
    def known(self) -> Array:
        """What is derived is computed anew each time."""
        return compute(x, *(each.data for each in x.inputs)) if isinstance(x := self.source, Value) else x

    @property
    def scalar(self) -> Any:
        return self.known.item() if self.size == 1 else None


class Sizes(Value):
    """Integers, of which some are symbolic dimensions."""

    sizes: Shape
    shape: Shape
    dtype: DType

    @property
    def known(self) -> Array:
        return np.array(self.sizes, object).reshape(self.shape)


class Sized(Value, kw_only=True):
    """An op whose kernel takes as tensors some sizes that the attributes hold. The last pass adds them."""

    size_operands: tuple[Value, ...] = ()


class Iota(Sized, numpy=lambda length: np.arange(length)):
    length: Dim

    def infer(self) -> Type:
        return (self.length,), I32


class ShapeOf(Value):
    x: Value

    def infer(self) -> Type:
        return (self.x.rank,), I32
