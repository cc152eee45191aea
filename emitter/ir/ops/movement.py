"""Data movement ops, which rearrange elements without computing on them."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from jax2tflite.emitter.ir import dims, dtypes
from jax2tflite.emitter.ir.dims import Shape
from jax2tflite.emitter.ir.ops.leaves import Sized
from jax2tflite.emitter.ir.value import Array, KeepsNan, Type, Value


class Movement(Value, keeps_nan=KeepsNan.ALWAYS):
    moved: ClassVar[int | None] = 1
    """How many leading inputs supply elements, as opposed to indices or sizes. None means all."""

    @property
    def sources(self) -> tuple[Value, ...]:
        return self.inputs[: self.moved]


class Reshape(Movement, Sized, numpy=lambda x, shape: x.reshape(shape)):
    x: Value
    shape: Shape

    def infer(self) -> Type:
        is_static = dims.is_static(self.x.shape + self.shape)
        self.require(not is_static or self.x.size == self.size, "as many elements as it is given")
        return self.shape, self.x.dtype


class Broadcast(Movement, Sized, numpy=np.broadcast_to):
    """The operand is a scalar, or has the result's rank."""

    x: Value
    shape: Shape

    def infer(self) -> Type:
        fits = all(own == 1 or dims.may_equal([own], [size]) for own, size in zip(self.x.shape, self.shape))
        self.require(self.x.rank in (0, self.rank) and fits, "axes of size 1 to repeat")
        return self.shape, self.x.dtype

    @property
    def compact(self) -> Shape:
        """The operand's shape, at the result's rank."""
        return self.x.shape or (1,) * self.rank

    @property
    def repeats(self) -> Shape:
        return tuple(size if own == 1 else 1 for own, size in zip(self.compact, self.shape))

    @property
    def known(self) -> Array | None:
        known = self.x.known if dims.is_static(self.shape) else None
        return None if known is None else self.evaluate(known)

    @property
    def scalar(self) -> Any:
        return self.x.scalar


class Tile(Broadcast):
    """A broadcast that uses the TILE kernel. Its operand has the result's rank."""


class Transpose(Movement, numpy=lambda x, order: x.transpose(order)):
    x: Value
    order: tuple[int, ...]

    @property
    def is_a_reshape(self) -> bool:
        """Whether it moves only axes of size 1."""
        others = [axis for axis in self.order if self.x.shape[axis] != 1]
        return others == sorted(others)

    def infer(self) -> Type:
        self.require(sorted(self.order) == list(range(self.x.rank)), "each axis once")
        return tuple(self.x.shape[axis] for axis in self.order), self.x.dtype


class Reverse(Movement, numpy=np.flip):
    x: Value
    axis: int


class Slice(Movement, Sized):
    x: Value
    start: Shape
    stop: Shape
    step: Shape

    def infer(self) -> Type:
        bounds = zip(self.start, self.stop, self.x.shape, strict=True)
        self.require(all(a >= 0 and b <= n for a, b, n in filter(dims.is_static, bounds)), "bounds inside its operand")
        return tuple(dims.ceil_div(b - a, n) for a, b, n in zip(self.start, self.stop, self.step)), self.x.dtype

    def evaluate(self, x: Array, *_: Array) -> Array:
        return x[tuple(map(slice, self.start, self.stop, self.step))]

    @property
    def end_mask(self) -> int:
        """STRIDED_SLICE's mask: a bit for each axis of symbolic length that is kept up to its end."""
        ends = enumerate(zip(self.x.shape, self.stop))
        return sum(1 << axis for axis, (size, stop) in ends if dims.is_symbolic(stop) and stop == size)


class UpdateSlice(Movement, moved=2):
    """Clamps `start`, a vector, so that the update fits."""

    x: Value
    update: Value
    start: Value

    def infer(self) -> Type:
        x, update = self.sources
        self.require((x.rank, x.dtype, (x.rank,)) == (update.rank, update.dtype, self.start.shape), "like operands")
        return x.shape, x.dtype

    def evaluate(self, x: Array, update: Array, start: Array) -> Array:
        return _updated(x.copy(), update, np.clip(start, 0, np.subtract(x.shape, update.shape)))


def _updated(x: Array, update: Array, start: Iterable[int]) -> Array:
    x[tuple(slice(first, first + size) for first, size in zip(start, update.shape))] = update
    return x


class Pad(Movement, Sized, moved=2):
    x: Value
    fill: Value
    low: Shape
    high: Shape

    def infer(self) -> Type:
        self.require((self.fill.shape, self.fill.dtype) == ((), self.x.dtype), "a scalar of its type to fill with")
        return tuple(map(sum, zip(self.low, self.x.shape, self.high, strict=True))), self.x.dtype

    def evaluate(self, x: Array, fill: Array, *_: Array) -> Array:
        return _updated(np.full(np.add(x.shape, self.low) + self.high, fill, x.dtype), x, self.low)


class Concatenate(Movement, moved=None, numpy=lambda *parts, axis: np.concatenate(parts, axis)):
    parts: tuple[Value, ...]
    axis: int

    def infer(self) -> Type:
        first, axis = self.parts[0], self.axis
        shape = dims.replaced(first.shape, axis, sum(x.shape[axis] for x in self.parts))
        fits = (dims.may_equal(dims.replaced(x.shape, axis, shape[axis]), shape) for x in self.parts)
        self.require(all(fits) and all(x.dtype == first.dtype for x in self.parts), "parts that differ along one axis")
        return shape, first.dtype


class Gather(Movement, numpy=np.take):
    """Requires indices in range."""

    x: Value
    index: Value
    axis: int

    def infer(self) -> Type:
        self.require(dtypes.is_integer(self.index.dtype) and 0 <= self.axis < self.x.rank, "integers along an axis")
        return dims.replaced(self.x.shape, self.axis, *self.index.shape), self.x.dtype
