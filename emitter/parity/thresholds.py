"""Finds the input values at which a program changes branch or hits a pole, NaN included."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jax2tflite.emitter.frontend.uses import Graph
from jax2tflite.emitter.ir import Program, Value, dtypes, ops, walk
from jax2tflite.emitter.ir.facts import LARGEST

_MOST_PER_VALUE, _MOST_PER_TABLE = 16, 4
_LEAST, _GREATEST = 1e-30, 1e12
"""Beyond these a constant is a mask's sentinel, or the end of its type."""

_KeepsNumbers = (
    ops.Movement | ops.Cast | ops.Variable | ops.Result | ops.Maximum | ops.Minimum | ops.Max | ops.Min
    | ops.Ceil | ops.Round | ops.Real | ops.Imag
)  # fmt: skip

Mark = tuple[Value, float]


def thresholds_of(program: Program) -> dict[str, list[float]]:
    """By input. Each constant is propagated back from the op that reads it, through invertible ops."""
    graph, found = Graph(program), defaultdict[Value, list[float]](list)
    pending = [mark for node in reversed(graph.nodes) for mark in _marks(node)]
    while pending:
        node, number = pending.pop()
        is_ordinary = number == 0 or _LEAST < abs(number) < _GREATEST
        if is_ordinary and not node.is_fixed and number not in found[node] and len(found[node]) < _MOST_PER_VALUE:
            found[node].append(number + 0.0)
            pending += _undone(node, number, graph)
    return {name: found[x] for name, x in program.inputs.items()}


def _marks(node: Value) -> Iterator[Mark]:
    match node:
        case ops.Comparison(x, y) | ops.Maximum(x, y) | ops.Minimum(x, y):
            yield from ((varying, n) for varying, other in ((x, y), (y, x)) for n in _numbers(other))
        case ops.Div(_, x) | ops.Rsqrt(x) | ops.Sqrt(x) | ops.Log(x) | ops.Sign(x):
            yield x, 0
        case ops.Pow(x, y) | ops.Atan2(x, y):
            yield from ((x, 0), (y, 0))
        case ops.Cast(x, dtype) if dtypes.is_integer(dtype) and dtypes.bits(dtype) < 32:
            least, greatest = dtypes.limits(dtype)
            yield from ((x, least - 1), (x, greatest + 1))


def _numbers(x: Value) -> list[float]:
    while isinstance(x, ops.Broadcast):
        x = x.x
    if not (x.is_constant and x.is_small) or x.dtype.kind in "bc":
        return []
    distinct = np.unique(x.data.astype(np.float64))
    return [float(each[len(each) // 2]) for each in np.array_split(distinct, _MOST_PER_TABLE) if each.size]


def _undone(node: Value, number: float, graph: Graph) -> list[Mark]:
    """The operand values for which the node equals `number`."""
    if node.dtype.kind == "b":
        return []
    match node:
        case ops.Neg(x):
            return [(x, -number)]
        case ops.Abs(x):
            return [(x, -number), (x, number)]
        case ops.Mul(x, y) if x is y and number >= 0:
            return [(x, -math.sqrt(number)), (x, math.sqrt(number))]
        case ops.Cast(x) | ops.Floor(x) if dtypes.is_float(x.dtype) and (
            node.is_discrete or isinstance(node, ops.Floor)
        ):
            return [(x, number + math.copysign(0.5, number if node.is_discrete else 1)), (x, number)]
        case ops.Sqrt(x):
            return [(x, number * number)]
        case ops.Exp(x) if number > 0:
            return [(x, math.log(number))]
        case ops.Log(x) if abs(number) < math.log(_GREATEST):
            return [(x, math.exp(number))]
        case ops.Add(x, y):
            return [(a, number - n) for a, other in ((x, y), (y, x)) for n in _numbers(other)]
        case ops.Sub(x, y):
            return [*((x, number + n) for n in _numbers(y)), *((y, n - number) for n in _numbers(x))]
        case ops.Mul(x, y):
            scaled = [(a, number / n) for a, other in ((x, y), (y, x)) for n in _numbers(other) if n]
            return scaled if number else [(x, 0), (y, 0)]
        case ops.Div(x, y):
            return [(x, number * n) for n in _numbers(y) or [1]]
        case ops.Select(_, yes, no):
            return [(yes, number), (no, number)]
        case ops.Movement():
            return [(x, number) for x in node.sources]
    return [(x, number) for x in graph.sources(node)] if isinstance(node, _KeepsNumbers) else []


def tests_for_nan(program: Program) -> bool:
    """Whether it uses `isnan` or `isfinite`, other than as JAX's own `sort`, `logaddexp` and `logsumexp` do."""

    def is_test(x: Value) -> bool:
        if isinstance(x, ops.NotEqual):
            return x.x is x.y and not x.x.is_discrete
        is_finite = isinstance(x, ops.LessEqual) and isinstance(x.x, ops.Abs) and (x.y.scalar or 0) >= LARGEST
        return is_finite and not any(isinstance(each, ops.Max) for each in walk([x], lambda y: y.height < x.height - 5))

    def keeps_nan(user: Value) -> bool:
        match user:
            case ops.Select(ops.NotEqual(x), yes):
                return yes is x or isinstance(yes, ops.Add) or yes.scalar != yes.scalar
        return False

    tested = (x for user in program.values if not keeps_nan(user) for x in user.inputs)
    return any(map(is_test, [*tested, *program.outputs.values()]))
