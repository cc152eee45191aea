"""Expands the integer and boolean ops that have no builtin kernel in older runtimes into those that do.

There is no AND, OR or left shift, no integer matrix product, and int64 has only +, -, *, modulus and comparisons.
"""

import itertools

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, I32, I64, DType, Program, Value, b, dims, dtypes, ops, ranges, translate
from jax2tflite.emitter.ir.loops import branch
from jax2tflite.emitter.passes.legalize.decompositions import EXACT_IN_FLOAT32

_DIGIT_CHUNK = EXACT_IN_FLOAT32 // 128**2
_MAX_CHUNKS, _FEW_TERMS = 64, 1 << 16


def expand_integers(program: Program) -> Program:
    def visit(node: Value, inputs: list[Value]) -> Value:
        result = _expanded(node, inputs) if inputs and inputs[0].is_discrete else None
        return b.broadcast_to(result, node.shape) if result else node.on(inputs)

    return translate(program, visit)


def _expanded(node: Value, inputs: list[Value]) -> Value | None:
    """Ranges come from the node's original inputs, since an expanded input may have lost its range."""
    x, y = inputs[0], inputs[-1]
    match node:
        case ops.Position() | ops.TopK() if x.dtype == BOOL:
            return node.on([b.cast(x, I32)])
        case ops.Pad() if x.dtype == BOOL:
            return without_a_boolean_pad(node.on(inputs))
        case _ if x.dtype == BOOL:
            return b.not_equal(x, y) if isinstance(node, ops.Xor) else None
        case ops.Not():
            return -1 - x
        case ops.Abs():
            return b.maximum(x, -x)
        case ops.ShiftLeft():
            return x * _power_of_two(y)
        case ops.And() if _is_low_mask(y):
            return x % (y.scalar + 1)
        case ops.Or(p, q) if _disjoint(p, q) or _disjoint(q, p):
            return x + y
        case ops.And() | ops.Or() | ops.Xor():
            return _bitwise(node, x, y)
        case ops.ShiftRight(own) | ops.ShiftRightUnsigned(own):
            return _shift_right(x, y, isinstance(node, ops.ShiftRight) or ranges.bounds(own)[0] == 0)
        case ops.Div() | ops.FloorDiv() if x.dtype == I64:
            return long_division(x, y, type(node))
        case ops.Position(axis=axis) if x.dtype == I64:
            best = b.reduce(node.finds, x, [axis], keepdims=True)
            return ops.Argmax(b.cast(b.equal(x, best), I32), axis)
        case ops.Matmul():
            return _product(x, y, *map(_magnitude, node.inputs))


def without_a_boolean_pad(x: Value) -> Value:
    if not isinstance(x, ops.Pad) or x.dtype != BOOL:
        return x
    return b.not_equal(x.on(b.cast(each, I32) for each in x.inputs), 0)


def _is_low_mask(x: Value) -> bool:
    """Whether `x` is a constant 2^n - 1, where 2^n fits its type."""
    return x.scalar is not None and 0 < x.scalar < dtypes.limits(x.dtype)[1] and (x.scalar + 1).bit_count() == 1


def _power_of_two(exponent: Value) -> Value:
    """2^exponent, which wraps to 0 when the exponent is the type's width."""
    width = dtypes.bits(exponent.dtype)
    table = np.array([2**n % 2**width for n in range(width + 1)], np.uint64).astype(exponent.dtype)
    return b.gather(b.constant(table), b.cast(exponent, I32))


def _disjoint(high: Value, low: Value) -> bool:
    """Whether `low` lies wholly in the zero bits at the bottom of `high`, as in a rotation."""
    if isinstance(high, ops.ShiftLeft) and high.y.scalar is not None:
        return ranges.within(low, 0, 2**high.y.scalar - 1)
    return bool(high.scalar) and ranges.within(low, 0, (high.scalar & -high.scalar) - 1)


def _halves(x: Value) -> list[Value]:
    return b.unstack(ops.Bitcast(x, dtype=I32), -1)


def _bitwise(node: Value, x: Value, y: Value) -> Value:
    if x.dtype == I64:
        return ops.Bitcast(b.stack([_bitwise(node, *pair) for pair in zip(_halves(x), _halves(y))], -1), dtype=I64)
    if isinstance(node, ops.Xor):
        return x ^ y
    # x + y = 2 (x & y) + (x ^ y). Halve each term, so that the top bit is not lost.
    both = (x >> 1) + (y >> 1) + (x % 2) * (y % 2) - ((x ^ y) >> 1)
    return both if isinstance(node, ops.And) else x + y - both


