"""Matrix products."""

from typing import Any

from jax2tflite.emitter.ir import BOOL, F32, I32, DType, Value, b, dims, dtypes
from jax2tflite.emitter.lowering.registry import Types, lowers

Axes = list[int]


def accumulator(dtype: DType) -> DType:
    """The type in which products are summed for a result of `dtype`."""
    return I32 if dtype == BOOL else dtype


@lowers("dot_general")
def dot_general(x: Value, y: Value, *, dot_dimension_numbers: Any, types: Types) -> Value:
    numbers, dtype = dot_dimension_numbers, types[0].dtype
    x_batch, y_batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    x_summed, y_summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    if not _should_swap(x, y, x_summed, y_summed):
        return _product(x, y, (x_batch, y_batch), (x_summed, y_summed), dtype)
    product = _product(y, x, (y_batch, x_batch), (y_summed, x_summed), dtype)
    batch, first_row = len(x_batch), y.rank - len(y_summed)
    return b.transpose(product, [*range(batch), *range(first_row, product.rank), *range(batch, first_row)])


@lowers("xla.scaled_dot")
def scaled_dot(x: Value, y: Value, x_scale: Value, y_scale: Value, *, dimension_numbers: Any, types: Types) -> Value:
    """Its roundings to bfloat16 are part of its definition, so they are explicit. A scale covers a block."""

    def rounded(each: Value) -> Value:
        return b.cast(b.cast(each, dtypes.BF16), F32)

    def scaled(each: Value, scale: Value) -> Value:
        for axis, (size, runs) in enumerate(zip(each.shape, scale.shape)):
            split = dims.replaced(scale.shape, axis, runs, size // runs)
            spread = b.broadcast_to(b.expand_dims(scale, axis + 1), split)
            scale = b.reshape(spread, dims.replaced(scale.shape, axis, size))
        return rounded(rounded(each) * rounded(scale))

    summed, batch = ((list(first), list(second)) for first, second in dimension_numbers)
    return b.cast(_product(scaled(x, x_scale), scaled(y, y_scale), batch, summed, F32), types[0].dtype)


def _should_swap(x: Value, y: Value, x_summed: Axes, y_summed: Axes) -> bool:
    """Kernels want weights on the right, and the left operand's contracting axis last. Equinox and `einsum` differ."""
    if x.is_fixed != y.is_fixed:
        return x.is_fixed
    return y.rank - 1 in y_summed and x.rank - 1 not in x_summed


def _product(x: Value, y: Value, batch: tuple[Axes, Axes], summed: tuple[Axes, Axes], dtype: DType) -> Value:
    (x_batch, y_batch), (x_summed, y_summed) = batch, summed
    rows, columns = b.other_axes(x.rank, x_batch, x_summed), b.other_axes(y.rank, y_batch, y_summed)
    shape = [*(x.shape[axis] for axis in x_batch + rows), *(y.shape[axis] for axis in columns)]

    if x_batch or not rows:
        x = b.regroup(x, *([axis] for axis in x_batch), rows, x_summed)
    else:  # the rows keep their axes, which saves two reshapes around each layer
        x = b.regroup(x, *([axis] for axis in rows), x_summed)
    y = b.regroup(y, *([axis] for axis in y_batch), y_summed, columns)
    if dims.product(shape) == 0:
        return b.full(tuple(shape), 0, dtype)
    product = b.matmul(b.cast(x, accumulator(dtype)), b.cast(y, accumulator(dtype)))
    return b.cast(b.reshape(product, shape), dtype)
