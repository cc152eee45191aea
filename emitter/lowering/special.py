"""The logarithm of the gamma function, and its derivative.

JAX computes them in float64 for a CPU, and in pairs of floats, with hundreds of ops, for the other platforms. Here a
polynomial in log x covers 1/2 to 8, with the function's zeros factored out so that it keeps its digits near them.
Stirling's series takes over above, and the reflection formula below.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jax2tflite.emitter.ir import Value, b, dtypes, evaluate, ops, walk
from jax2tflite.emitter.ir.builder import polynomial
from jax2tflite.emitter.lowering.registry import Region, in_float32, lowers, lowers_function

_LOW, _HIGH = 0.5, 8.0
_DIGAMMA_ZERO = 1.4616321449683623
_TINY = float(np.finfo(np.float32).tiny)
_ALL_WHOLE = -(2.0**23)  # every float32 from here down is a pole


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `function` at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(series.convert(kind=np.polynomial.Polynomial).coef[::-1])


def _of_logarithm(function: Callable[[float], float]) -> list[float]:
    return _fitted(lambda log: function(math.exp(log)), math.log(_LOW), math.log(_HIGH), 11)


def _of_square(function: Callable[[float], float]) -> list[float]:
    """For an even function of pi x, with x between -1/2 and 1/2."""
    return _fitted(lambda square: function(math.pi * math.sqrt(square)), 0, 0.25, 7)


_LOG_GAMMA = _of_logarithm(lambda z: math.lgamma(z) / ((z - 1) * (z - 2)))
_DIGAMMA = _of_logarithm(lambda z: (math.lgamma(z + 1e-5) - math.lgamma(z - 1e-5)) / 2e-5 / (z - _DIGAMMA_ZERO))
_LOG_COSECANT = _of_square(lambda angle: math.log(angle / math.sin(angle)))
_COTANGENT = _of_square(lambda angle: angle / math.tan(angle))


@in_float32
def log_gamma(x: Value) -> Value:
    z, rest = b.where(x < _LOW, 1 - x, x), abs(x - b.round_even(x))
    log, inverse = b.log(z), 1 / z
    series = inverse * polynomial(inverse * inverse, [-1 / 360, 1 / 12]) + (math.log(2 * math.pi) - 1) / 2
    right = b.where(z < _HIGH, (z - 1) * (z - 2) * polynomial(log, _LOG_GAMMA), (z - 0.5) * (log - 1) + series)
    left = polynomial(rest * rest, _LOG_COSECANT) - b.log(rest) - right
    return b.where(x < _LOW, b.where((rest < _TINY) | (x < _ALL_WHOLE), np.inf, left), right)


@in_float32
def digamma(x: Value) -> Value:
    z, whole = b.where(x < _LOW, 1 - x, x), b.round_even(x)
    log, inverse = b.log(z), 1 / z
    zero = float(np.float32(_DIGAMMA_ZERO))
    # A product, and not a second subtraction, which TensorFlow's converter would merge with the first.
    factor = polynomial(log, _DIGAMMA)
    near = (z - zero) * factor - factor * (_DIGAMMA_ZERO - zero)
    right = b.where(z < _HIGH, near, log - inverse * polynomial(inverse, [-1 / 120, 0, 1 / 12, 1 / 2]))
    rest = b.where(b.equal(whole, 0), x, x - whole)  # -0 stays, and gives the other infinity
    left = right - polynomial(rest * rest, _COTANGENT) / rest
    return b.where(x < _LOW, b.where(b.equal(x, whole) & (x < 0), np.nan, left), right)


@lowers("cpu_lgamma_ffi", "cu_lgamma_ffi", "hip_lgamma_ffi")
def log_gamma_call(x: Value, *_: Value) -> Value:
    return log_gamma(x)


@lowers("cpu_digamma_ffi", "cu_digamma_ffi", "hip_digamma_ffi")
def digamma_call(x: Value, *_: Value) -> Value:
    return digamma(x)


@lowers_function("lgamma_impl")
def log_gamma_function(body: Region, *operands: Value) -> list[Value] | None:
    return _instead_of(body, operands, log_gamma)


@lowers_function("digamma_impl")
def digamma_function(body: Region, *operands: Value) -> list[Value] | None:
    return _instead_of(body, operands, digamma)


def _instead_of(body: Region, operands: Sequence[Value], recipe: Callable[[Value], Value]) -> list[Value] | None:
    """The recipe, if the body works element by element and agrees with it across the whole range of float32."""
    if not operands or operands[-1].dtype not in (dtypes.F32, dtypes.F64):
        return None
    *leading, x = operands
    if x.dtype == dtypes.F64 and x.known is not None:  # the body folds, with all its digits
        return None
    probe = ops.Input(x.shape, x.dtype)
    results = body(*leading, probe)
    if len(results) != 1 or results[0].dtype != x.dtype:
        return None
    if not all(map(_is_elementwise, walk(results, lambda each: each is probe or each.is_constant))):
        return None
    points = np.concatenate([np.geomspace(1e-30, 1e30, 241), np.arange(-40, 40, 0.125) + 0.03]).astype(x.dtype)
    theirs, ours = evaluate([results[0], recipe(probe)], {probe: points})
    return [recipe(x)] if np.allclose(theirs, ours, rtol=1e-5, atol=1e-5) else None


def _is_elementwise(step: Value) -> bool:
    """Whether it treats all elements alike, as a look-up in a table does too."""
    if isinstance(step, ops.Gather):
        return step.x.is_constant and step.x.rank == 1
    return isinstance(step, ops.Elementwise | ops.Bitcast) and all(x.size == 1 for x in step.inputs if x.is_constant)