def _shift_right(x: Value, by: Value, fill_with_sign: bool) -> Value:
    if x.dtype == I32:
        # Adding the least integer turns unsigned numbers into signed ones of the same order.
        return x >> by if fill_with_sign else ((x + -(2**31)) >> by) + _power_of_two(31 - by)
    (low, high), by = _halves(x), b.cast(by, I32)

    def widened(half: Value, amount: Value, signed: bool) -> Value:
        shifted = b.cast(_shift_right(half, amount, signed), I64)
        return shifted if signed else shifted % 2**32

    near, far = b.minimum(by, 31), b.maximum(by - 32, 0)
    upper = widened(high, b.constant(0, I32), fill_with_sign) * _power_of_two(b.cast(32 - near, I64))
    return b.where(by < 32, upper + widened(low, near, False), widened(high, far, fill_with_sign))


def long_division(x: Value, y: Value, op: type[ops.Binary]) -> Value:
    """With the remainder subtracted the division is exact, and each float estimate adds 21 bits of the quotient."""
    if all(ranges.within(each, 1 - 2**31, 2**31 - 1) for each in (x, y)):
        return b.cast(b.apply(op, b.cast(x, I32), b.cast(y, I32)), I64)
    modulus = x % y
    overshot = b.not_equal(modulus, 0) & b.not_equal(x < 0, y < 0)
    rest, quotient = x - b.where(overshot, modulus - y, modulus), b.full((), 0, I64)
    for _ in range(4):
        estimate = b.round_even(b.cast(rest, F32) / b.cast(y, F32) * (1 - 2**-22))
        step = b.cast(estimate, I64)
        rest, quotient = rest - step * y, quotient + step
    return quotient if op is ops.Div else quotient - b.cast(overshot, I64)


def _magnitude(x: Value) -> int:
    low, high = ranges.bounds(x)
    return max(-low, high, 1) if dims.is_static((low, high)) else 2**31


def _product(x: Value, y: Value, x_most: int, y_most: int) -> Value:
    """Floats multiply integers exactly while the sums stay small. Large integers are multiplied digit by digit."""
    length, chunk = x.shape[-1], EXACT_IN_FLOAT32 // (x_most * y_most)
    if chunk >= _DIGIT_CHUNK or dims.at_most(length, _MAX_CHUNKS * chunk):
        return _in_chunks(x, y, chunk, x.dtype)
    terms = b.expand_dims(x, -1) * b.expand_dims(y, -3)
    if dims.at_most(terms.size, _FEW_TERMS) or dims.at_most(terms.size, 8 * (x.size + y.size)):
        return b.reduce(ops.Sum, terms, [-2])
    by_digits = b.full((), 0, x.dtype)
    for (i, first), (j, second) in itertools.product(enumerate(_digits(x, x_most)), enumerate(_digits(y, y_most))):
        if i + j < x.dtype.itemsize:
            by_digits += _in_chunks(first, second, _DIGIT_CHUNK, x.dtype) * 256 ** (i + j)
    # Most integers are far smaller than their type allows.
    x_size, y_size = (b.reduce(ops.Max, abs(b.cast(each, F32)), range(each.rank)) for each in (x, y))
    is_exact = x_size * y_size * dims.minimum(length, _DIGIT_CHUNK) < EXACT_IN_FLOAT32
    return branch(is_exact, [_in_chunks(x, y, _DIGIT_CHUNK, x.dtype)], [by_digits])[0]


def _digits(x: Value, most: int) -> list[Value]:
    """The signed digits of `x` in base 256, lowest first, each between -128 and 128."""
    digits = []
    for _ in range(min(x.dtype.itemsize - 1, (most - 1).bit_length() // 8)):
        rest = _shift_right(x + 128, b.constant(8, x.dtype), fill_with_sign=True)
        digits.append(x - rest * 256)
        x = rest
    return [*digits, x]


def _in_chunks(x: Value, y: Value, chunk: int, dtype: DType) -> Value:
    """An integer product computed in float32, which must hold the sum of any `chunk` terms exactly."""
    x, y, length = b.cast(x, F32), b.cast(y, F32), x.shape[-1]
    if dims.is_static([length]) and length <= _MAX_CHUNKS * chunk:
        cuts = ((start, min(start + chunk, length)) for start in range(0, length, chunk))
        parts = [b.cast(b.matmul(b.slice_axis(x, -1, *cut), b.slice_axis(y, -2, *cut)), dtype) for cut in cuts]
        return sum(parts[1:], parts[0])
    count, chunk = dims.maximum(dims.ceil_div(length, chunk), 1), dims.minimum(length, chunk)

    def chunks(each: Value, axis: int) -> Value:
        padded = b.pad_axis(each, axis, 0, count * chunk - length)
        return b.reshape(padded, dims.replaced(each.shape, axis, count, chunk))

    stacked = b.matmul(b.move_axis(chunks(x, x.rank - 1), -2, -3), chunks(y, y.rank - 2))
    return b.reduce(ops.Sum, b.cast(stacked, dtype), [-3])
