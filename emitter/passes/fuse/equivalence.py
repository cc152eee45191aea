"""Proves that two elementwise functions of one float32 stay within a tolerance of each other, at every normal float.

The floats are cut into intervals, and both functions are bounded over each by Taylor models, rounding included.
An interval whose bound is too loose is cut again. Nothing is sampled, so no peak or jump is too narrow to be seen.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, I32, Array, Value, ops, walk
from jax2tflite.emitter.ir.facts import LARGEST, TINY
from jax2tflite.emitter.passes.fuse import taylor
from jax2tflite.emitter.passes.fuse.taylor import Model, add, constant, maximum, minimum, multiply, negate, subtract

_ROUNDING = 2.0**-24
_UNDERFLOW = 2.0**-100
"""A smaller result is allowed the error of one this large, since each op may flush a denormal."""
_CANCELLING = 16
"""Past this magnitude, a tail that is computed by cancellation must have reached its limit."""
_HEADROOM = 8
_SPLITS, _MOST_INTERVALS = 4, 1 << 13


class Tolerance(NamedTuple):
    relative: float
    cancellation: float = 0
    """An extra absolute error, as a multiple of |x|, for a tail that formulas compute by cancellation."""

    def allowed(self, argument: Array, result: Array) -> Array:
        """The absolute error, given the magnitudes of the argument and the result."""
        return self.relative * (result + _UNDERFLOW) + self.cancellation * np.minimum(argument, _CANCELLING)


class _Condition(NamedTuple):
    """For each interval, whether a boolean is provably always true, or provably never."""

    always: Array
    never: Array


@np.errstate(all="ignore")
def is_within(computed: Value, exact: Value, x: Value, tolerance: Tolerance) -> bool:
    """Whether `computed`, in float32, is proved close to `exact`, on the real numbers. Both are functions of `x`.

    The one exception is in the last three binades, where `computed` may overflow just before a final scaling, as
    `x * (1 + erf(...)) / 2` does.
    """
    steps, exact_steps = (walk([y], lambda each: each is x) for y in (computed, exact))
    if not all(map(_is_supported, steps)):
        return False
    # Intervals are runs of consecutive bit patterns. At first they are the halves of each binade, of either sign.
    first = np.arange(2, 510) << 22
    first = np.concatenate([first, first - 2**31])
    width = 1 << 22
    while first.size <= _MOST_INTERVALS:
        ends = np.sort(np.stack([first, first + width - 1]).astype(I32).view(F32), 0).astype(np.float64)
        argument = taylor.variable(*ends)
        got, wanted = _bound(steps, x, argument, rounds=True), _bound(exact_steps, x, argument, rounds=False)
        gap = subtract(got, wanted)
        if np.any(gap.least_magnitude > tolerance.allowed(argument.magnitude, wanted.magnitude)):
            return False
        first = first[~(gap.magnitude <= tolerance.allowed(argument.least_magnitude, wanted.least_magnitude))]
        if not first.size or width == 1:
            return not first.size
        finer = max(width // _SPLITS, 1)
        first, width = (first[:, None] + np.arange(0, width, finer)).ravel(), finer
    return False


def _is_supported(node: Value) -> bool:
    if node.is_constant:
        return node.dtype == F32 and not node.rank
    return type(node) in _ON_BOOLEANS if node.inputs[-1].dtype == BOOL else type(node) in _EXACT | _ROUNDED


def _bound(steps: Sequence[Value], x: Value, argument: Model, rounds: bool) -> Model:
    """The Taylor model of the last of `steps`, as a function of `x`."""
    known: dict[Value, Any] = {x: argument}
    scalings, coarse = _final_scalings(steps[-1]), _coarse_sum(steps)
    for node in steps:
        operands = [known[each] for each in node.inputs]
        if node.is_constant:
            known[node] = constant(node.scalar)
        elif isinstance(node, ops.Equal | ops.NotEqual) and node.x is node.y:
            is_number = _Condition(~np.isnan(operands[0].low), np.zeros(1, bool))
            known[node] = is_number if isinstance(node, ops.Equal) else _not(is_number)
        else:
            known[node] = _OPS[type(node)](*operands, **node.attributes)
        if rounds and type(node) in _ROUNDED:
            ceiling = _HEADROOM * argument.magnitude if node in scalings else 0
            error = _ROUNDING * known[node].magnitude
            for factor in operands if isinstance(node, ops.Mul) else ():  # a product with 1 or -1 is exact
                error = np.where((factor.magnitude == 1) & (factor.low == factor.high), 0, error)
            known[node] = _rounded(known[node], error, ceiling, is_tracked=node is coarse)
    return known[steps[-1]]


def _final_scalings(node: Value) -> list[Value]:
    is_scaled = isinstance(node, ops.Mul | ops.Div) and node.y.is_constant
    return [node, *(_final_scalings(node.inputs[0]) if is_scaled else ())]


def _coarse_sum(steps: Sequence[Value]) -> Value | None:
    """`(y + c) - c` rounds y on purpose. JAX's `erfc` splits its argument so, and the rounding error cancels later."""
    for node in steps:
        match node:
            case ops.Sub(ops.Add(_, added) as total, removed) if added is removed and added.is_constant:
                return total
    return None


