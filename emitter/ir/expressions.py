"""Symbolic sizes: polynomials with integer coefficients over variables and floordiv, mod, max and min.

An expression is normalized and interned, so `==` is identity, and one that is constant is a plain `int`. Nested
divisions by constants collapse, so a size stays short however many strided layers lead to it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

from jax2tflite.emitter import ir

Size: TypeAlias = "Expression | int"

_LARGEST_DIVISOR = 1 << 24
"""Divisions collapse only up to this divisor, since the model computes its sizes in int32."""


class Atom(NamedTuple):
    """A variable, or a function applied to two operands."""

    name: str
    operands: tuple[Size, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.operands))})" if self.operands else self.name


Monomial: TypeAlias = tuple[Atom, ...]
"""A product of atoms, largest first. The empty one stands for 1."""
Term: TypeAlias = tuple[Monomial, int]


def _binary(function: Callable[[Size, Size], Any], swapped: bool = False) -> Callable[..., Any]:
    def method(self: Expression, other: Any) -> Any:
        if not isinstance(other, Expression):
            try:
                other = operator.index(other)
            except TypeError:
                return NotImplemented
        return function(other, self) if swapped else function(self, other)

    return method


def _compare(a: Size, b: Size) -> bool:
    """`a <= b`, if that has the same answer at every size."""
    if (holds := ir.dims.at_most(a, b)) or ir.dims.at_most(b + 1, a):
        return holds
    raise ValueError(f"whether {a} <= {b} depends on the sizes")


def terms(x: Size) -> tuple[Term, ...]:
    """The terms, largest first, and so with the constant last."""
    return x.terms if isinstance(x, Expression) else (((), x),) if x else ()


def total(summands: Iterable[Term]) -> Size:
    coefficients: dict[Monomial, int] = {}
    for monomial, k in summands:
        coefficients[monomial] = coefficients.get(monomial, 0) + k
    kept = frozenset(term for term in coefficients.items() if term[1])
    return _interned(kept) if any(monomial for monomial, _ in kept) else coefficients.get((), 0)


def atom(name: str, *operands: Size) -> Size:
    return total([((Atom(name, operands),), 1)])


def split_constant(x: Size) -> tuple[list[Term], int]:
    return [term for term in terms(x) if term[0]], dict(terms(x)).get((), 0)


def rank(x: Size) -> tuple[Any, ...]:
    """A sort key. It starts with the depth of nesting, so an atom ranks above every part of its operands."""
    return x.rank if isinstance(x, Expression) else (0, (), x)


def _atom_rank(x: Atom) -> tuple[Any, ...]:
    operands = tuple(map(rank, x.operands))
    return 1 + max((each[0] for each in operands), default=0), x.name, operands


def _monomial_rank(x: Monomial) -> tuple[Any, ...]:
    return tuple(map(_atom_rank, x))


@cache
def _interned(summands: frozenset[Term]) -> Expression:
    return Expression(tuple(sorted(summands, key=lambda term: _monomial_rank(term[0]), reverse=True)))


@cache
def _add(a: Size, b: Size) -> Size:
    return total(terms(a) + terms(b))


@cache
def _multiply(a: Size, b: Size) -> Size:
    pairs = itertools.product(terms(a), terms(b))
    return total((tuple(sorted(p + q, key=_atom_rank, reverse=True)), j * k) for (p, j), (q, k) in pairs)


def _exact_quotient(a: Size, b: Size) -> Size | None:
    """Polynomial long division. None if it leaves a remainder."""
    if b == 0:
        raise ZeroDivisionError(f"{a} is divided by zero")
    (divisor, j), quotient = terms(b)[0], list[Term]()
    while a != 0:
        monomial, k = terms(a)[0]
        if k % j or Counter(divisor) - Counter(monomial):
            return None
        quotient.append((tuple((Counter(monomial) - Counter(divisor)).elements()), k // j))
        a -= total(quotient[-1:]) * b
    return total(quotient)


def _divided(a: Size, divisor: int) -> tuple[Size, list[Term], int]:
    """The part of `a` that the divisor visibly divides, divided by it, and the other terms and constant."""
    summands, number = split_constant(a)
    whole = total((monomial, k // divisor) for monomial, k in summands if k % divisor == 0)
    return whole + number // divisor, [term for term in summands if term[1] % divisor], number % divisor


@cache
def _floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, Expression) or b <= 0:
        return atom("floordiv", a, b) if (quotient := _exact_quotient(a, b)) is None else quotient
    whole, summands, number = _divided(a, b)
    rest = total(summands) + number
    if isinstance(rest, int):
        return whole
    if summands[0][1] < 0:
        return whole - (b - 1 - rest) // b
    if (common := math.gcd(b, *(k for _, k in summands))) > 1:
        return whole + rest // common // (b // common)
    match summands:
        case [([Atom("floordiv", [inner, int(first)])], 1)] if 0 < first * b <= _LARGEST_DIVISOR:
            return whole + (inner + first * number) // (first * b)
    return whole + atom("floordiv", rest, b)


@cache
def _mod(a: Size, b: Size) -> Size:
    if isinstance(b, Expression) or b <= 0:
        return atom("mod", a, b) if _exact_quotient(a, b) is None else 0
    _, summands, number = _divided(a, b)
    return atom("mod", total(summands) + number, b) if summands else number


class Expression:
    """Built by `atom` and arithmetic, never directly. It prints in the syntax of JAX's symbolic shapes."""

    def __init__(self, summands: tuple[Term, ...]) -> None:
        self.terms = summands
        ranks = tuple((_monomial_rank(monomial), k) for monomial, k in summands)
        self.rank: tuple[Any, ...] = (ranks[0][0][0][0], ranks)

    @cached_property
    def variables(self) -> frozenset[str]:
        atoms = [each for monomial, _ in self.terms for each in monomial]
        inner = (x.variables for each in atoms for x in each.operands if isinstance(x, Expression))
        return frozenset(each.name for each in atoms if not each.operands).union(*inner)

    def __repr__(self) -> str:
        def written(monomial: Monomial, k: int) -> str:
            factors = [f"{x}^{power}" if power > 1 else str(x) for x, power in Counter(reversed(monomial)).items()]
            return f"{'-' if k < 0 else '+'} {'*'.join([str(abs(k))] * (abs(k) != 1 or not factors) + factors)}"

        return " ".join(itertools.starmap(written, self.terms)).removeprefix("+ ")

    def __reduce__(self) -> tuple[Any, ...]:
        return total, (self.terms,)

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    __add__ = __radd__ = _binary(_add)
    __mul__ = __rmul__ = _binary(_multiply)
    __sub__, __rsub__ = _binary(lambda a, b: a + -b), _binary(lambda a, b: b + -a)
    __floordiv__, __rfloordiv__ = _binary(_floordiv), _binary(_floordiv, swapped=True)
    __mod__, __rmod__ = _binary(_mod), _binary(_mod, swapped=True)
    __le__, __ge__ = _binary(_compare), _binary(_compare, swapped=True)
    __lt__, __gt__ = _binary(lambda a, b: _compare(a + 1, b)), _binary(lambda a, b: _compare(b + 1, a))
