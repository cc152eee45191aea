"""Fourier transforms of any length, as matrix products, which XNNPACK runs. RFFT2D takes only powers of two.

A short transform is one product. Cooley-Tukey splits a long one into short ones, and Bluestein's algorithm turns a
large prime length into a convolution of a length that splits. JAX exports no transform of a symbolic length.
"""

import math

import numpy as np

from jax2tflite.emitter.ir import Shape, Value, b, constant, dims, dtypes
from jax2tflite.emitter.ir.dtypes import C64, C128, I32, I64, DType
from jax2tflite.emitter.lowering.linalg.matrices import times
from jax2tflite.emitter.lowering.registry import lowers

_SHORT = 64
_LARGEST_FACTOR = 128


@lowers("fft")
def fft(x: Value, *, fft_type: str, fft_length: Shape) -> Value:
    *outer, length = fft_length
    sign, scale = 1 if fft_type.startswith("I") else -1, 1 / max(1, math.prod(fft_length))
    if fft_type == "IRFFT":
        return _real_signal(_along_outer_axes(x, len(outer), sign), length, scale)
    if fft_type == "RFFT":
        return _along_outer_axes(_half_spectrum(x), len(outer), sign)
    result = _along_outer_axes(_transform(x, length, sign, length), len(outer), sign)
    return times(result, scale) if sign > 0 else result


def _along_outer_axes(x: Value, count: int, sign: int) -> Value:
    for axis in range(x.rank - 1 - count, x.rank - 1):
        length = x.shape[axis]
        x = b.move_axis(_transform(b.move_axis(x, axis, -1), length, sign, length), -1, axis)
    return x


def _half_spectrum(x: Value) -> Value:
    """The first bin, and for an even length the last, are exactly real: their phase is not left to rounding."""
    length = x.shape[-1]
    spectrum = _transform(x, length, -1, length // 2 + 1)
    inner = b.slice_axis(b.imag(spectrum), -1, 1, (length + 1) // 2)
    return b.complex_(b.real(spectrum), b.pad_axis(inner, -1, 1, 1 - length % 2))


def _real_signal(spectrum: Value, length: int, scale: float) -> Value:
    """The inverse real FFT. Each bin also counts for its conjugate, except DC and Nyquist, which count as real."""
    bins = b.iota(spectrum.shape[-1])
    mirrored = b.cast((bins > 0) & (bins * 2 < length), dtypes.part(spectrum.dtype)) * scale
    weighted = b.complex_(b.real(spectrum) * (mirrored + scale), b.imag(spectrum) * (mirrored * 2))
    return b.real(_transform(weighted, length, 1, length))


def _complex_type(x: Value) -> DType:
    return C128 if dtypes.part(x.dtype) == dtypes.F64 else C64


def _twiddles(powers: Value, length: int, dtype: DType) -> Value:
    """exp(2 pi i powers / length). A small table is a constant; a large one is computed by the model."""
    powers = (powers + length // 2) % length - length // 2
    if powers.is_constant:
        return constant(np.exp(2j * np.pi / length * powers.data).round(15), dtype)
    angles = b.cast(powers, dtypes.part(dtype)) * (2 * math.pi / length)
    return b.complex_(b.cos(angles), b.sin(angles))


def _products(rows: int, columns: int) -> Value:
    return b.iota(rows, 0, 2) * b.iota(columns, 1, 2)


def _transform(x: Value, length: int, sign: int, count: int) -> Value:
    """The first `count` sums of x[j] exp(2 pi i sign j k / length), along the last axis.

    `x` may be real, and may be shorter than `length`. No work is spent on its zeros, or on sums that are not wanted.
    """
    *batch, given = x.shape
    if x.size == 0:
        return b.full((*batch, count), 0, _complex_type(x))
    x = b.reshape(x, (dims.product(batch), given))
    if length > _SHORT and (factor := _factor(length)):
        result = _cooley_tukey(x, factor, length // factor, sign, count)
    elif length > _LARGEST_FACTOR:
        result = _bluestein(x, length, sign, count)
    else:
        result = _by_definition(x, length, sign, count)
    return b.reshape(result, (*batch, count))


def _factor(length: int) -> int | None:
    """The factor that splits the length most evenly over the fewest stages. None if it has no small factor."""
    stages = math.ceil(math.log2(length) / math.log2(_SHORT))
    factors = (factor for factor in range(2, min(length, _LARGEST_FACTOR + 1)) if length % factor == 0)
    return min(factors, key=lambda factor: abs(math.log(factor) - math.log(length) / stages), default=None)


def _by_definition(x: Value, length: int, sign: int, count: int) -> Value:
    matrix = _twiddles(_products(x.shape[1], count) * sign, length, _complex_type(x))
    if dtypes.is_complex(x.dtype):
        return b.matmul(x, matrix)
    return b.complex_(b.matmul(x, b.real(matrix)), b.matmul(x, b.imag(matrix)))


def _cooley_tukey(x: Value, rows: int, columns: int, sign: int, count: int) -> Value:
    """Lay the signal out as a matrix, transform the columns, apply the twiddle factors, and transform the rows."""
    batch, given = x.shape
    filled, wanted = dims.ceil_div(given, columns), dims.ceil_div(count, rows)
    x = b.reshape(b.pad_axis(x, 1, 0, filled * columns - given), (batch, filled, columns))
    x = _transform(b.move_axis(x, 1, 2), rows, sign, rows)
    x = x * _twiddles(_products(columns, rows) * sign, rows * columns, x.dtype)
    x = _transform(b.move_axis(x, 1, 2), columns, sign, wanted)
    return b.slice_axis(b.regroup(x, [0], [2, 1]), 1, 0, count)


def _bluestein(x: Value, length: int, sign: int, count: int) -> Value:
    """2 j k = j^2 + k^2 - (k - j)^2 makes the sum a convolution, which any longer transform can do."""
    dtype, given = _complex_type(x), x.shape[1]
    least = given + count - 1
    longer = min(odd << (dims.ceil_div(least, odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))

    def chirp(places: Value, sign: int) -> Value:
        wide = b.cast(places, I64)
        return _twiddles(b.cast(wide * wide % (2 * length), I32) * sign, 2 * length, dtype)

    places = b.iota(longer)
    kernel = times(chirp(b.where(places < count, places, longer - places), -sign), 1 / longer)
    spectrum = _transform(b.cast(x, dtype) * chirp(b.iota(given), sign), longer, -1, longer)
    return _transform(spectrum * _transform(kernel, longer, -1, longer), longer, 1, count) * chirp(b.iota(count), sign)
