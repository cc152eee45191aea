"""Proves bounds on symbolic sizes, given that each variable is at least 1.

Interval arithmetic bounds each term. To see how terms cancel, the largest is also replaced by an expression in its
operands that bounds it. Only a few such steps may follow each other, which limits the work for any one question.
"""

import math
from collections.abc import Iterator
from functools import cache, reduce

from jax2tflite.emitter.ir.expressions import Atom, Monomial, Size, Term, atom, rank, split_constant, total

Interval = tuple[float, float]
"""Each end is an integer, or infinite."""

_MOST_STEPS = 7


@cache
def least(x: Size, steps: int = _MOST_STEPS) -> float:
    """A lower bound, which is an integer or minus infinity."""
    summands, number = split_constant(x)
    if number:
        return least(x - number, steps) + number
    found = sum(k * _interval(monomial)[k < 0] for monomial, k in summands)
    if not steps or len(summands) < 2:
        return found
    # Splitting a subtracted max or an added min into its two cases loses nothing, so it comes first.
    monomial, k = term = next(filter(_splits_exactly, summands), summands[0])
    rest = total(each for each in summands if each is not term)
    if _splits_exactly(term):
        return max(found, min(least(k * case + rest, steps - 1) for case in monomial[0].operands))
    found = max(found, k * _interval(monomial)[k < 0] + least(rest, steps - 1))
    for bound, divisor in _relaxations(monomial, upwards=k < 0):
        found = max(found, -_floor(-least(k * bound + divisor * rest, steps - 1), divisor))
    return found


def _splits_exactly(term: Term) -> bool:
    (first, *others), k = term
    return not others and bool(first.operands) and first.name == ("max" if k < 0 else "min")


def _relaxations(monomial: Monomial, upwards: bool) -> Iterator[tuple[Size, int]]:
    """Fractions, as numerator and denominator, that bound the monomial from above or from below."""
    match monomial:
        case [Atom("max" | "min", [a, b])]:
            yield from ((a, 1), (b, 1))
        case [Atom("floordiv", [a, int(divisor)])] if divisor > 0:
            yield a if upwards else a - (divisor - 1), divisor
        case [Atom("floordiv", [a, b])] if upwards and least(a) >= 0 and least(b) >= 1:
            yield a, int(least(b))
        case [Atom("mod", [a, int(divisor)])] if divisor > 0:
            yield a - divisor * (a // divisor), 1
        case [Atom("mod", [a, b])] if upwards and least(b) >= 1:
            yield b - 1, 1
        case [_, _, *_] if not upwards:  # (x - least x) * (y - least y) is never negative
            x, y = total([(monomial[:1], 1)]), total([(monomial[1:], 1)])
            if math.isfinite(least(x) + least(y)):
                yield x * y - (x - int(least(x))) * (y - int(least(y))), 1


def _floor(a: float, divisor: float) -> float:
    """`a // divisor` for a positive divisor, or its limit if either is infinite."""
    return a if math.isinf(a) else -(a < 0) if math.isinf(divisor) else a // divisor


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a and b and a * b for a in x for b in y]
    return min(corners), max(corners)


@cache
def _interval(monomial: Monomial) -> Interval:
    (name, operands), *others = monomial
    if others:
        return reduce(_product, (_interval((each,)) for each in monomial))
    if not operands:
        return 1, math.inf
    a, b = ((least(x), -least(-x)) for x in operands)
    if name in ("max", "min"):
        pick = max if name == "max" else min
        return pick(a[0], b[0]), pick(a[1], b[1])
    if b[0] < 1:
        return -math.inf, math.inf
    corners = [_floor(p, q) for p in a for q in b]
    return (0, b[1] - 1) if name == "mod" else (min(corners), max(corners))


def maximum(a: Size, b: Size) -> Size:
    a, b = sorted((a, b), key=rank, reverse=True)
    if isinstance(b, int) and (clamp := _as_clamp(a)):
        return maximum(clamp[0], maximum(clamp[1], b))
    return a if least(a - b) >= 0 else b if least(b - a) >= 0 else atom("max", a, b)


def minimum(a: Size, b: Size) -> Size:
    a, b = sorted((a, b), key=rank, reverse=True)
    return b if least(a - b) >= 0 else a if least(b - a) >= 0 else atom("min", a, b)


def _as_clamp(x: Size) -> list[Size] | None:
    """An expression and a constant whose maximum is `x`. An increasing function commutes with max."""
    match split_constant(x):
        case [([Atom("max", [inner, int(floor)])], k)], number if k > 0:
            return [k * inner + number, k * floor + number]
        case [([Atom("floordiv", [inner, int(divisor)])], k)], number if k > 0 and divisor > 0:
            return (clamp := _as_clamp(inner)) and [k * (each // divisor) + number for each in clamp]
    return None
