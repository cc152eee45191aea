"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from emitter.ir import builder as b
from emitter.ir import dims
from emitter.ir.dtypes import BOOL, I32, DType
from emitter.ir.graph import Value
from emitter.lowering.registry import ResultType, lowers


def accumulator(dtype: DType) -> DType:
    """The type in which products are summed for a result of `dtype`."""
    return I32 if dtype == BOOL else dtype


@lowers("dot_general")
def dot_general(x: Value, y: Value, *, dot_dimension_numbers: Any, types: Sequence[ResultType]) -> Value:
    numbers, dtype = dot_dimension_numbers, types[0].dtype
    x_batch, y_batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    x_summed, y_summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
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
