"""For `float64=narrow`: rewrites the constants and idioms of float64 that would mean something else in float32.

The rules run while the graph is still in float64. `carriers` then narrows it, with the two `narrowed_` functions.
"""

import math

import numpy as np

from jax2tflite.emitter.ir import F32, I64, Value, b, constant, ops, rule, walk
from jax2tflite.emitter.ir.dtypes import F64
from jax2tflite.emitter.ir.facts import LARGEST, TINY
from jax2tflite.emitter.ir.ops import Add, Div, Less, LessEqual, Mul, Select, Sqrt, Sub
from jax2tflite.emitter.lowering.elementwise import hypot

_DROPPED = 2**29
"""The ratio of float32's epsilon to float64's."""
_EPSILON, _MOST_EPSILONS = 2.0**-52, 1 << 16
_SPLITTER = 2**27 + 1
_FACTOR_EXPONENT = 100
"""Powers of two up to this exponent are safe factors, and three of them take any float32 out of range."""


def narrowed_constant(x: Value) -> Value:
    """Finite values stay finite, such as `finfo.min` in a mask. A scalar, such as `finfo.tiny`, stays nonzero."""
    data = x.data
    if x.size == 1 and 0 < abs(x.scalar) < TINY:
        return constant(np.copysign(TINY, data), F32)
    is_huge = np.isfinite(data) & (np.abs(data) > LARGEST)
    return constant(np.where(is_huge, np.copysign(LARGEST, data), data), F32) if is_huge.any() else b.cast(x, F32)


def _number(x: Value) -> float:
    """The value of a finite float64 scalar. For anything else, NaN, which fails every comparison."""
    number = x.scalar if x.dtype == F64 else None
    return number if number is not None and math.isfinite(number) else math.nan


@rule
def scaled_hypot(node: Mul) -> Value | None:
    """JAX's `hypot` and complex `abs` scale by 2^537 or its inverse, so that the squares stay in range."""
    match node:
        case Mul(Sqrt(Add(Mul(p, p_again), Mul(q, q_again))), Select() as unscale) if (p, q) == (p_again, q_again):
            if (scale := _reciprocal(unscale)) and (x := _without(p, scale)) and (y := _without(q, scale)):
                return b.broadcast_to(hypot(x, y), node.shape)


def _reciprocal(x: Value) -> Value | None:
    """The reciprocal of a select among positive constants."""
    if not isinstance(x, Select):
        return constant(1 / x.scalar, F64) if _number(x) > 0 else None
    yes, no = _reciprocal(x.yes), _reciprocal(x.no)
    return yes and no and b.where(x.condition, yes, no)


def _without(product: Value, factor: Value) -> Value | None:
    if isinstance(product, Mul) and factor in product.inputs:
        return product.x if product.y is factor else product.y
    return constant(1, F64) if product is factor else None


@rule
def overflow_branch(node: Select) -> Value | None:
    """`arcsinh` switches formulas where a square would overflow float64. It has to switch where float32 would."""
    match node.condition:
        case LessEqual(limit, x) if 2.0**500 <= _number(limit) <= 2.0**512:
            if x * x in walk([node.no], lambda each: each.height <= x.height):
                return b.where(x >= 2.0**63, node.yes, node.no)


@rule
def huge_or_tiny_factor(node: Mul | Div) -> Value | None:
    """Apply a factor outside float32's range in three steps. As with constants, a finite product stays finite."""
    is_first = node.x.is_constant
    number, x = (_number(node.x), node.y) if is_first else (_number(node.y), node.x)
    if not (0 < abs(number) < TINY or abs(number) > LARGEST):
        return None
    fraction, exponent = math.frexp(number)
    step = max(-_FACTOR_EXPONENT, min(exponent // 3, _FACTOR_EXPONENT))
    factor = constant(math.ldexp(fraction, step + exponent % 3), F64)
    first = node.on((factor, x) if is_first else (x, factor))
    rest = 2.0 ** (-step if isinstance(node, Div) and not is_first else step)
    is_finite = b.not_equal(x, 0) if is_first else abs(x) < np.inf
    return b.where(is_finite, b.clip(first * rest * rest, -LARGEST, LARGEST), first)


@rule
def rounding_by_addition(node: Add | Sub) -> Value | None:
    """`(x + c) - c` rounds x to the spacing of float64 at c. In float32 it would round 2^29 times as coarsely."""
    if not isinstance(node.x, Add | Sub):
        return None
    added, undone = (_number(each.y) * (1 if isinstance(each, Add) else -1) for each in (node.x, node))
    x, step = node.x.x, math.ulp(added)
    if added != -undone or not 2.0**-_FACTOR_EXPONENT < step < 2.0**_FACTOR_EXPONENT:
        return None
    inner_step = abs(added - math.nextafter(added, 0))  # half as large if c is a power of two
    steps = b.where(x < 0 if added > 0 else x > 0, inner_step, step, F64)
    return b.where(abs(x) < step * 2**24, b.round_even(x / steps) * steps, x)


@rule
def split_in_halves(node: Add | Sub) -> Value | None:
    """Veltkamp's split gives the upper 26 bits of a float64, which hold all of a float32."""
    match node:
        case Sub(Mul(x, factor) as scaled, Sub(same, again)) | Add(Mul(x, factor) as scaled, Sub(again, same)):
            return x if same is scaled and again is x and _number(factor) == _SPLITTER else None


@rule
def relative_tolerance(node: Less | LessEqual) -> Value | None:
    """A threshold of a few epsilons times a value, as in `matrix_rank` and `pinv`, stands for the rounding error."""
    return node.on(_in_float32_epsilons(x) for x in node.inputs)


def _in_float32_epsilons(x: Value) -> Value:
    if isinstance(x, ops.Reshape | ops.Broadcast):
        return x.replace(x=_in_float32_epsilons(x.x))
    count = _number(x.y) / _EPSILON if isinstance(x, Mul) else 0
    return x.replace(y=x.inputs[1] * _DROPPED) if 1 <= count <= _MOST_EPSILONS and count.is_integer() else x


@rule
def bound_beside_one(node: ops.Maximum | ops.Minimum | Less | LessEqual) -> Value | None:
    """A bound such as `1 - eps` keeps a value from a pole at 1, so it must not be rounded to 1."""

    def kept_apart(x: Value) -> Value:
        size = abs(number := _number(x))
        if not 0 < abs(size - 1) < 2.0**-24:
            return x
        return constant(math.copysign(1 + 2.0**-23 if size > 1 else 1 - 2.0**-24, number), F64)

    return node.on(map(kept_apart, node.inputs))


def narrowed_bits(word: Value) -> Value:
    """The float32 for the bits of a float64, which are truncated so that `random.uniform` never reaches its maximum.

    The exception is one step past a float32, as `nextafter` takes, which becomes a whole step of float32.
    """
    dropped = word % _DROPPED
    return b.cast(b.bitcast(word - dropped + b.where(b.equal(dropped, 1), _DROPPED, 0, I64), F64), F32)
