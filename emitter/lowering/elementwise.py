"""Arithmetic, comparison, rounding and conversion."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from jax2tflite.emitter.ir import BOOL, I32, Value, apply, b, dims, dtypes, ops, ranges
from jax2tflite.emitter.ir.rounding import round_to
from jax2tflite.emitter.lowering.registry import Region, Types, in_float32, lowers, lowers_function

_ONE_TO_ONE: dict[str, type[Value]] = {
    **{"subtract": ops.Sub, "negate": ops.Neg, "round_nearest_even": ops.Round, "floor": ops.Floor, "ceil": ops.Ceil},
    **{op.name: op for op in (ops.And, ops.Or, ops.Xor, ops.Not, ops.Real, ops.Imag, ops.Complex)},
}
# The op for numbers, and the op for booleans.
_ARITHMETIC: dict[str, tuple[type[Value], type[Value]]] = {
    "add": (ops.Add, ops.Or),
    "multiply": (ops.Mul, ops.And),
    "maximum": (ops.Maximum, ops.Or),
    "minimum": (ops.Minimum, ops.And),
}


@lowers(*_ONE_TO_ONE)
def one_to_one(*operands: Value, name: str) -> Value:
    return apply(_ONE_TO_ONE[name], *operands)


@lowers(*_ARITHMETIC)
def arithmetic(x: Value, y: Value, *, name: str) -> Value:
    return apply(_ARITHMETIC[name][x.dtype == BOOL], x, y)


@lowers("clamp")
def clamp(low: Value, x: Value, high: Value) -> Value:
    return arithmetic(arithmetic(x, low, name="maximum"), high, name="minimum")


@lowers("select")
def select(condition: Value, yes: Value, no: Value) -> Value:
    return b.where(condition, yes, no)


@lowers("convert")
def convert(x: Value, *, types: Types) -> Value:
    return b.cast(x, types[0].dtype)


@lowers("abs")
def absolute(x: Value) -> Value:
    return hypot(b.real(x), b.imag(x)) if dtypes.is_complex(x.dtype) else abs(x)


def hypot(x: Value, y: Value) -> Value:
    """sqrt(x² + y²), scaled so that the squares neither overflow nor underflow."""
    parts = abs(x), abs(y)
    large, small = b.maximum(*parts), b.minimum(*parts)
    ratio = b.where(b.equal(large, small), 1, small / large)
    return large * b.sqrt(1 + ratio * ratio)


@lowers("sign")
def sign(x: Value) -> Value:
    if not dtypes.is_complex(x.dtype):
        return b.sign(x) if dtypes.is_float(x.dtype) else b.clip(x, -1, 1)
    size = absolute(x)
    size = b.where(b.equal(size, 0), 1, size)
    return b.complex_(b.real(x) / size, b.imag(x) / size)


@lowers("is_finite")
def is_finite(x: Value) -> Value:
    return abs(x) <= float(ml_dtypes.finfo(x.dtype).max)


@lowers("round_nearest_afz")
@in_float32
def round_away_from_zero(x: Value) -> Value:
    whole = b.floor(abs(x))
    # Not floor(|x| + 0.5): that sum rounds 0.49999997 up.
    return b.sign(x) * b.where(abs(x) - whole >= 0.5, whole + 1, whole)


@lowers("reduce_precision")
def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    own = ml_dtypes.finfo(x.dtype)
    exponent = exponent_bits if exponent_bits < own.nexp else None
    if exponent is None and mantissa_bits >= own.nmant:
        return x
    return in_float32(lambda wide: round_to(wide, min(mantissa_bits, own.nmant), exponent, x.dtype))(x)


def _safe_divisor(x: Value, y: Value) -> Value:
    """Division by 0, or of the least integer by -1, crashes the interpreter. Both become division by 1."""
    unsafe = b.equal(y, 0)
    if not dtypes.is_unsigned(x.dtype):
        unsafe |= b.equal(y, -1) & b.equal(x, dtypes.limits(x.dtype)[0])
    return b.where(unsafe, 1, y)


@lowers("divide")
def divide(x: Value, y: Value) -> Value:
    if not dtypes.is_integer(x.dtype):
        return x / y
    return b.where(b.equal(y, 0), -1, x / _safe_divisor(x, y))


@lowers("remainder")
def remainder(x: Value, y: Value) -> Value:
    """The result has the sign of `x`, whereas that of FLOOR_MOD has the sign of `y`."""
    if dtypes.is_float(x.dtype):
        size = abs(x) % b.where(b.equal(y, 0), np.nan, abs(y))
        return b.where(x > 0, size, x * 0 - size)  # a zero keeps its sign
    divisor = _safe_divisor(x, y)
    if ranges.bounds(x)[0] == 0 and ranges.within(y, 0, dtypes.limits(y.dtype)[1]):
        return b.where(b.equal(y, 0), x, x % divisor)
    rest = x % divisor
    overshot = b.not_equal(rest, 0) & ((x < 0) ^ (divisor < 0))
    return b.where(b.equal(y, 0), x, b.where(overshot, rest - divisor, rest))


def _floor_divide_as_jax(x: Value, y: Value) -> Value:
    quotient = divide(x, y)
    if dtypes.is_unsigned(x.dtype):
        return quotient
    return b.where(b.not_equal(sign(x), sign(y)) & b.not_equal(remainder(x, y), 0), quotient - 1, quotient)


def _floor_mod_as_jax(x: Value, y: Value) -> Value:
    y = b.where(b.equal(y, 0), 1, y)
    rest = remainder(x, y)
    return b.where(b.not_equal(rest < 0, y < 0) & b.not_equal(rest, 0), rest + y, rest)


def _on_sizes(
    op: type[Value], formula: Callable[[Value, Value], Value], body: Region, operands: Sequence[Value]
) -> list[Value] | None:
    """Recognize JAX's `//` and `%` on symbolic dimensions, whose sign tests the dimension algebra cannot follow.

    The body becomes `op` only if it is `formula`, op for op, on unknown operands.
    """
    known = [x.known for x in operands if not x.rank and dtypes.is_integer(x.dtype)]
    sizes = [each.item() for each in known if each is not None]
    if not 2 <= len(sizes) == len(operands):
        return None
    *leading, x, y = operands
    if dims.is_static(sizes[-2:]) or x.dtype != y.dtype or y.scalar == 0:
        return None
    unknowns = [ops.Input((), x.dtype) for _ in range(2)]
    return [apply(op, x, y)] if body(*leading, *unknowns) == [formula(*unknowns)] else None


@lowers_function("floor_divide")
def floor_divide_sizes(body: Region, *operands: Value) -> list[Value] | None:
    return _on_sizes(ops.FloorDiv, _floor_divide_as_jax, body, operands)


@lowers_function("remainder")
def remainder_of_sizes(body: Region, *operands: Value) -> list[Value] | None:
    return _on_sizes(ops.FloorMod, _floor_mod_as_jax, body, operands)


def total_order(x: Value) -> Value:
    """Integers in the same order as the floats, with -0 below 0 and NaN at the ends."""
    x = b.cast(x, dtypes.F32) if dtypes.is_narrow_float(x.dtype) else x
    word = b.bitcast(x, dtypes.integer(dtypes.bits(x.dtype), signed=True))
    return b.where(word < 0, word ^ dtypes.limits(word.dtype)[1], word)


@lowers("compare")
def compare(x: Value, y: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    if compare_type == "TOTALORDER":
        x, y = total_order(x), total_order(y)
    if comparison_direction in ("EQ", "NE"):
        return (b.equal if comparison_direction == "EQ" else b.not_equal)(x, y)
    if comparison_direction in ("GT", "GE"):
        x, y = y, x
    if x.dtype == BOOL:
        x, y = b.cast(x, I32), b.cast(y, I32)
    return x < y if comparison_direction in ("LT", "GT") else x <= y
