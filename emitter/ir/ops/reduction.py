"""Ops that combine or order the elements along axes."""

from typing import Any, ClassVar, cast

import numpy as np

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.evaluation import computable
from jax2tflite.emitter.ir.ops.elementwise import Add, And, Binary, Maximum, Minimum, Mul, Or
from jax2tflite.emitter.ir.ops.leaves import Sized
from jax2tflite.emitter.ir.value import Array, KeepsNan, Type, Value


class Reduction(Value):
    """Reduced axes stay, with size 1, until the passes that fit kernels."""

    x: Value
    axes: tuple[int, ...]
    keepdims: bool = True
    repeats: ClassVar[type[Binary] | None] = None

    def infer(self) -> Type:
        self.require(set(self.axes) <= set(range(self.x.rank)), "axes that its operand has")
        sizes = [(1 if axis in self.axes else size, axis in self.axes) for axis, size in enumerate(self.x.shape)]
        return tuple(size for size, is_reduced in sizes if self.keepdims or not is_reduced), self.x.dtype

    def evaluate(self, x: Array) -> Any:
        return type(self).numpy(computable(x), self.axes, keepdims=self.keepdims)


class Segments(Sized):
    """Row i of the result combines the rows whose segment is i. Requires segments in range.

    An empty segment gives 0 for a sum and 1 for a product, and is otherwise unspecified.
    """

    x: Value
    segments: Value
    count: Dim
    repeats: ClassVar[type[Binary]]

    def infer(self) -> Type:
        return (self.count, *self.x.shape[1:]), self.x.dtype

    def evaluate(self, rows: Array, segments: Array, *_: Array) -> Array:
        rows, combine = computable(rows), cast(np.ufunc, self.repeats.numpy)
        result = np.full((self.count, *rows.shape[1:]), combine.identity or 0, rows.dtype)
        if combine.identity is None:
            result[segments] = rows
        combine.at(result, segments, rows)
        return result


class Scatter(Value):
    """Combines windows into `x`, in order. It represents only writes in loops, and only until the loop passes end.

    `fits` masks the windows, and each of `starts` gives their positions along one of `axes`. The shape of `updates`
    is that of `fits`, followed by that of a window.
    """

    x: Value
    updates: Value
    fits: Value
    starts: tuple[Value, ...]
    axes: tuple[int, ...]
    combine: type[Value]

    def infer(self) -> Type:
        self.require(self.updates.rank == self.fits.rank + self.x.rank, "a window for each place")
        return self.x.shape, self.x.dtype

    @property
    def window(self) -> Shape:
        return self.updates.shape[self.fits.rank :]


class Position(Value):
    """Argmax or argmin: the index of the first extreme, or of the first NaN. The axis is dropped."""

    x: Value
    axis: int
    finds: ClassVar[type[Reduction]]

    def infer(self) -> Type:
        return dims.replaced(self.x.shape, self.axis), I32

    def evaluate(self, x: Array) -> Any:
        return type(self).numpy(computable(x), self.axis)


class AlongRows(Value, keeps_nan=KeepsNan.ON_CPUS):
    """A softmax or log-softmax along the last axis."""

    x: Value


# fmt: off
class Sum(Reduction, numpy=np.sum, repeats=Add, keeps_nan=KeepsNan.ALWAYS): ...
class Product(Reduction, numpy=np.prod, repeats=Mul, keeps_nan=KeepsNan.ALWAYS): ...
class Max(Reduction, numpy=np.max, repeats=Maximum): ...
class Min(Reduction, numpy=np.min, repeats=Minimum): ...
class AnyTrue(Reduction, numpy=np.any, repeats=Or): ...
class AllTrue(Reduction, numpy=np.all, repeats=And): ...
class Mean(Reduction, numpy=np.mean, keeps_nan=KeepsNan.ALWAYS): ...
class SegmentSum(Segments, repeats=Add, keeps_nan=KeepsNan.ALWAYS): ...
class SegmentProduct(Segments, repeats=Mul, keeps_nan=KeepsNan.ALWAYS): ...
class SegmentMax(Segments, repeats=Maximum): ...
class SegmentMin(Segments, repeats=Minimum): ...
class Argmax(Position, numpy=np.argmax, finds=Max): ...
class Argmin(Position, numpy=np.argmin, finds=Min): ...
class Softmax(AlongRows): ...
class LogSoftmax(AlongRows): ...
# fmt: on

REDUCTION_OF: dict[Any, type[Reduction]] = {op.repeats: op for op in Reduction.__subclasses__() if op.repeats}
SEGMENTS_OF: dict[Any, type[Segments]] = {op.repeats: op for op in Segments.__subclasses__()}


class Cumsum(Value, keeps_nan=KeepsNan.ALWAYS):
    x: Value
    axis: int
    reverse: bool

    def evaluate(self, x: Array) -> Array:
        flipped = (self.axis,) if self.reverse else ()
        return np.flip(np.cumsum(np.flip(computable(x), flipped), self.axis), flipped)


class TopK(Sized):
    """The indices of the k largest along the last axis, with ties in index order. Requires no NaN."""

    x: Value
    k: Dim

    def infer(self) -> Type:
        return (*self.x.shape[:-1], self.k), I32

    def evaluate(self, x: Array, *_: Array) -> Array:
        ascending = np.argsort(np.flip(computable(x), -1), kind="stable")
        return (x.shape[-1] - 1 - np.flip(ascending, -1))[..., : self.k]
