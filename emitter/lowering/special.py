"""The logarithm of the gamma function, and its derivative.

JAX computes them in float64 for a CPU, and in pairs of floats, with hundreds of ops, for the other platforms. Here a
polynomial in log x covers 1/2 to 8, with the function's zeros factored out so that it keeps its digits near them.
Stirling's series takes over above, and the reflection formula below.
"""

import hashlib
import math
from collections.abc import Callable, Sequence, Set

import numpy as np

from jax2tflite.emitter.ir import Value, b, dtypes, ops, walk
from jax2tflite.emitter.ir.builder import polynomial
from jax2tflite.emitter.lowering.registry import Region, in_float32, lowers, lowers_function

_LOW, _HIGH = 0.5, 8.0
_DIGAMMA_ZERO = 1.4616321449683623
_TINY = float(np.finfo(np.float32).tiny)
_ALL_WHOLE = -(2.0**23)  # every float32 from here down is a pole

# The `digest` of each body that JAX exports. Any other is inlined, which takes hundreds of ops, and float64 for a CPU.
_JAX_LOG_GAMMAS = {
    "6c916c2fc391d944219985d0be467e17",  # float32, CPU
    "7a53f2a338b8e19a49b5d4cc794729d0",  # float32, GPU
    "10103870e89d9aa64a74fc31f869a3ac",  # float32, TPU
    "494799ecd3afd5da216efe71cf48af17",  # float64, CPU and TPU
    "c0b49194bb88b8fe52dd694ce36e6631",  # float64, GPU
}
_JAX_DIGAMMAS = {
    "c1af109f1121234c55d4946d4f984d94",  # float32, CPU
    "cf848a03e140284b69f6420c0aabff6b",  # float32, GPU, JAX 0.12.1
    "cc2c3e4e1929f7b303d00b3a6e3f895c",  # float32, TPU, JAX 0.12.1
    "a816bb6c83c580a0bdce8e4a52bf2fac",  # float64, CPU and TPU, JAX 0.12.1
    "97d7217b9ec91157b612b8f3be4e33bf",  # float64, GPU, JAX 0.12.1
    "c343fe6bd7b3140862712594d3483cc3",  # float32, GPU, JAX 0.12.2
    "274d816f7ec04ba0d652889637e3bf43",  # float32, TPU, JAX 0.12.2
    "93350f98b2b7dfb41c0692ee25a6b0af",  # float64, CPU and TPU, JAX 0.12.2
    "7e0ffabfc02ce9e5a30dd65506496081",  # float64, GPU, JAX 0.12.2
}


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that interpolates `function` at the Chebyshev points."""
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


@lowers("cpu_lgamma_ffi", "cu_lgamma_ffi", "hip_lgamma_ffi")
@in_float32
def log_gamma(x: Value, *_: Value) -> Value:
    z, rest = b.where(x < _LOW, 1 - x, x), abs(x - b.round_even(x))
    log, inverse = b.log(z), 1 / z
    series = inverse * polynomial(inverse * inverse, [-1 / 360, 1 / 12]) + (math.log(2 * math.pi) - 1) / 2
    right = b.where(z < _HIGH, (z - 1) * (z - 2) * polynomial(log, _LOG_GAMMA), (z - 0.5) * (log - 1) + series)
    left = polynomial(rest * rest, _LOG_COSECANT) - b.log(rest) - right
    return b.where(x < _LOW, b.where((rest < _TINY) | (x < _ALL_WHOLE), np.inf, left), right)


@lowers("cpu_digamma_ffi", "cu_digamma_ffi", "hip_digamma_ffi")
@in_float32
def digamma(x: Value, *_: Value) -> Value:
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


@lowers_function("lgamma_impl")
def log_gamma_function(body: Region, *operands: Value) -> list[Value] | None:
    return _instead_of(body, operands, log_gamma, _JAX_LOG_GAMMAS)


@lowers_function("digamma_impl")
def digamma_function(body: Region, *operands: Value) -> list[Value] | None:
    return _instead_of(body, operands, digamma, _JAX_DIGAMMAS)


def _instead_of(
    body: Region, operands: Sequence[Value], lowering: Callable[[Value], Value], known: Set[str]
) -> list[Value] | None:
    """The result of `lowering`, if the body is one of JAX's own, op for op and constant for constant."""
    if not operands or operands[-1].dtype not in (dtypes.F32, dtypes.F64):
        return None
    *leading, x = operands
    if x.dtype == dtypes.F64 and x.known is not None:  # the body folds, with all its digits
        return None
    argument = ops.Input(x.shape, x.dtype)
    results = body(*leading, argument)
    return [lowering(x)] if len(results) == 1 and digest(results[0], argument) in known else None


def digest(result: Value, argument: Value) -> str | None:
    """A hash of the ops and constants of an elementwise function, the same for any shape. None for other functions."""
    hashes = {argument: ""}
    for step in walk([result], lambda each: each is argument):
        if isinstance(step, ops.Reshape):  # around a look-up in a table, axes of size 1 come and go
            hashes[step] = hashes[step.x]
            continue
        if step.is_constant and step.is_small:
            own: object = step.shape, step.data.tobytes()
        elif isinstance(step, ops.Elementwise | ops.Bitcast | ops.Gather) and step.size == argument.size:
            own = step.name, step.attributes, [hashes[x] for x in step.inputs]
        else:
            return None
        hashes[step] = hashlib.sha256(repr((step.dtype.name, own)).encode()).hexdigest()[:32]
    return hashes[result] if result.shape == argument.shape else None
