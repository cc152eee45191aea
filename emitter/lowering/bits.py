"""Shifts, bit counts and reinterpretation."""

import ml_dtypes
import numpy as np

from jax2tflite.emitter.ir import DType, Value, b, constant, dtypes, ops
from jax2tflite.emitter.lowering.registry import Types, Unlowerable, lowers


def _unsigned(dtype: DType) -> DType:
    return dtypes.integer(dtypes.bits(dtype), signed=False)


def _amount(by: Value) -> tuple[Value, Value]:
    """Whether a shift amount is less than the width, and the amount to use: width - 1 where it is not."""
    last = dtypes.bits(by.dtype) - 1
    inside = (by >= 0) & (by <= last)
    return inside, b.where(inside, b.clip(by, 0, last), last)


@lowers("shift_left")
def shift_left(x: Value, by: Value) -> Value:
    inside, by = _amount(by)
    return b.where(inside, x << by, 0)


@lowers("shift_right_logical")
def shift_right_logical(x: Value, by: Value) -> Value:
    inside, by = _amount(by)
    unsigned = _unsigned(x.dtype)
    return b.where(inside, b.cast(b.cast(x, unsigned) >> b.cast(by, unsigned), x.dtype), 0)


@lowers("shift_right_arithmetic")
def shift_right_arithmetic(x: Value, by: Value) -> Value:
    signed = dtypes.integer(dtypes.bits(x.dtype), signed=True)
    return b.cast(b.cast(x, signed) >> b.cast(_amount(by)[1], signed), x.dtype)


@lowers("popcnt")
def count_ones(x: Value) -> Value:
    """Looks up each byte."""
    word = b.cast(b.cast(x, _unsigned(x.dtype)), dtypes.U64 if dtypes.bits(x.dtype) == 64 else dtypes.U32)
    table = constant(np.bitwise_count(np.arange(256)), dtypes.I32)
    counts = [b.gather(table, b.cast((word >> low) & 255, dtypes.I32)) for low in range(0, dtypes.bits(x.dtype), 8)]
    return b.cast(sum(counts[1:], counts[0]), x.dtype)


@lowers("count_leading_zeros")
def count_leading_zeros(x: Value) -> Value:
    """Counts the powers of two that exceed the word."""
    word = b.cast(x, _unsigned(x.dtype))
    powers = constant(np.uint64(1) << np.arange(dtypes.bits(x.dtype), dtype=np.uint64), word.dtype)
    return b.cast(b.reduce(ops.Sum, b.cast(b.expand_dims(word, -1) < powers, dtypes.I32), [-1]), x.dtype)


@lowers("chlo.mulhi")
def multiply_high(x: Value, y: Value) -> Value | None:
    width = dtypes.bits(x.dtype)
    if width > 32:
        return None
    wide = dtypes.integer(max(32, 2 * width), signed=not dtypes.is_unsigned(x.dtype))
    return b.cast((b.cast(x, wide) * b.cast(y, wide)) >> width, x.dtype)


@lowers("bitcast_convert")
def bitcast_convert(x: Value, *, types: Types) -> Value:
    """Words are split and joined as unsigned integers, so that later passes see only bitcasts of one width."""
    dtype = types[0].dtype
    if x.dtype == dtype:
        return x
    if dtypes.BOOL in (x.dtype, dtype) or dtypes.is_complex(x.dtype) or dtypes.is_complex(dtype):
        raise Unlowerable("Booleans and complex numbers have no bits to reinterpret. Convert them with `astype`.")
    before, after = dtypes.bits(x.dtype), dtypes.bits(dtype)
    word = _reinterpreted(x, _unsigned(x.dtype))
    if before > after:
        word = b.expand_dims(word, -1) >> constant(np.arange(0, before, after), word.dtype)
    elif before < after:
        parts = b.unstack(b.cast(word, _unsigned(dtype)), -1)
        word = sum((part << i * before for i, part in enumerate(parts) if i), parts[0])
    return _reinterpreted(b.cast(word, _unsigned(dtype)), dtype)


def _reinterpreted(x: Value, dtype: DType) -> Value:
    if dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        return b.cast(x, dtype)
    if dtypes.is_narrow_float(dtype):
        return _decoded(x, dtype)
    return _encoded(x) if dtypes.is_narrow_float(x.dtype) else b.bitcast(x, dtype)


# Narrow floats are carried as float32, so their own bit patterns have to be computed.
def _encoded(x: Value) -> Value:
    info, width = ml_dtypes.finfo(x.dtype), dtypes.bits(x.dtype)
    wide = b.cast(x, dtypes.F32)
    word = b.bitcast(wide, dtypes.I32)
    if x.dtype == dtypes.BF16:
        return b.cast(word >> 16, _unsigned(x.dtype))
    if not np.signbit(np.array(-0.0).astype(x.dtype).astype(np.float32)):
        reason = f"The bits of {x.dtype}, which has no negative zero, are not implemented. Use another float8."
        raise Unlowerable(reason)
    mantissa = int(info.nmant)
    normal = (b.bitcast(abs(wide), dtypes.I32) >> 23 - mantissa) - (126 + int(info.minexp)) * 2**mantissa
    tiny = b.cast(b.minimum(abs(wide), float(info.smallest_normal)) * (1 / float(info.smallest_subnormal)), dtypes.I32)
    size = b.where(abs(wide) < float(info.smallest_normal), tiny, normal)
    for special, matches in ((np.inf, abs(wide) > float(info.max)), (np.nan, b.is_nan(wide))):
        size = b.where(matches, np.array(special).astype(x.dtype).view(f"u{x.dtype.itemsize}").item(), size)
    return b.cast(b.where(word < 0, size + 2 ** (width - 1), size), _unsigned(x.dtype))


def _decoded(word: Value, dtype: DType) -> Value:
    word = b.cast(word, dtypes.I32)
    if dtype == dtypes.BF16:
        return b.cast(b.bitcast(word << 16, dtypes.F32), dtype)
    if dtype != dtypes.F16:
        table = np.arange(2 ** dtypes.bits(dtype), dtype=np.uint8).view(dtype)
        return b.gather(constant(table), word)
    size = word % 2**15
    moved = b.bitcast(size * 2**13 + b.where(size >= 0x7C00, 224 << 23, 112 << 23, dtypes.I32), dtypes.F32)
    moved = b.where(size < 2**10, b.cast(size, dtypes.F32) * 2.0**-24, moved)
    return b.cast(b.where(word >= 2**15, -moved, moved), dtype)
