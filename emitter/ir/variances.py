"""Recognizes variances, and the values that they normalize. Intervals alone cannot bound such a value."""

import math

from jax2tflite.emitter.ir import dims, ops
from jax2tflite.emitter.ir.value import Value

_CANCELLATION = 2**8
"""E[x²] - E[x]² can cancel to rounding noise. It is assumed not to shrink the standard deviation by more than this."""


def normalized_bound(node: Value) -> float:
    """The largest magnitude of `node`, if it is `deviation * rsqrt(variance + epsilon)`. Otherwise infinity."""
    match node:
        case ops.Mul(deviation, ops.Rsqrt(ops.Add(variance, epsilon))) if (epsilon.scalar or 0) >= 2**-100:
            match variance, deviation:
                case ops.Mean(ops.Square(x)), _ if x is deviation:
                    return 2 * math.sqrt(_count(variance))
                case _, ops.Sub(x, ops.Mean(same, axes) as mean) if same is x:
                    match clipped_difference(variance):
                        case ops.Mean(ops.Square(y)) as squares, ops.Square(also) if y is x and also is mean:
                            return _CANCELLATION * math.sqrt(_count(mean)) if squares.axes == axes else math.inf
    return math.inf


def averaged_terms(x: Value) -> int:
    """How many squares a variance averages. A finite variance is at most the largest float over that count."""
    match x:
        case ops.Reshape(inner) | ops.Broadcast(inner):
            return averaged_terms(inner)
        case ops.Add(inner, epsilon) if 0 < (epsilon.scalar or 0) <= 1:
            return averaged_terms(inner)
        case ops.Mean(inner):
            return int(_count(x)) * averaged_terms(inner) if _count(x) < math.inf else 1
    match clipped_difference(x):
        case squares, ops.Square():
            return averaged_terms(squares)
    return 1


def _count(mean: Value) -> float:
    assert isinstance(mean, ops.Mean)
    count = dims.product(mean.x.shape[axis] for axis in mean.axes)
    return math.inf if dims.is_symbolic(count) else count


def clipped_difference(x: Value) -> tuple[Value, Value] | None:
    """The operands of relu(first - second)."""
    match x:
        case ops.Relu(ops.Sub(first, second)) | ops.Activated(first, second, ops.Sub, ops.Relu):
            return first, second
    return None
