"""Taylor models: bounds on a function that hold at every point of an interval, for many intervals at once.

A model is a cubic polynomial in variables that range over [-1, 1], and a bound on the function's distance from it.
Unlike a plain interval, it lets two functions be subtracted with an error that shrinks as the width's fourth power.
Each model also has a plain interval, which takes over where a value overflows or saturates.

The arithmetic is in float64, whose own rounding is 2^-29 of the float32 rounding that callers add to each op.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import Array

_DEGREE = 3
_OUTWARD = 1 + 2.0**-40
"""Widens a radius, so that float64 loses nothing where it nearly cancels the centre."""
_UNIVARIATE, _BIVARIATE = 4, 10
_POWERS = sorted(((i, j) for i in range(_DEGREE + 1) for j in range(_DEGREE + 1 - i)), key=lambda powers: powers[::-1])
"""The exponents of the two variables in each term. Terms without the second variable come first."""


class Model(NamedTuple):
    """The last axis of each array runs over the intervals. `low` and `high` are NaN where the value may be NaN."""

    terms: Array
    """The first 1, 4 or 10 coefficients, in the order of `_POWERS`."""
    error: Array
    low: Array
    high: Array

    @property
    def magnitude(self) -> Array:
        return np.maximum(-self.low, self.high)

    @property
    def least_magnitude(self) -> Array:
        return np.maximum(np.maximum(self.low, -self.high), 0)


def constant(number: float) -> Model:
    value = np.array([number], np.float64)
    return Model(value[None], np.zeros(1), value, value)


def variable(low: Array, high: Array) -> Model:
    zero = np.zeros_like(low)
    return Model(np.stack([(low + high) / 2, (high - low) / 2, zero, zero]), zero, low, high)


def with_second_variable(x: Model, scale: Array) -> Model:
    """Adds an unknown term of at most `scale`, which can cancel later. The caller widens the interval."""
    terms = _padded(x.terms, _BIVARIATE).copy()
    terms[_UNIVARIATE] += scale
    return x._replace(terms=terms)


def tightened(x: Model) -> Model:
    """Falls back to the interval where that is the better bound, or where the value may not be finite."""
    radius = (x.high - x.low) / 2
    is_useful = (x.error <= radius) & (radius < np.inf)
    if is_useful.all():
        return x
    flat = _padded((x.low + radius)[None], len(x.terms))
    return x._replace(terms=np.where(is_useful, x.terms, flat), error=np.where(is_useful, x.error, radius * _OUTWARD))


def negate(x: Model) -> Model:
    return Model(-x.terms, x.error, -x.high, -x.low)


def add(x: Model, y: Model) -> Model:
    terms, error = np.add(*_aligned(x, y)), x.error + y.error
    spread = (_norm(terms[1:]) + error) * _OUTWARD
    low, high = np.fmax(x.low + y.low, terms[0] - spread), np.fmin(x.high + y.high, terms[0] + spread)
    return _unless_nan(np.isnan(x.low + y.high) | np.isnan(x.high + y.low), Model(terms, error, low, high))


def subtract(x: Model, y: Model) -> Model:
    return add(x, negate(y))


def multiply(x: Model, y: Model) -> Model:
    terms, dropped = _product(x.terms, y.terms)
    error = dropped + x.error * y.magnitude + y.error * _norm(x.terms)
    ends = np.stack([x.low * y.low, x.low * y.high, x.high * y.low, x.high * y.high])
    is_nan = np.isnan(x.least_magnitude * y.magnitude + y.least_magnitude * x.magnitude)  # zero times infinity
    return _unless_nan(is_nan, Model(terms, error, ends.min(0), ends.max(0)))


def maximum(x: Model, y: Model) -> Model:
    """The model of the operand that is mostly larger, with its worst shortfall added to the error."""
    gap = subtract(x, y)
    is_first = gap.low + gap.high >= 0
    error = np.where(is_first, x.error + np.maximum(-gap.low, 0), y.error + np.maximum(gap.high, 0))
    terms = np.where(is_first, *_aligned(x, y))
    return tightened(Model(terms, error, np.maximum(x.low, y.low), np.maximum(x.high, y.high)))


def minimum(x: Model, y: Model) -> Model:
    return negate(maximum(negate(x), negate(y)))


def select(always: Array, never: Array, yes: Model, no: Model) -> Model:
    """Where the condition holds neither always nor never, the result covers both choices."""
    first, second = _aligned(yes, no)
    either = (
        np.maximum(yes.error, no.error + _norm(first - second)),
        np.minimum(yes.low, no.low),
        np.maximum(yes.high, no.high),
    )
    bounds = (np.where(always, p, np.where(never, q, both)) for p, q, both in zip(yes[1:], no[1:], either))
    return tightened(Model(np.where(never, second, first), *bounds))


def exp(x: Model, function: Callable[[Array], Array] = np.exp) -> Model:
    """`function` may be `np.expm1`, which has the same derivatives."""
    return _monotone(x, function, lambda at: [np.exp(at)] * 3, np.exp(x.high))


def log(x: Model) -> Model:
    result = _monotone(x, np.log, lambda at: [1 / at, -1 / at**2, 2 / at**3], 6 / x.low**4)
    return _unless_nan(x.low <= 0, result)


def reciprocal(x: Model) -> Model:
    def derivatives(at: Array) -> list[Array]:
        square = 1 / (at * at)
        return [-square, 2 * square / at, -6 * square * square]

    result = _monotone(x, np.reciprocal, derivatives, 24 / x.least_magnitude**5)
    return _unless_nan(x.least_magnitude == 0, result)


def tanh(x: Model) -> Model:
    def derivatives(at: Array) -> list[Array]:
        value, slope = np.tanh(at), np.cosh(at) ** -2
        return [slope, -2 * value * slope, (6 * value * value - 2) * slope]

    return _monotone(x, np.tanh, derivatives, 8 * np.cosh(x.least_magnitude) ** -2)


def normal_cdf(x: Model) -> Model:
    def density(at: Array) -> Array:
        return np.exp(-at * at / 2) / math.sqrt(2 * math.pi)

    def cdf(at: Array) -> Array:
        return np.array(list(map(math.erfc, (-at / math.sqrt(2)).tolist()))) / 2

    fourth = (x.magnitude**2 + 3) * x.magnitude * density(x.least_magnitude)
    return _monotone(x, cdf, lambda at: [density(at) * each for each in (1, -at, at * at - 1)], fourth)


def _monotone(
    x: Model, function: Callable[[Array], Array], derivatives: Callable[[Array], Sequence[Array]], fourth: Array
) -> Model:
    """Taylor's theorem, given the first three derivatives and a bound on the fourth over the interval of `x`."""
    centre = np.clip(x.terms[0], x.low, x.high)
    offset = np.concatenate([x.terms[:1] - centre, x.terms[1:]])
    reach = _norm(offset) + x.error
    *lower, last = function(centre), *(each / math.factorial(n) for n, each in enumerate(derivatives(centre), 1))
    terms, error = last[None], np.zeros(1)
    for coefficient in reversed(lower):
        inherited = error * reach + x.error * _norm(terms)
        terms, dropped = _product(terms, offset)
        terms[0] += coefficient
        error = inherited + dropped
    ends = function(x.low), function(x.high)
    return tightened(Model(terms, error + fourth * (reach * reach) ** 2 / 24, np.minimum(*ends), np.maximum(*ends)))


