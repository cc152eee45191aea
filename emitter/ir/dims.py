"""Dimensions: integers, or expressions in the artifact's variables, in JAX's own algebra.

`==` on expressions is syntactic: True is reliable, but two that compare unequal may still have the same value.
JAX is loaded with the first variable, so a program of static shapes converts without it.
"""

import ast
import importlib
import itertools
import math
import operator
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]

_VARIABLE = re.compile(r"\b[^\W\d]\w*\b(?!\()")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ON_ARRAYS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": np.maximum, "min": np.minimum}
_LARGEST_POWER, _MOST_COMPARED = 16, 1 << 20


@cache
def _jax() -> Any:
    return importlib.import_module("jax")


@cache
def _scope() -> Any:
    return _jax().export.SymbolicScope()


def is_symbolic(size: Dim) -> bool:
    return type(size) is not int and "jax" in sys.modules and _jax().export.is_symbolic_dim(size)


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if is_static((a, b)) else _jax().core.max_dim(a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if is_static((a, b)) else _jax().core.min_dim(a, b)


_ARITHMETIC: Mapping[str, Callable[..., Dim]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": maximum,
    "min": minimum,
    "non_negative": lambda size: maximum(size, 0),
}


def variable(name: str) -> Dim:
    return _jax().export.symbolic_shape(name, scope=_scope())[0]


def variables(*sizes: Dim | str) -> list[str]:
    return sorted({name for size in sizes for name in _VARIABLE.findall(str(size))})


def is_static(sizes: Iterable[Dim]) -> bool:
    return "jax" not in sys.modules or not any(is_symbolic(size) for size in sizes if type(size) is not int)


def declared(shape: Shape) -> tuple[int, ...]:
    """The shape as a model declares it, with -1 for each symbolic size."""
    return tuple(-1 if is_symbolic(size) else size for size in shape)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is provable."""
    try:
        return bool(a <= b)
    except _jax().errors.InconclusiveDimensionOperation:
        return False


def may_equal(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether two shapes could be equal, for some values of their symbolic sizes."""
    return len(a) == len(b) and all(p == q or is_symbolic(p) or is_symbolic(q) for p, q in zip(a, b))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + (b - 1)) // b


def evaluate(size: Dim | str, values: Mapping[str, Any], functions: Mapping[str, Any] = _ARITHMETIC) -> Any:
    """Substitute `values` for the variables. They may be integers, dimensions or, given `functions`, tensors."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return values[name[1:]]
            case ast.UnaryOp(op=ast.USub()):
                return -visit(node.operand)
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(power))) if power <= _LARGEST_POWER:
                return product([visit(node.left)] * power)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](visit(node.left), visit(node.right))
            case ast.Call(func=ast.Name(id=name)) if name in functions:
                return functions[name](*map(visit, node.args))
        raise ValueError(f"{size!r} is not a dimension")

    return size if isinstance(size, int) else visit(_syntax(str(size)))


@cache
def _syntax(text: str) -> ast.expr:
    # The prefix lets a variable be a Python keyword.
    return ast.parse(_VARIABLE.sub(r"_\g<0>", text).replace("^", "**").strip(), mode="eval").body


def estimate(size: Dim) -> int:
    """A typical value of a size, for cost models: each symbolic variable counts as 128."""
    return int(evaluate(size, dict.fromkeys(variables(size), 128))) if is_symbolic(size) else int(size)


def shifted(size: Dim, least: Mapping[str, int]) -> Dim:
    """`size` in variables shifted so that 1 stands for their `least` value. JAX's algebra then knows those bounds."""
    names = variables(size) if least and is_symbolic(size) else []
    return evaluate(size, {name: variable(name) + least.get(name, 1) - 1 for name in names}) if names else size


def provably_equal(a: Dim, b: Dim) -> bool:
    """Whether two expressions are equal at every size, however they are written.

    An expression in one variable that is linear apart from floordiv, mod, min and max is periodic past its last
    breakpoint, up to a linear term. So it is enough to compare every size up to there, and two periods more.
    """
    if a == b or len(names := variables(a, b)) != 1:
        return bool(a == b)
    period, offset = _periodicity(_syntax(f"({a}) - ({b})"))
    if (last := 2 * period * (offset + 1)) > _MOST_COMPARED:
        return False
    sizes = {names[0]: np.arange(1, last + 2)}
    return bool(np.all(evaluate(a, sizes, _ON_ARRAYS) == evaluate(b, sizes, _ON_ARRAYS)))


def _periodicity(node: ast.expr) -> tuple[int, float]:
    """The period of an expression, and a bound on how far it and each subexpression stray from a line through 0."""
    match node:
        case ast.Constant(value=int(number)):
            return 1, number
        case ast.Name():
            return 1, 0
        case ast.UnaryOp(operand=x):
            return _periodicity(x)
        case ast.BinOp(ast.Constant(value=int(n)) | ast.UnaryOp(operand=ast.Constant(value=int(n))), ast.Mult(), x):
            period, offset = _periodicity(x)
            return period, offset * n
        case ast.Call(ast.Name("floordiv" | "mod"), [x, ast.Constant(value=int(n))]):
            period, offset = _periodicity(x)
            return period * n, offset + n
        case ast.BinOp(x, ast.Add() | ast.Sub(), y) | ast.Call(ast.Name("max" | "min"), [x, y]):
            (period, offset), (other_period, other_offset) = _periodicity(x), _periodicity(y)
            return math.lcm(period, other_period), offset + other_offset
    return 1, math.inf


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
