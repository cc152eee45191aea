"""Dimensions: integers, or expressions in the artifact's variables.

`==` on expressions is syntactic: True is reliable, but two that compare unequal may still have the same value.
"""

import ast
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np

from jax2tflite.emitter.ir import inequalities
from jax2tflite.emitter.ir.expressions import Atom, Expression, atom, split_constant, terms

Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]

_VARIABLE = re.compile(r"\b[^\W\d]\w*\b(?!\()")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ON_ARRAYS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": np.maximum, "min": np.minimum}
_LARGEST_POWER, _MOST_COMPARED = 16, 1 << 20


def is_symbolic(size: Dim) -> bool:
    return type(size) is Expression


def _normalized(size: Dim) -> Dim:
    return size if is_symbolic(size) else operator.index(size)


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if is_static((a, b)) else inequalities.maximum(_normalized(a), _normalized(b))


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if is_static((a, b)) else inequalities.minimum(_normalized(a), _normalized(b))


_ARITHMETIC: Mapping[str, Callable[..., Dim]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": maximum,
    "min": minimum,
    "non_negative": lambda size: maximum(size, 0),
}


def variable(name: str) -> Dim:
    return atom(name)


def variables(*sizes: Dim | str) -> list[str]:
    """The names in some dimensions, or in their text."""
    found = (size.variables if isinstance(size, Expression) else _VARIABLE.findall(str(size)) for size in sizes)
    return sorted(set[str]().union(*found))


def is_static(sizes: Iterable[Dim]) -> bool:
    return Expression not in map(type, sizes)


def declared(shape: Shape) -> tuple[int, ...]:
    """The shape as a model declares it, with -1 for each symbolic size."""
    return tuple(-1 if is_symbolic(size) else size for size in shape)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is provable."""
    return bool(a <= b if is_static((a, b)) else inequalities.least(b - a) >= 0)


def may_equal(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether two shapes could be equal, for some values of their symbolic sizes."""
    return len(a) == len(b) and all(p == q or is_symbolic(p) or is_symbolic(q) for p, q in zip(a, b))


def common_divisor(size: Dim) -> int:
    """The greatest number that visibly divides the size, whatever its variables are."""
    return math.gcd(*(k for _, k in terms(size)))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + (b - 1)) // b


def evaluate(size: Dim | str, values: Mapping[str, Any], functions: Mapping[str, Any] = _ARITHMETIC) -> Any:
    """Substitute `values` for the variables. They may be integers, dimensions or, given `functions`, tensors."""
    done: dict[Atom, Any] = {}

    def of_atom(x: Atom) -> Any:
        if x not in done:
            done[x] = functions[x.name](*map(visit, x.operands)) if x.operands else values[x.name]
        return done[x]

    def visit(x: Dim) -> Any:
        if not is_symbolic(x):
            return x
        summands, number = split_constant(x)
        products = ((reduce(operator.mul, map(of_atom, monomial)), k) for monomial, k in summands)
        found = reduce(operator.add, (each if k == 1 else each * k for each, k in products))
        return found + number if number else found

    return visit(_parsed(size) if isinstance(size, str) else size)


@cache
def _parsed(text: str) -> Dim:
    """A dimension from its text in an artifact."""

    def visit(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return variable(name[1:])
            case ast.UnaryOp(op=ast.USub()):
                return -visit(node.operand)
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(power))) if power <= _LARGEST_POWER:
                return product([visit(node.left)] * power)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](visit(node.left), visit(node.right))
            case ast.Call(func=ast.Name(id=name)) if name in _ARITHMETIC:
                return _ARITHMETIC[name](*map(visit, node.args))
        raise ValueError(f"{text!r} is not a dimension")

    # The prefix lets a variable be a Python keyword.
    return visit(ast.parse(_VARIABLE.sub(r"_\g<0>", text).replace("^", "**").strip(), mode="eval").body)


def written(size: Dim, text: str) -> int | str:
    """A size for users to read: `text`, as they know it from JAX, if that says the same."""
    return size if not is_symbolic(size) else text if _parsed(text) is size else str(size)


def estimate(size: Dim) -> int:
    """A typical value of a size, for cost models: each symbolic variable counts as 128."""
    return int(evaluate(size, dict.fromkeys(variables(size), 128))) if is_symbolic(size) else int(size)


def shifted(size: Dim, least: Mapping[str, int]) -> Dim:
    """`size` in variables shifted so that 1 stands for their `least` value. Proofs then use those bounds."""
    names = variables(size) if least and is_symbolic(size) else []
    return evaluate(size, {name: variable(name) + least.get(name, 1) - 1 for name in names}) if names else size


@cache
def provably_equal(a: Dim, b: Dim) -> bool:
    """Whether two expressions are equal at every size, however they are written.

    An expression in one variable that is linear apart from floordiv, mod, min and max is periodic past its last
    breakpoint, up to a linear term. So it is enough to compare every size up to there, and two periods more.
    """
    if a == b or len(names := variables(a, b)) != 1:
        return bool(a == b)
    period, offset = _periodicity(a - b)
    if (last := 2 * period * (offset + 1)) > _MOST_COMPARED:
        return False
    sizes = {names[0]: np.arange(1, int(last) + 2)}
    return bool(np.all(evaluate(a, sizes, _ON_ARRAYS) == evaluate(b, sizes, _ON_ARRAYS)))


@cache
def _periodicity(size: Dim) -> tuple[int, float]:
    """The period of an expression, and a bound on how far it and each subexpression stray from a line through 0."""
    summands, number = split_constant(size)
    period, offset = 1, float(abs(number))
    for monomial, k in summands:
        match monomial:
            case [Atom(_, [])]:
                continue
            case [Atom("floordiv" | "mod", [x, int(n)])] if n > 0:
                own = _periodicity(x)[0] * n, _periodicity(x)[1] + n
            case [Atom("max" | "min", [x, y])]:
                own = math.lcm(_periodicity(x)[0], _periodicity(y)[0]), _periodicity(x)[1] + _periodicity(y)[1]
            case _:
                return 1, math.inf
        period, offset = math.lcm(period, own[0]), offset + abs(k) * own[1]
    return period, offset


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule. Sizes other than 1 are taken to be equal, and a static one is preferred."""
    if len(distinct := set(filter(None, shapes))) < 2:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1 and (result[axis] == 1 or (is_symbolic(result[axis]) and not is_symbolic(size))):
                result[axis] = size
            elif size != 1 and size != result[axis] and not is_symbolic(size):
                raise ValueError(f"shapes {shapes} do not broadcast")
    return tuple(result)


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with one axis replaced by `sizes`, which may be none or several."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def surviving_axes(old: Shape, new: Shape) -> dict[int, int]:
    """The axes that a reshape neither splits nor merges, as a map from the new position to the old."""
    return {after[0]: before[0] for before, after in reshape_groups(old, new) if len(before) == len(after) == 1}


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape. Axes of size 1 are left out."""
    old_totals, new_totals = (list(itertools.accumulate(shape, operator.mul)) for shape in (old, new))
    shared = set(old_totals) & set(new_totals)

    def runs(shape: Shape, totals: list[Dim]) -> list[list[int]]:
        found: list[list[int]] = [[]]
        for axis, size in enumerate(shape):
            if size != 1:
                found[-1].append(axis)
                if totals[axis] in shared:
                    found.append([])
        return found

    pairs = itertools.zip_longest(runs(old, old_totals), runs(new, new_totals))
    return [(before or [], after or []) for before, after in pairs if before or after]
