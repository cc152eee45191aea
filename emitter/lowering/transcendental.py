"""Exponentials, logarithms, powers and trigonometry, of real and of complex numbers."""

import math

import numpy as np

from jax2tflite.emitter.ir import Value, apply, b, dtypes, ops
from jax2tflite.emitter.ir.builder import polynomial
from jax2tflite.emitter.lowering.bits import shift_right_logical
from jax2tflite.emitter.lowering.elementwise import absolute
from jax2tflite.emitter.lowering.registry import in_float32, lowers


def _is_complex(x: Value) -> bool:
    return dtypes.is_complex(x.dtype)


def _cosh_and_sinh(x: Value) -> tuple[Value, Value]:
    up, down = expm1(x), expm1(-x)
    return (up + down) * 0.5 + 1, (up - down) * 0.5


@lowers("exponential")
def exp(x: Value) -> Value:
    if not _is_complex(x):
        return b.exp(x)
    size, angle = b.exp(b.real(x)), b.imag(x)
    return b.complex_(size * b.cos(angle), b.where(b.equal(angle, 0), 0, size * b.sin(angle)))


@lowers("exponential_minus_one")
@in_float32
def expm1(x: Value) -> Value:
    if _is_complex(x):
        grown, angle = expm1(b.real(x)), b.imag(x)
        half = b.sin(angle * 0.5)
        return b.complex_(grown * b.cos(angle) - 2 * half * half, (grown + 1) * b.sin(angle))
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(8, 0, -1)])
    return b.where(abs(x) < 0.5, series, b.exp(x) - 1)


@lowers("log")
def log(x: Value) -> Value:
    if not _is_complex(x):
        return b.log(x)
    return b.complex_(b.log(absolute(x)), b.atan2(b.imag(x), b.real(x)))


@lowers("log_plus_one")
@in_float32
def log1p(x: Value) -> Value:
    if _is_complex(x):
        real, imag = b.real(x), b.imag(x)
        size = b.where(absolute(x) < 0.5, 0.5 * log1p(real * (real + 2) + imag * imag), b.log(absolute(x + 1)))
        return b.complex_(size, b.atan2(imag, real + 1))
    # XNNPACK's logarithm is inexact near 1. There, use the series of 2 atanh(x / (2 + x)).
    ratio = x / (x + 2)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(13, 0, -2)])
    return b.where(abs(x) < 0.5, series, b.log(x + 1))


@lowers("logistic")
def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x)) if _is_complex(x) else apply(ops.Logistic, x)


@lowers("sqrt")
def sqrt(x: Value) -> Value:
    if not _is_complex(x):
        return b.sqrt(x)
    real, imag = b.real(x), b.imag(x)
    large = b.sqrt(absolute(x) * 0.5 + abs(real) * 0.5)
    small = b.where(b.equal(large, 0), 0, abs(imag) / (2 * large))
    height = b.where(real < 0, large, small)
    return b.complex_(b.where(real < 0, small, large), b.where(_sign_bit(imag), -height, height))


def _sign_bit(x: Value) -> Value:
    return b.bitcast(x, dtypes.integer(dtypes.bits(x.dtype), signed=True)) < 0


@lowers("rsqrt")
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x) if _is_complex(x) else apply(ops.Rsqrt, x)


@lowers("cbrt")
@in_float32
def cube_root(x: Value) -> Value:
    rough = b.power(abs(x), 1 / 3)
    # 1/3 is not a float, which costs large arguments a few digits. One Newton step brings them back.
    exact = rough + (abs(x) / (rough * rough) - rough) / 3
    return b.sign(x) * b.where((rough > 0) & (rough < np.inf), exact, rough)


@lowers("power")
def power(x: Value, y: Value) -> Value:
    if dtypes.is_integer(x.dtype):
        return _integer_power(x, y)
    if _is_complex(x):
        return b.where(b.equal(y, 0), 1, b.where(b.equal(x, 0), 0, exp(y * log(x))))
    if y.scalar in (1, 2, 3, 4):
        return b.broadcast_to(math.prod([x] * int(y.scalar - 1), start=x), y.shape)
    return b.power(x, y)


def _integer_power(x: Value, y: Value) -> Value:
    """By squaring. A negative power is 0, except of 1 and -1."""
    total, square = b.full((), 1, x.dtype), x
    for bit in range(dtypes.bits(y.dtype)):
        odd = b.not_equal(shift_right_logical(y, b.full((), bit, y.dtype)) & 1, 0)
        total, square = b.where(odd, total * square, total), square * square
    return b.broadcast_to(b.where((y < 0) & b.not_equal(abs(x), 1), 0, total), x.shape)


@lowers("sine")
def sin(x: Value) -> Value:
    if not _is_complex(x):
        return b.sin(x)
    cosh, sinh = _cosh_and_sinh(b.imag(x))
    return b.complex_(b.sin(b.real(x)) * cosh, b.cos(b.real(x)) * sinh)


@lowers("cosine")
def cos(x: Value) -> Value:
    if not _is_complex(x):
        return b.cos(x)
    cosh, sinh = _cosh_and_sinh(b.imag(x))
    return b.complex_(b.cos(b.real(x)) * cosh, -b.sin(b.real(x)) * sinh)


@lowers("tan", "mhlo.tan", "chlo.tan")
@in_float32
def tan(x: Value) -> Value:
    if not _is_complex(x):
        return b.sin(x) / b.cos(x)
    turned = tanh(b.complex_(-b.imag(x), b.real(x)))
    return b.complex_(b.imag(turned), -b.real(turned))


@lowers("tanh")
def tanh(x: Value) -> Value:
    if not _is_complex(x):
        return b.tanh(x)
    # Past 20 the result is 1 to the last bit, and the squares would overflow.
    cosh, sinh = _cosh_and_sinh(b.clip(b.real(x), -20, 20))
    sine, cosine = b.sin(b.imag(x)), b.cos(b.imag(x))
    below = sinh * sinh + cosine * cosine
    return b.complex_(sinh * cosh / below, sine * cosine / below)


@lowers("atan2")
def atan2(y: Value, x: Value) -> Value:
    if not _is_complex(x):
        return b.atan2(y, x)
    return log((x + y * 1j) / sqrt(x * x + y * y)) * -1j


@lowers("chlo.erf", "mhlo.erf")
@in_float32
def erf(x: Value) -> Value:
    """The Maclaurin series below 1, and above it Abramowitz and Stegun's 7.1.26, whose error is under 1.5e-7."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10, -1, -1)]
    t = 1 / (1 + 0.3275911 * abs(x))
    tail = t * polynomial(t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]) * b.exp(-(x * x))
    return b.where(abs(x) < 1, x * polynomial(x * x, terms), b.where(x < 0, tail - 1, 1 - tail))
