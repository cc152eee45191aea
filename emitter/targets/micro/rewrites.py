"""Decompositions of the ops that TFLite Micro lacks. Most of its kernels take only floats, and quantized numbers."""

import numpy as np

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import BOOL, F32, I32, Rules, Value, b, dims, fusion, ops, ranges, rule
from jax2tflite.emitter.lowering.reduction import pairwise
from jax2tflite.emitter.passes.driver import is_fast
from jax2tflite.emitter.passes.legalize import decompositions
from jax2tflite.emitter.passes.legalize.decompositions import EXACT_IN_FLOAT32
from jax2tflite.schemas import Options

MOST_PARTS = 10
"""The most operands that one concatenation takes."""

_HALF_A_WORD = 1 << 16
_NORMAL_LOGIT = [3.6230638e-9, -2.6820982e-7, 7.9723221e-6, -1.1082766e-4, -6.4721815e-5, 0.072665786, 1.59577]


def _is_exact_as_float(x: Value, terms: int = 1) -> bool:
    """Whether float32 represents a sum of `terms` of these integers exactly."""
    return ranges.within(x, -(EXACT_IN_FLOAT32 // terms), EXACT_IN_FLOAT32 // terms)


@rule
def _integer_position(node: ops.Position) -> Value | None:
    if node.x.dtype != I32:
        return None
    return node.on([b.cast(node.x, F32)]) if _is_exact_as_float(node.x) else decompositions.first_extreme.function(node)


@rule
def _fixed_shift(node: ops.ShiftRight) -> Value | None:
    if (by := node.y.scalar) is None:
        return None
    shifted = -b.cast(node.x < 0, I32) if by == 31 else b.apply(ops.FloorDiv, node.x, 1 << by)
    return b.broadcast_to(shifted, node.shape)


@rule
def _bits_of_a_float(node: ops.Bitcast, *, options: Options) -> Value | None:
    """A float's bits, as a sort key. A binary search finds the exponent. All NaNs get the same bits."""
    if (node.x.dtype, node.dtype) != (F32, I32) or not is_fast(options):
        return None
    size, largest = abs(node.x), np.finfo(F32).max
    rest, exponent = b.where(size < 1, size * 2.0**126, size), b.where(size < 1, 0, 126, I32)
    for step in (64, 32, 16, 8, 4, 2, 1):
        is_large = rest >= 2.0**step
        rest, exponent = b.where(is_large, rest * 2.0**-step, rest), exponent + b.cast(is_large, I32) * step
    finite = exponent * 2**23 + b.cast(rest * 2.0**23, I32)
    bits = b.where(size <= largest, finite, b.where(size > largest, 0x7F800000, 0x7FC00000, I32))
    return bits + b.cast((node.x < 0) | (1 / node.x < 0), I32) * -(2**31)


COMPOUND = Rules(*decompositions.FOR_DEVICES, _integer_position, _fixed_shift, _bits_of_a_float)
"""These make ops that `ON_INTEGERS` rewrites."""


@rule
def _reduction(node: ops.Sum | ops.Max | ops.Min | ops.Product, *, original: Value) -> Value | None:
    if node.dtype != I32 and not isinstance(node, ops.Product):
        return None
    count = dims.product(node.x.shape[axis] for axis in node.axes)
    terms = count if isinstance(node, ops.Sum) else 1
    if not (isinstance(node, ops.Product) or dims.is_symbolic(terms)) and _is_exact_as_float(original.inputs[0], terms):
        return b.cast(node.on([b.cast(node.x, F32)]), I32)
    return pairwise(node.repeats, node.x, node.axes) if node.repeats and not dims.is_symbolic(count) else None


@rule
def _moved_as_floats(node: ops.Transpose | ops.Gather, *, original: Value) -> Value | None:
    """An integer that float32 may not represent exactly is moved as two 16-bit halves."""

    def moved(part: Value) -> Value:
        return b.cast(node.replace(x=b.cast(part, F32)), I32)

    if node.dtype != I32:
        return decompositions.as_numbers(node) if node.dtype == BOOL else None
    if _is_exact_as_float(original):
        return moved(node.x)
    high = node.x / _HALF_A_WORD
    return moved(high) * _HALF_A_WORD + moved(node.x - high * _HALF_A_WORD)


@rule
def _updated_booleans(node: ops.UpdateSlice) -> Value | None:
    return decompositions.as_numbers(node, I32) if node.dtype == BOOL else None


@rule
def _floor_division(node: ops.FloorDiv | ops.FloorMod, *, original: Value) -> Value | None:
    """DIV rounds towards zero, which is one too high where the remainder and the divisor differ in sign."""
    if node.dtype != I32:
        return None
    x, y = node.inputs
    quotient, rest = x / y, x - x / y * y
    if not all(ranges.within(each, 0, 2**31 - 1) for each in original.inputs):
        is_over = rest < 0 if (y.scalar or 0) > 0 else b.not_equal(rest, 0) & b.not_equal(rest < 0, y < 0)
        quotient, rest = quotient - b.cast(is_over, I32), rest + b.cast(is_over, I32) * y
    return quotient if isinstance(node, ops.FloorDiv) else rest


@rule
def _negated_integer(node: ops.Neg) -> Value | None:
    return 0 - node.x if node.dtype == I32 else None


ON_INTEGERS = Rules(_reduction, _moved_as_floats, _updated_booleans, _floor_division, _negated_integer, once=True)


@fusion
def reduction_of_many_parts(node: ops.Mean | ops.Sum | ops.Max) -> Value | None:
    """Such as that of an unrolled loop's outputs. Reducing them a group at a time frees each group's memory.

    The earliest group comes last, which is where Vela starts.
    """
    match node.x:
        case ops.Concatenate(parts, axis) if len(parts) > MOST_PARTS and axis in node.axes:
            size = max(n for n in range(1, MOST_PARTS + 1) if len(parts) % n == 0)
            if size > 1 and len({x.shape for x in parts}) == 1:
                groups = [b.concatenate(parts[i : i + size], axis) for i in range(0, len(parts), size)]
                return node.replace(x=b.concatenate([node.replace(x=x) for x in reversed(groups)], axis))
    return None


@rule
def _any(node: ops.AnyTrue) -> Value:
    return ~ops.AllTrue(~node.x, node.axes)


@rule
def _few_parts(node: ops.Concatenate) -> Value:
    parts = list(node.parts)
    while len(parts) > MOST_PARTS:
        parts[:MOST_PARTS] = [b.concatenate(parts[:MOST_PARTS], node.axis)]
    return node.replace(parts=tuple(parts))


@rule
def _gelu(node: ops.Gelu, *, options: Options) -> Value | None:
    """x * logistic(g(x)). For the exact one, g is a least-squares fit, and the error is under 1e-7 |x|."""
    if options.quantize == "int8" and not node.free and targets.named(options.target).has("GELU", "int8"):
        return None
    if node.approximate:
        return decompositions.tanh_gelu(node.x)
    near = b.clip(node.x, -6, 6)
    return node.x * ops.Logistic(near * b.polynomial(near * near, _NORMAL_LOGIT))


@rule
def _power(node: ops.Pow) -> Value | None:
    """exp(y * log(x)) needs a positive base. Powers with a constant integer exponent are already products."""
    x, y = node.inputs
    is_plain = node.dtype == F32 and ((y.scalar is not None and y.scalar % 1) or (x.scalar or 0) > 0)
    return b.exp(b.log(x) * y) if is_plain else None


@rule
def _choice(node: ops.Select) -> Value | None:
    """TFLite Micro's SELECT_V2 takes only floats."""
    condition, yes, no = node.inputs
    if node.dtype == BOOL:
        return (condition & yes) | (~condition & no)
    return no + b.cast(condition, I32) * (yes - no) if node.dtype == I32 else None


@rule
def _sign(node: ops.Sign) -> Value:
    return b.cast(node.x > 0, node.dtype) - b.cast(node.x < 0, node.dtype)


SIMPLE = Rules(_any, _few_parts, _gelu, _power, _choice, _sign, once=True)
