"""Array functions over values, in the manner of NumPy. Every size that they take may be symbolic."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from jax2tflite.emitter.ir import dims, ops
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import F32, I32, DType
from jax2tflite.emitter.ir.value import SMALL, WORKSPACE, Operand, Value


def constant(data: Operand, dtype: DType | None = None) -> Value:
    """A constant or, if any element is a symbolic dimension, a tensor of sizes."""
    array = np.asarray(data, object if dims.is_symbolic(data) else None)
    if array.dtype == object and not dims.is_static(array.flat):
        assert dtype is not None
        return ops.Sizes(tuple(array.flat), array.shape, dtype)
    if dtype is not None and array.dtype != dtype:
        with np.errstate(all="ignore"):
            array = (np.array(array.tolist()) if array.dtype == object else array).astype(dtype)
    content = array.tobytes() if array.size <= SMALL else (array.ctypes.data, array.strides)
    made, key = WORKSPACE.get().made, (array.dtype, array.shape, content)
    if key not in made:
        made[key] = ops.Constant(array)
    return made[key]


def as_value(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Value):
        return x
    return ops.Cast(constant(x, I32), dtype) if dims.is_symbolic(x) else constant(x, dtype)


def apply(op: type[Value], *operands: Operand) -> Value:
    """An elementwise op with NumPy's broadcasting. Numbers take the type of the last value."""
    dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
    values = [as_value(x, dtype) for x in operands]
    rank = max(x.rank for x in values)
    return op(*(with_rank(x, rank) if 0 < x.rank < rank else x for x in values))


