"""Rounds a float to the precision of a narrower type, without changing its own type."""

import ml_dtypes
import numpy as np

from jax2tflite.emitter.ir import DType, Value, b, dtypes


def _round_mantissa(size: Value, kept_bits: int) -> Value:
    """Round to nearest, ties to even, by integer arithmetic on the bits of a non-negative float."""
    dropped = int(np.finfo(size.dtype).nmant) - kept_bits
    if dropped <= 0:
        return size
    word = b.bitcast(size, dtypes.integer(dtypes.bits(size.dtype), signed=True))
    raised = word + (word >> dropped) % 2 + (2 ** (dropped - 1) - 1)
    return b.bitcast((raised >> dropped) * 2**dropped, size.dtype)


def _with_sign_of(x: Value, size: Value) -> Value:
    """Zeros and NaN pass unchanged."""
    return b.where(x > 0, size, b.where(x < 0, size * -1, x))


def _with_denormals(size: Value, rounded: Value, least_normal: float, mantissa_bits: int) -> Value:
    """Below the normal range, values are evenly spaced."""
    step = least_normal / 2**mantissa_bits
    return b.where(size < least_normal, b.round_even(size * (1 / step)) * step, rounded)


def round_to(x: Value, mantissa_bits: int, exponent_bits: int | None, dtype: DType) -> Value:
    """StableHLO's `reduce_precision` of a `dtype`. Outside a reduced exponent range, values become infinite or 0."""
    size, info = _round_mantissa(abs(x), mantissa_bits), ml_dtypes.finfo(dtype)
    if exponent_bits is None and info.nexp < 8:
        size = _with_denormals(abs(x), size, float(info.smallest_normal), mantissa_bits)
    if exponent_bits is not None:
        bias = 2 ** (exponent_bits - 1) - 1
        size = b.where(size >= 2.0 ** (bias + 1), np.inf, b.where(size < 2.0 ** (1 - bias), 0, size))
    return _with_sign_of(x, size)


def round_like(x: Value, dtype: DType) -> Value:
    """The float32 that a cast to the narrow `dtype` and back would give."""
    info = ml_dtypes.finfo(dtype)
    size = _round_mantissa(abs(x), int(info.nmant))
    if info.nexp < 8:
        size = _with_denormals(abs(x), size, float(info.smallest_normal), int(info.nmant))
        size = b.where(size > float(info.max), float(np.array(np.inf).astype(dtype)), size)
    return _with_sign_of(x, size)
