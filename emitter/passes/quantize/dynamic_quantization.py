"""Recognizes layers that round each row of their input to int8 as they run, as Keras's `quantize("int8")` makes them.

LiteRT's dynamic-range kernels do the same rounding themselves, so the layer becomes a plain product for one of those.

Before: (round(x * s) @ integers) / (s * scales), where s = 127 / max(abs(x))   After: (x @ integers) / scales
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Program, Rules, Value, b, dims, evaluate, ops, rule, walk, with_origin
from jax2tflite.emitter.ir.ops import Abs, Add, Cast, Div, Max, Maximum, Minimum, Mul, Round
from jax2tflite.schemas import Options

_LARGEST_EPSILON = 1e-6
_LONGEST_SUM = 2**31 // 128**2
"""The number of int8 products that an int32 can hold."""


class _Scaled(NamedTuple):
    """Stands for a value that equals `op(plain, factor)`, apart from the rounding."""

    plain: Value
    op: type[Value]
    factor: Value
    """One number for each row. It has the rank of `plain`."""
    sums: Value | None = None
    """Once the weights have been applied: the sum of each row that they were applied to."""


def import_dynamic_quantization(program: Program, options: Options) -> Program:
    rewritten = Rules(_rescaled_product)(program, keeps_nan=options.keeps_nan and options.quantize == "none")
    return program if rewritten is program else dataclasses.replace(rewritten, has_dynamic_quantization=True)


@rule
def _rescaled_product(node: Mul | Div, *, keeps_nan: bool) -> Value | None:
    """The op that undoes the scaling of the rows."""
    for product, scale in (node.inputs, node.inputs[::-1]) if isinstance(node, Mul) else (node.inputs,):
        if node.dtype != F32 or node.is_fixed or not (found := _unrounded(product)):
            continue
        factor, constant = scale.inputs if isinstance(scale, Mul) and scale.y.is_constant else (scale, None)
        is_same = factor.shape == found.factor.shape and _before_reshapes(factor) is _before_reshapes(found.factor)
        if found.sums and is_same and not isinstance(node, found.op):
            result = node.on([found.plain, constant]) if constant else found.plain
            # A row that is not finite gave NaN, which the kernel would lose.
            return result + found.sums * 0 if keeps_nan else result
    return None


def _before_reshapes(x: Value) -> Value:
    """Keras 3.15's EinsumDense transposes the factors' axes of size 1."""
    while isinstance(x, ops.Reshape) or (isinstance(x, ops.Transpose) and x.is_a_reshape):
        x = x.x
    return x


def _unrounded(value: Value) -> _Scaled | None:
    """Follows linear ops back to the rounding, and rebuilds them without it. The factor moves with its rows."""
    if isinstance(value, Maximum | Minimum | Round):
        return _rounded_rows(value)
    is_linear = isinstance(value, ops.Reshape | ops.Transpose | ops.Pad | ops.Slice | Cast | ops.Matmul | Mul | Div)
    if not is_linear or value.dtype not in (F32, I32) or not all(x.is_fixed for x in value.inputs[1:]):
        return None
    if not (found := _unrounded(value.inputs[0])):
        return None
    plain, _, factor, sums = found
    with with_origin(value.origin):
        match value:
            case Cast() if value.dtype == F32 or not sums:
                return found
            case ops.Transpose(_, order):
                moved = b.transpose(factor, order)
                return _Scaled(b.transpose(plain, order), found.op, moved, sums and b.transpose(sums, order))
            case ops.Reshape(_, shape) if fitted := _reshaped_factor(factor, plain.shape, shape):
                return _Scaled(b.reshape(plain, shape), found.op, fitted, sums and b.reshape(sums, fitted.shape))
            # Keras pads a single row to two, and slices the product.
            case ops.Pad(_, fill) if fill.scalar == 0 and factor.size == 1:
                return found._replace(plain=value.on([plain, b.cast(fill, F32)]))
            case ops.Slice() if factor.size == 1:
                return found._replace(plain=value.on([plain]))
            case ops.Matmul(_, weights) if not sums and factor.shape[-1] == 1 and _is_exact(value):
                sums = b.reduce(ops.Sum, plain, [axis for axis, n in enumerate(factor.shape) if n == 1], keepdims=True)
                return found._replace(plain=b.matmul(plain, b.cast(weights, F32)), sums=sums)
            case Mul(_, scales) | Div(_, scales) if value.dtype == F32 and sums:
                return found._replace(plain=value.on([plain, scales]))
    return None


def _is_exact(product: ops.Matmul) -> bool:
    """Whether the weights are one matrix of quantized numbers, whose sums cannot wrap around."""
    weights = product.y
    if dims.product(weights.shape[:-2]) != 1 or weights.shape[-2] >= _LONGEST_SUM:
        return False
    integers = (x for x in walk([weights]) if x.is_discrete and 2 * x.size >= weights.size)
    return next(integers, None) is not None and (
        weights.dtype == F32 or bool(np.abs(evaluate([weights], {})[0]).max(initial=0) <= 128)
    )


def _reshaped_factor(factor: Value, old: dims.Shape, new: dims.Shape) -> Value | None:
    """Possible if the factor varies along the leading axes only, and the new shape has a cut at the same place."""

    def leading(shape: dims.Shape) -> list[dims.Shape]:
        return [(*shape[:count], *[1] * (len(shape) - count)) for count in range(len(shape) + 1)]

    fitting = [shape for shape in leading(new) if dims.product(shape) == factor.size]
    return b.reshape(factor, fitting[0]) if fitting and factor.shape in leading(old) else None


def _rounded_rows(value: Value) -> _Scaled | None:
    """Matches rounding to steps of 1/127 of each row's largest magnitude, with no clipping that cuts off more."""
    while not isinstance(value, Round):
        match value:
            case Maximum(value, limit) if limit.scalar is not None and limit.scalar <= -127:
                pass
            case Minimum(value, limit) if limit.scalar is not None and limit.scalar >= 127:
                pass
            case Cast(x, dtype=dtype) if dtype in (F32, I32):
                value = x
            case _:
                return None
    match value.x:
        case Mul(x, Div(steps, largest) as factor) if _spans_int8(steps) and _is_largest(largest, x):
            return _Scaled(x, Mul, factor)
        case Div(x, factor):
            match _without_underflow_guard(factor):
                case Div(largest, steps) if _spans_int8(steps) and _is_largest(largest, x):
                    return _Scaled(x, Div, factor)
    return None


def _spans_int8(steps: Value) -> bool:
    return steps.scalar is not None and 127 <= steps.scalar <= 128


def _is_largest(largest: Value, x: Value) -> bool:
    """Whether it is the largest magnitude of `x` along some axes, perhaps kept from being zero."""
    match largest:
        case Add(inner, epsilon) | Maximum(inner, epsilon) if _is_tiny(epsilon):
            largest = inner
    return isinstance(largest, Max) and isinstance(largest.x, Abs) and largest.x.x is x and largest.rank == x.rank


def _without_underflow_guard(step: Value) -> Value:
    match step:
        case ops.Select(ops.Less(inner, epsilon), _, same) if same is inner and _is_tiny(epsilon):
            return inner
    return step


def _is_tiny(x: Value) -> bool:
    return x.scalar is not None and 0 <= x.scalar <= _LARGEST_EPSILON
