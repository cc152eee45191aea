"""XNNPACK has no select, and the builtin one is slow to broadcast. A small mask can often be added or multiplied."""

import math

from jax2tflite.emitter.ir import F32, Analysis, Value, b, ops, rule
from jax2tflite.emitter.ir.facts import LARGEST


@rule
def mask_by_arithmetic(node: ops.Select, *, facts: Analysis) -> Value | None:
    mask, yes, no = node.inputs
    keep, x, fill = (mask, yes, no.scalar) if no.scalar is not None else (~mask, no, yes.scalar)
    if (
        node.dtype != F32
        or fill is None
        or x.shape != node.shape
        or (keep.shape == node.shape and not keep.is_constant)
    ):
        return None
    if math.isnan(fill):
        return x + b.where(keep, -0.0, fill)
    # What is only known to be finite is left alone: the padding of an input may well not be.
    if facts(x).may_be_nan or facts(x).magnitude >= LARGEST:
        return None
    is_absorbed = facts(x).magnitude < abs(fill) * 2**-26
    return (x if is_absorbed else x * b.cast(keep, F32)) + b.where(keep, -0.0, fill)
