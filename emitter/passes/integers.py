"""Builds the integer and boolean ops that have no classic kernel from those that do.

There is no AND, OR or left shift, no integer matrix product, and int64 has only +, -, *, modulus and comparisons.
"""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims, dtypes, ranges
from jax2tflite.emitter.ir.dtypes import BOOL, F32, I32, I64
from jax2tflite.emitter.ir.graph import Value, apply, constant, is_discrete, make
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate

_EXACT_IN_FLOAT32 = 2**24


def expand_integers(program: Program) -> Program:
    def visit(node: Value, inputs: list[Value]) -> Value:
        result = _expanded(node, inputs) if inputs and is_discrete(inputs[0]) else None
        return b.broadcast_to(result, node.shape) if result else rebuild(node, inputs)

    return translate(program, visit)


def _expanded(node: Value, inputs: list[Value]) -> Value | None:
    """Facts are asked of the node's own inputs, as those have not lost their ranges to an expansion."""
    x, y = inputs[0], inputs[-1]
    if x.dtype == BOOL and node.op not in ("argmax", "argmin", "top_k"):
        if node.op == "pad":
            return b.not_equal(rebuild(node, (b.cast(each, I32) for each in inputs)), 0)
        return b.not_equal(x, y) if node.op == "xor" else None
    match node.op:
        case "not":
            return -1 - x
        case "abs":
            return b.maximum(x, -x)
        case "shift_left":
            return x * _power_of_two(y)
        case "and" if (mask := y.scalar) is not None and 0 < mask < dtypes.limits(x.dtype)[1] and not mask & mask + 1:
            return x % (mask + 1)
        case "or" if _disjoint(*node.inputs) or _disjoint(*node.inputs[::-1]):
            return x + y
        case "and" | "or" | "xor":
            return _bitwise(node.op, x, y)
        case "shift_right" | "shift_right_unsigned":
            return _shift_right(x, y, node.op == "shift_right" or ranges.bounds(node.inputs[0])[0] == 0)
        case "div" | "floor_div" if x.dtype == I64:
            return _long_division(x, y, node.op)
        case "argmax" | "argmin" if x.dtype == I64:
            best = b.reduce(node.op[3:], x, [node.attrs["axis"]], keepdims=True)
            return make("argmax", b.cast(b.equal(x, best), I32), **node.attrs)
        case "argmax" | "argmin" | "top_k" if x.dtype == BOOL:
            return rebuild(node, [b.cast(x, I32)])
        case "matmul":
            return _product(x, y, *(_magnitude(each) for each in node.inputs))
    return None


def _power_of_two(exponent: Value) -> Value:
    """It wraps, so 2 to the word's width is 0."""
    width = dtypes.bits(exponent.dtype)
    table = np.array([2**n % 2**width for n in range(width + 1)], np.uint64).astype(exponent.dtype)
    return b.gather(constant(table), b.cast(exponent, I32))


def _disjoint(high: Value, low: Value) -> bool:
    """Whether `low` lies wholly in the zero bits at the bottom of `high`, as in a rotation."""
    if high.op == "shift_left" and high.inputs[1].scalar is not None:
        return ranges.within(low, 0, 2 ** high.inputs[1].scalar - 1)
    return bool(high.scalar) and ranges.within(low, 0, (high.scalar & -high.scalar) - 1)


def _halves(x: Value) -> list[Value]:
    return b.unstack(make("bitcast", x, dtype=I32), -1)


def _bitwise(op: str, x: Value, y: Value) -> Value:
    if x.dtype == I64:
        return make("bitcast", b.stack([_bitwise(op, *pair) for pair in zip(_halves(x), _halves(y))], -1), dtype=I64)
    if op == "xor":
        return x ^ y
    # x + y = 2 (x & y) + (x ^ y). Halve each term, so that the top bit is not lost.
    both = (x >> 1) + (y >> 1) + (x % 2) * (y % 2) - ((x ^ y) >> 1)
    return both if op == "and" else x + y - both


def _shift_right(x: Value, by: Value, fill_with_sign: bool) -> Value:
    if x.dtype == I32:
        return x >> by if fill_with_sign else (x >> by) - (x >> 31) * _power_of_two(32 - by)
    (low, high), by = _halves(x), b.cast(by, I32)

    def widened(half: Value, amount: Value, signed: bool) -> Value:
        shifted = b.cast(_shift_right(half, amount, signed), I64)
        return shifted if signed else shifted % 2**32

    near, far = b.minimum(by, 31), b.maximum(by - 32, 0)
    upper = widened(high, constant(0, I32), fill_with_sign) * _power_of_two(b.cast(32 - near, I64))
    return b.where(by < 32, upper + widened(low, near, False), widened(high, far, fill_with_sign))


def _long_division(x: Value, y: Value, op: str) -> Value:
    """Once the modulus is taken off, the division is exact, and each float estimate adds 21 bits of its quotient."""
    if all(ranges.within(each, 1 - 2**31, 2**31 - 1) for each in (x, y)):
        return b.cast(apply(op, b.cast(x, I32), b.cast(y, I32)), I64)
    modulus = x % y
    overshot = b.not_equal(modulus, 0) & b.not_equal(x < 0, y < 0)
    rest, quotient = x - b.where(overshot, modulus - y, modulus), b.full((), 0, I64)
    for _ in range(4):
        estimate = b.round_even(b.cast(rest, F32) / b.cast(y, F32) * (1 - 2**-22))
        step = b.cast(estimate, I64)
        rest, quotient = rest - step * y, quotient + step
    return quotient if op == "div" else quotient - b.cast(overshot, I64)


def _magnitude(x: Value) -> int:
    low, high = ranges.bounds(x)
    return max(-low, high, 1) if dims.is_static((low, high)) else _EXACT_IN_FLOAT32


def _product(x: Value, y: Value, x_most: int, y_most: int) -> Value:
    """Small integers multiply exactly as floats, in runs short enough for the sums to stay exact."""
    length, run = x.shape[-1], _EXACT_IN_FLOAT32 // (x_most * y_most)
    if dims.is_symbolic(length) or length > 64 * run:
        return b.reduce("sum", b.expand_dims(x, -1) * b.expand_dims(y, -3), [-2])

    def cut(each: Value, axis: int, start: int) -> Value:
        return b.slice_axis(b.cast(each, F32), axis, start, min(start + run, length))

    parts = [b.cast(b.matmul(cut(x, -1, start), cut(y, -2, start)), x.dtype) for start in range(0, length, run)]
    return sum(parts[1:], parts[0])
