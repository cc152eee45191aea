"""Fuses the few ops that libraries write out into the kernels that do them at once. These assume finite results."""

import numpy as np

from jax2tflite.emitter.ir import F32, Value, b, dims, ops, rule
from jax2tflite.emitter.ir.ops import AlongRows, Div, Exp, Log, Max, Mul, Reshape, Sub, Sum


def _along(op: type[AlongRows], shifted: Value, axis: int) -> Value:
    """The kernel subtracts the maximum itself."""
    match shifted:
        case Sub(x, Max(same, axes)) if same is x and axes == (axis,):
            shifted = x
    return b.move_axis(op(b.move_axis(shifted, axis, -1)), -1, axis)


@rule
def softmax(node: Div) -> Value | None:
    match node:
        case Div(Exp(shifted), Sum(same, [axis])) if same is node.x:
            return _along(ops.Softmax, shifted, axis)


@rule
def log_softmax(node: Sub) -> Value | None:
    match node:
        case Sub(shifted, Log(Sum(Exp(same), [axis]))) if same is shifted:
            return _along(ops.LogSoftmax, shifted, axis)


@rule
def mean(node: Div) -> Value | None:
    match node:
        case Div(Sum(x, axes) | Reshape(Sum(x, axes)), count) if node.dtype == F32:
            is_count = count is b.full((), dims.product(x.shape[axis] for axis in axes), F32)
            return b.reshape(ops.Mean(x, axes), node.shape) if is_count else None


@rule
def square(node: Mul) -> Value | None:
    return ops.Square(node.x) if node.x is node.y and node.dtype == F32 else None


def _is_product(x: Value) -> bool:
    """A matrix product, perhaps scaled, shifted or moved. Its elements are taken to be finite."""
    match x:
        case Reshape(inner) | ops.Transpose(inner):
            return _is_product(inner)
        case ops.Add(inner, shift) | Sub(inner, shift) if shift.is_constant and np.isfinite(shift.data).all():
            return _is_product(inner)
        case Mul(inner, scale) | Div(inner, scale) if scale.scalar:
            return _is_product(inner)
    return isinstance(x, ops.Matmul)


@rule
def mask_by_arithmetic(node: ops.Select) -> Value | None:
    """where(mask, x, fill) with a small mask: XNNPACK has no select, and the builtin one is slow to broadcast."""
    if node.dtype != F32:
        return None
    mask, yes, no = node.inputs
    keep, x, fill = (mask, yes, no.scalar) if no.scalar is not None else (~mask, no, yes.scalar)
    if fill is None or x.shape != node.shape or (keep.shape == node.shape and not keep.is_constant):
        return None
    # NaN absorbs any number, and so does -1e30 any score.
    if np.isnan(fill) or (_is_product(x) and abs(fill) >= 1e30):
        return x + b.where(keep, -0.0, fill)
    return x * b.cast(keep, F32) + b.where(keep, 0, fill) if _is_product(x) else None