def _unless_nan(may_be_nan: Array, x: Model) -> Model:
    if may_be_nan.any():
        x = x._replace(low=np.where(may_be_nan, np.nan, x.low), high=np.where(may_be_nan, np.nan, x.high))
    return tightened(x)


def _norm(terms: Array) -> Array:
    """A bound on the polynomial's magnitude."""
    return np.abs(terms).sum(0)


def _padded(terms: Array, count: int) -> Array:
    return terms if len(terms) == count else np.concatenate([terms, np.zeros((count - len(terms), terms.shape[1]))])


def _aligned(x: Model, y: Model) -> tuple[Array, Array]:
    count = max(len(x.terms), len(y.terms))
    return _padded(x.terms, count), _padded(y.terms, count)


def _product(x: Array, y: Array) -> tuple[Array, Array]:
    """The terms of the product up to the third degree, and a bound on the higher ones."""
    if len(x) == 1 or len(y) == 1:
        return x * y, np.zeros(1)
    left, right, sums, is_dropped = _product_table(len(x), len(y))
    return sums @ (x[left] * y[right]), (np.abs(x) * (is_dropped @ np.abs(y))).sum(0)


@cache
def _product_table(first: int, second: int) -> tuple[Array, Array, Array, Array]:
    """The pairs of terms that are kept, the matrix that sums their products, and a matrix of the other pairs."""
    places = np.full((first, second), -1)
    for i, j in itertools.product(range(first), range(second)):
        if (powers := (_POWERS[i][0] + _POWERS[j][0], _POWERS[i][1] + _POWERS[j][1])) in _POWERS:
            places[i, j] = _POWERS.index(powers)
    left, right = np.nonzero(places >= 0)
    return left, right, 1.0 * (places[left, right] == np.arange(max(first, second))[:, None]), 1.0 * (places < 0)
