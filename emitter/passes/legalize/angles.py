"""Exact range reduction for sines and cosines.

XNNPACK's SIN and COS are right to 1e-6 for moderate angles. That is too coarse for a result near zero that the program
divides by, as `tan` does, and for large angles they return any number. Only on [-pi/2, pi/2] does SIN keep its
relative precision.
"""

import math
from collections.abc import Set
from functools import cache

import numpy as np

from jax2tflite.emitter.ir import F32, I32, I64, Analysis, Array, Program, Rules, Value, b, constant, ops, rule
from jax2tflite.emitter.ir.loops import branch

_MODERATE = 2.0**13
_QUARTER_TURN, _HALF_TURN = 2**62, -(2**63)
"""An int64 holds an angle in units of 2^-64 turns, so that whole turns drop out as it wraps."""


def reduce_angles(program: Program) -> Program:
    sinusoids, facts = [x for x in program.values if isinstance(x, ops.Sin | ops.Cos)], Analysis(program)
    return Rules(_of_a_reduced_angle, once=True)(program, exact={x.x for x in sinusoids if facts.shows_small_errors(x)})


@rule
def _of_a_reduced_angle(
    node: ops.Sin | ops.Cos, *, original: ops.Unary, facts: Analysis, exact: Set[Value]
) -> Value | None:
    """Reduce the angle first. That runs outside XNNPACK, so a branch skips it if every angle is moderate."""
    angle, largest = node.x, facts(node.x).magnitude
    if largest <= (_MODERATE if original.x not in exact else 1):
        return None
    precise = b.sin(_with_the_same_sine(angle, is_cosine=isinstance(node, ops.Cos)))
    if original.x in exact or not angle.rank:
        return precise
    return branch(b.reduce(ops.Max, abs(angle), range(angle.rank)) <= _MODERATE, [node], [precise])[0]


def _with_the_same_sine(angle: Value, is_cosine: bool) -> Value:
    """The angle in [-pi/2, pi/2] whose sine is the sine of `angle`, or its cosine. This is Payne-Hanek reduction."""
    bits = b.bitcast(abs(angle), I32)
    exponent = bits >> 23
    mantissa = bits - (exponent - 1) * 2**23
    whole, fraction = (b.gather(constant(table), exponent) for table in _turns_per_unit())
    turns = b.cast(mantissa, I64) * whole + b.cast(b.cast(mantissa, F32) * fraction, I64)
    turns = turns + _QUARTER_TURN if is_cosine else turns
    folded = b.where(turns + _QUARTER_TURN < 0, _HALF_TURN - turns, turns)
    reduced = b.cast(folded, F32) * (2 * math.pi / 2**64) + angle * 0  # NaN, unless the angle is finite
    return reduced if is_cosine else b.where(abs(angle) < 1, angle, reduced * b.sign(angle))


@cache
def _turns_per_unit() -> tuple[Array, Array]:
    """For each exponent of float32, the angle of one unit of the mantissa: as an int64, and the fraction left over."""
    one, spare = 1 << 400, 32

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(100))

    turn = 8 * (4 * arccot(5) - arccot(239))  # Machin's formula
    units = [(one << (exponent + 64 + spare)) // (turn << 150) for exponent in range(256)]
    whole = np.array([(each >> spare) % 2**64 for each in units], np.uint64).view(I64)
    return whole, np.array([each % 2**spare / 2**spare for each in units], F32)