floor, ceil, round_even, sign = (partial(apply, op) for op in (ops.Floor, ops.Ceil, ops.Round, ops.Sign))
sqrt, exp, log, power = (partial(apply, op) for op in (ops.Sqrt, ops.Exp, ops.Log, ops.Pow))
sin, cos, tanh, atan2 = (partial(apply, op) for op in (ops.Sin, ops.Cos, ops.Tanh, ops.Atan2))
maximum, minimum, equal, not_equal = (partial(apply, op) for op in (ops.Maximum, ops.Minimum, ops.Equal, ops.NotEqual))
real, imag, complex_ = (partial(apply, op) for op in (ops.Real, ops.Imag, ops.Complex))


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def where(condition: Value, yes: Operand, no: Operand, dtype: DType = F32) -> Value:
    """`dtype` applies only if neither `yes` nor `no` is a `Value`."""
    dtype = next((x.dtype for x in (yes, no) if isinstance(x, Value)), dtype)
    return apply(ops.Select, condition, as_value(yes, dtype), as_value(no, dtype))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's method. The coefficient of the highest power comes first."""
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total = (total + coefficient) * x
    return total + coefficients[-1]


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else ops.Cast(x, dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else ops.Bitcast(x, dtype)


def full(shape: Shape, fill: Operand, dtype: DType) -> Value:
    return broadcast_to(as_value(fill, dtype), shape)


def vector(sizes: Iterable[Dim]) -> Value:
    return constant(np.array(list(sizes), object), I32)


def iota(size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2, ... along `axis`, in a tensor whose other axes have size 1."""
    return reshape(ops.Iota(size), dims.replaced((1,) * rank, axis, size))


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    return ops.Reshape(x, tuple(shape))


def with_rank(x: Value, rank: int) -> Value:
    """Prepend axes of size 1 until `x` has this rank."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def expand_dims(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, *axes: int) -> Value:
    gone = {axis % x.rank for axis in axes}
    return reshape(x, (size for axis, size in enumerate(x.shape) if axis not in gone))


def transpose(x: Value, order: Iterable[int]) -> Value:
    return ops.Transpose(x, tuple(map(int, order)))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def regroup(x: Value, *groups: Sequence[int]) -> Value:
    """Transpose and reshape so that each group of axes becomes one axis, in the order given."""
    ordered = transpose(x, (axis for group in groups for axis in group))
    return reshape(ordered, (dims.product(x.shape[axis] for axis in group) for group in groups))


def as_image(x: Value, axes: Sequence[int], kernel: Callable[[Value], Value]) -> Value:
    """Apply a kernel that takes [batch, height, width, channels] to one or two axes of any tensor."""
    # If the image's axes come last, the axes between the first one and the image serve as channels.
    batch = list(range(axes[0] if axes[-1] < x.rank - 1 else min(1, axes[0])))
    channels = other_axes(x.rank, batch, axes)
    image = kernel(regroup(x, batch, axes[:-1], axes[-1:], channels))
    sizes = [*(x.shape[axis] for axis in batch), *image.shape[3 - len(axes) : 3], *(x.shape[axis] for axis in channels)]
    return transpose(reshape(image, sizes), inverse([*batch, *axes, *channels]))


def other_axes(rank: int, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*taken))


def broadcast_to(x: Value, shape: Iterable[Dim]) -> Value:
    shape = tuple(shape)
    if x.rank:
        x = with_rank(x, len(shape))
    return x if x.shape == shape else ops.Broadcast(x, shape)


def broadcast_source(x: Value) -> Value | None:
    """What `x` is a broadcast of, at the same rank."""
    return reshape(x.x, x.compact) if isinstance(x, ops.Broadcast) else None


def place_axes(x: Value, axes: Sequence[int], rank: int) -> Value:
    """`x` with its axis i at `axes[i]`, among new axes of size 1."""
    sizes = dict(zip(axes, x.shape))
    return reshape(transpose(x, inverse(axes)), (sizes.get(axis, 1) for axis in range(rank)))


def swap_last(x: Value) -> Value:
    return move_axis(x, -1, -2)


def reverse(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = ops.Reverse(x, axis % x.rank)
    return x


def slice_(x: Value, start: Iterable[Dim], stop: Iterable[Dim], step: Iterable[Dim] | None = None) -> Value:
    """A strided slice. An axis with a symbolic step is gathered instead."""
    steps = tuple(step or (1,) * x.rank)
    x = ops.Slice(x, tuple(start), tuple(stop), tuple(1 if dims.is_symbolic(each) else each for each in steps))
    for axis, each in enumerate(steps):
        x = gather(x, iota(dims.ceil_div(x.shape[axis], each)) * each, axis) if dims.is_symbolic(each) else x
    return x


def slice_axis(x: Value, axis: int, start: Dim, stop: Dim, step: int = 1) -> Value:
    axis %= x.rank
    starts, steps = dims.replaced((0,) * x.rank, axis, start), dims.replaced((1,) * x.rank, axis, step)
    return slice_(x, starts, dims.replaced(x.shape, axis, stop), steps)


def unstack(x: Value, axis: int) -> list[Value]:
    return [squeeze(slice_axis(x, axis, i, i + 1), axis) for i in range(x.shape[axis])]


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return ops.Concatenate(tuple(parts), axis % parts[0].rank)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    shape = dims.broadcast(*(x.shape for x in parts))
    return concatenate([expand_dims(broadcast_to(x, shape), axis) for x in parts], axis)


def pad(x: Value, low: Sequence[Dim], high: Sequence[Dim], fill: Operand = 0) -> Value:
    """A negative amount crops."""
    before, after = (tuple(dims.maximum(amount, 0) for amount in side) for side in (low, high))
    start = [added - amount for added, amount in zip(before, low)]
    stop = [added + size + amount for added, size, amount in zip(before, x.shape, high)]
    return slice_(ops.Pad(x, as_value(fill, x.dtype), before, after), start, stop)


def pad_axis(x: Value, axis: int, low: Dim, high: Dim, fill: Operand = 0) -> Value:
    none, axis = (0,) * x.rank, axis % x.rank
    return pad(x, dims.replaced(none, axis, low), dims.replaced(none, axis, high), fill)


def dilate(x: Value, factors: Sequence[Dim], fill: Operand = 0) -> Value:
    """Put `factor - 1` elements between neighbours, along each axis."""
    for axis, (size, factor) in enumerate(zip(x.shape, factors)):
        if factor != 1 and size not in (0, 1):
            spread = pad_axis(expand_dims(x, axis + 1), axis + 1, 0, factor - 1, fill)
            spread = reshape(spread, dims.replaced(x.shape, axis, size * factor))
            x = slice_axis(spread, axis, 0, dims.maximum((size - 1) * factor + 1, 0))
    return x


def gather(x: Value, index: Value, axis: int = 0) -> Value:
    """`numpy.take`. Requires indices in range."""
    return ops.Gather(x, index, axis % x.rank)


def copy(x: Value) -> Value:
    """A distinct tensor, where simplification is off. It is a gather, which the TFLite converter does not remove."""
    return gather(expand_dims(x, 0), constant(0, I32))


def gather_points(x: Value, indices: Mapping[int, Value]) -> Value:
    """Index several axes at once. The indices' common shape takes the place of the first of those axes."""
    axes = sorted(indices)
    flat = indices[axes[0]]
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + indices[axis]
    rest = [[axis] for axis in other_axes(x.rank, axes)]
    return gather(regroup(x, *rest[: axes[0]], axes, *rest[axes[0] :]), flat, axes[0])


def take_along_axis(x: Value, index: Value, axis: int) -> Value:
    indices = {each: iota(size, each, x.rank) for each, size in enumerate(x.shape)}
    return gather_points(x, indices | {axis % x.rank: index})


def dynamic_slice(x: Value, start: Sequence[Operand], sizes: Sequence[Dim]) -> Value:
    """Clamps the int32 `start`. It is a gather, since a SLICE from a computed start has no static shape."""
    for axis, (first, size) in enumerate(zip(start, sizes)):
        x = gather(x, clip(as_value(first, I32), 0, x.shape[axis] - size) + iota(size), axis)
    return x


def update_slice(x: Value, update: Value, start: Sequence[Operand]) -> Value:
    """Clamps the int32 `start`."""
    return ops.UpdateSlice(x, update, stack([as_value(first, I32) for first in start])) if x.rank else update


def reduce(op: type[ops.Reduction], x: Value, axes: Iterable[int], keepdims: bool = False) -> Value:
    axes = tuple(sorted(axis % x.rank for axis in axes))
    reduced = op(x, axes)
    return reduced if keepdims else squeeze(reduced, *axes)


def matmul(x: Value, y: Value) -> Value:
    rank = max(x.rank, y.rank)
    return ops.Matmul(with_rank(x, rank), with_rank(y, rank))
