"""Guards around kernels that treat NaN, infinity or zero in their own way. See docs/numerics.md."""

import math

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Program, Rules, Value, b, constant, ops, rule
from jax2tflite.schemas import Options


def add_guards(program: Program, options: Options) -> Program:
    return (_FAST if options.numerics == "fast" else _STRICT)(program)


def may_be_zero(x: Value) -> bool:
    """Unless an epsilon was added."""
    return not (isinstance(x, ops.Add) and (x.y.scalar or 0) > 0)


@rule
def root_of_zero(node: ops.Rsqrt) -> Value | None:
    """XNNPACK's RSQRT of 0 is NaN, which a later `minimum` or reciprocal would not make finite again."""
    return 1 / b.sqrt(node.x) if may_be_zero(node.x) else None


@rule
def either_nan(node: ops.Maximum | ops.Minimum) -> Value | None:
    x, y = node.inputs
    return b.where(b.is_nan(x), x, b.where(b.is_nan(y), y, node)) if node.dtype == F32 else None


@rule
def lost_nan(node: ops.Exp | ops.Sign | ops.Tanh | ops.Logistic | ops.Floor | ops.Ceil | ops.Round) -> Value | None:
    return b.where(b.is_nan(node.x), node.x, node) if node.dtype == F32 else None


@rule
def ends_of_the_range(node: ops.Log | ops.Sqrt | ops.Rsqrt) -> Value:
    """XNNPACK's LOG and SQRT go wrong on the largest floats, so those are scaled down first."""
    x, huge = node.x, node.x > 2.0**100
    scaled = b.where(huge, x * 2.0**-32, x)
    if isinstance(node, ops.Log):
        ordinary, at_zero = b.log(scaled) + b.where(huge, 32 * math.log(2), 0), constant(-np.inf, F32)
    else:
        ordinary, at_zero = b.sqrt(scaled) * b.where(huge, 2.0**16, 1), x
    guarded = b.where(x > 0, b.where(x < np.inf, ordinary, x), b.where(b.equal(x, 0), at_zero, np.nan))
    return 1 / guarded if isinstance(node, ops.Rsqrt) else guarded


@rule
def large_angles(node: ops.Sin | ops.Cos) -> Value:
    """XNNPACK reduces only moderate angles well. A float modulus is exact, and the rest of 2 pi is taken off after."""
    angle, turn = node.x, float(np.float32(2 * math.pi))
    rest = abs(angle) % turn
    reduced = (rest - (abs(angle) - rest) * (2 * math.pi / turn - 1) % turn) * b.sign(angle)
    return b.where(abs(angle) < np.inf, node.replace(x=b.where(abs(angle) < 1024, angle, reduced)), np.nan)


@rule
def extremes(node: ops.Max | ops.Min | ops.MaxPool | ops.SegmentMax | ops.SegmentMin) -> Value | None:
    """The same op, on each element's class, tells when the answer is not finite."""
    if (x := node.x).dtype != F32:
        return None
    nan_class = -2 if isinstance(node, ops.Min | ops.SegmentMin) else 2
    found = node.replace(x=b.where(b.is_nan(x), nan_class, b.where(abs(x) < np.inf, 0, b.where(x > 0, 1, -1))))
    special = b.where(b.equal(found, nan_class), np.nan, b.where(found > 0, np.inf, -np.inf))
    return b.where(b.equal(found, 0), node, special)


@rule
def first_nan(node: ops.Position) -> Value | None:
    if node.x.dtype != F32:
        return None
    is_nan = b.is_nan(node.x)
    return b.where(b.reduce(ops.AnyTrue, is_nan, [node.axis]), ops.Argmax(b.cast(is_nan, I32), node.axis), node)


_FAST = Rules(root_of_zero, once=True)
_STRICT = Rules(either_nan, lost_nan, ends_of_the_range, large_angles, extremes, first_nan, once=True)
