"""A float32's bits by arithmetic, for runtimes that have no Bitcast. Every NaN becomes the usual one."""

import math

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Value, b, constant, ranges

_ONE_EXPONENT = 2**23
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def _scale(exponent: Value) -> Value:
    """What a mantissa of 1 stands for under an exponent field."""
    return b.gather(constant([2.0**-126, *(2.0**n for n in range(-126, 128)), np.inf], F32), exponent)


def is_normal(word: Value) -> bool:
    """Whether these bits are known to be those of a positive, normal number."""
    return ranges.within(word, _ONE_EXPONENT, _INFINITY - 1)


def from_bits(word: Value) -> Value:
    exponent, mantissa = word // _ONE_EXPONENT % 256, word % _ONE_EXPONENT
    size = (b.cast(mantissa, F32) * 2.0**-23 + b.cast(exponent > 0, F32)) * _scale(exponent)
    if is_normal(word):
        return size
    return b.where(b.equal(exponent, 255) & (mantissa > 0), np.nan, b.where(word < 0, -size, size))


def to_bits(x: Value) -> Value:
    size = abs(x)
    guess = b.clip(b.cast(b.clip(b.log(size) * (1 / math.log(2)) + 127.5, 1, 254), I32), 1, 254)
    exponent = b.maximum(guess - b.cast(size < _scale(guess), I32), 1)
    finite = (exponent - 1) * _ONE_EXPONENT + b.cast(size / _scale(exponent) * _ONE_EXPONENT, I32)
    word = b.where(b.is_nan(x), _NAN, b.where(size < np.inf, finite, _INFINITY))
    return word + b.where((x < 0) | (1 / x < 0), -(2**31), 0, I32)