def _rounded(x: Model, error: Array, ceiling: Array | float, is_tracked: bool) -> Model:
    """The nearest float32, which is within `error`, or zero for a denormal. Nothing overflows below `ceiling`."""
    ends = np.stack([x.low, x.high])
    low, high = np.where((np.abs(ends) > LARGEST) & (np.abs(ends) <= ceiling), ends, ends.astype(F32))
    low, high = np.where((low > 0) & (low < TINY), 0, low), np.where((high < 0) & (high > -TINY), 0, high)
    x = taylor.with_second_variable(x, error) if is_tracked else x._replace(error=x.error + error)
    return taylor.tightened(Model(x.terms, x.error + TINY, low, high))


def _not(x: _Condition) -> _Condition:
    return _Condition(x.never, x.always)


def _both(x: _Condition, y: _Condition) -> _Condition:
    return _Condition(x.always & y.always, x.never | y.never)


def _less(x: Model, y: Model) -> _Condition:
    return _Condition(x.high < y.low, x.low >= y.high)


def _equal(x: Model, y: Model) -> _Condition:
    return _both(_not(_less(x, y)), _not(_less(y, x)))


def _scaled(x: Model, factor: float, offset: float = 0) -> Model:
    return add(multiply(x, constant(factor)), constant(offset))


def _relu6(x: Model) -> Model:
    return minimum(maximum(x, _ZERO), constant(6))


def _logistic(x: Model) -> Model:
    return taylor.reciprocal(add(taylor.exp(negate(x)), constant(1)))


def _gelu(x: Model, approximate: bool) -> Model:
    if not approximate:
        return multiply(x, taylor.normal_cdf(x))
    cubic = multiply(x, _scaled(multiply(x, x), 0.044715, 1))
    return multiply(x, _logistic(_scaled(cubic, 2 * math.sqrt(2 / math.pi))))


_ZERO = constant(0)
_Table = dict[type[Value], Callable[..., Any]]
_ON_BOOLEANS: _Table = {ops.Not: _not, ops.And: _both, ops.Or: lambda x, y: _not(_both(_not(x), _not(y)))}
# A comparison with a possible NaN is certain neither way, so the negation of one is sound.
_EXACT: _Table = {
    ops.Less: _less,
    ops.LessEqual: lambda x, y: _not(_less(y, x)),
    ops.Equal: _equal,
    ops.NotEqual: lambda x, y: _not(_equal(x, y)),
    ops.Select: lambda condition, yes, no: taylor.select(condition.always, condition.never, yes, no),
    ops.Neg: negate,
    ops.Abs: lambda x: maximum(x, negate(x)),
    ops.Maximum: maximum,
    ops.Minimum: minimum,
    ops.Relu: lambda x: maximum(x, _ZERO),
    ops.Relu6: _relu6,
}
_ROUNDED: _Table = {
    ops.Add: add,
    ops.Sub: subtract,
    ops.Mul: multiply,
    ops.Div: lambda x, y: multiply(x, taylor.reciprocal(y)),
    ops.Square: lambda x: multiply(x, x),
    ops.Exp: taylor.exp,
    ops.Log: taylor.log,
    ops.Tanh: taylor.tanh,
    ops.Logistic: _logistic,
    ops.LeakyRelu: lambda x, alpha: taylor.select(*_less(x, _ZERO), _scaled(x, alpha), x),
    ops.Elu: lambda x: taylor.select(*_less(x, _ZERO), taylor.exp(x, np.expm1), x),
    ops.HardSwish: lambda x: multiply(x, _scaled(_relu6(add(x, constant(3))), 1 / 6)),
    ops.Gelu: _gelu,
}
_OPS = _ON_BOOLEANS | _EXACT | _ROUNDED
