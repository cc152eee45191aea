"""Finds activation functions by what they compute, since each library and JAX release spells them differently.

A stretch of elementwise ops on one tensor and on scalars is a function of one variable. It is replaced if it agrees
with a known function on a grid over the whole range of float32, and on both sides of each place where it may jump.

Before: 0.5 * x * erfc(-x / sqrt(2)), some 60 ops.   After: gelu(x).
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import F32, Analysis, Array, Program, Rules, Value, b, evaluate, ops, rule, walk
from jax2tflite.emitter.ir.evaluation import compute
from jax2tflite.emitter.ir.facts import LARGEST, Facts
from jax2tflite.emitter.passes.fuse.jumps import with_all_jumps

_LANDMARKS = np.array([-100, -1, 1], F32)
_SPAN = np.append(np.logspace(-20, 38, 233), LARGEST)
_GRID = np.concatenate([np.linspace(-12, 12, 769), _SPAN, -_SPAN]).astype(np.float32)
_FARTHEST_INPUT = 6


class _Function(NamedTuple):
    build: Callable[[Value], Value]
    at_minus_one: float
    at_one: float
    slack: float = 0
    """The absolute error to allow, as a multiple of |x|, for a tail that formulas get by cancellation."""


def _softplus(x: Value) -> Value:
    """Without a comparison, so that XNNPACK takes it: log1p(u) = 2 atanh(u / (2 + u)), and u is at most 1."""
    small = b.exp(-abs(x))
    ratio = small / (small + 2)
    return ops.Relu(x) + ratio * b.polynomial(ratio * ratio, [2 / n for n in range(13, 0, -2)])


def _scaled_elu(x: Value, above: float, below: float) -> Value:
    if above == below == 1:
        return ops.Elu(x)
    return ops.Relu(x) * above + ops.Elu(b.minimum(x, 0)) * below


_FIXED = [
    _Function(ops.Relu, 0, 1),
    _Function(ops.Relu6, 0, 1),
    _Function(ops.Logistic, 0.26894, 0.73106),
    _Function(partial(ops.Gelu, approximate=False), -0.15866, 0.84134, 5e-7),
    _Function(partial(ops.Gelu, approximate=True), -0.15881, 0.84119, 5e-7),
    _Function(ops.HardSwish, -0.33333, 0.66667, 1e-7),
    _Function(_softplus, 0.31326, 1.31326),
]


def _candidates(last: Value, far_below: float, at_minus_one: float, at_one: float) -> Iterator[_Function]:
    yield from (each for each in _FIXED if abs(each.at_minus_one - at_minus_one) + abs(each.at_one - at_one) < 1e-4)
    if isinstance(last, ops.Select | ops.Maximum) and at_one == 1 and -1 < at_minus_one < 0:
        yield _Function(partial(ops.LeakyRelu, alpha=-at_minus_one), at_minus_one, 1)
    if isinstance(last, ops.Select) and far_below < 0 and abs(at_minus_one / far_below - 0.63212) < 1e-4:
        yield _Function(partial(_scaled_elu, above=at_one, below=-far_below), at_minus_one, at_one)


def recognize_activations(program: Program) -> Program:
    return Rules(_recognized)(program, stretches=_Stretches())


@dataclasses.dataclass(eq=False)
class _Spelling:
    """What is known of the stretches that have the same ops and constants, as each layer of a network has."""

    at_landmarks: Array
    verdicts: dict[Hashable, bool] = dataclasses.field(default_factory=dict)


class _Stretches:
    def __init__(self) -> None:
        self.chains: dict[Value, list[Value]] = {}
        """For each elementwise value, the nearest values that it is a function of alone."""
        self.spelt: dict[Value, dict[Value, _Spelling]] = {}
        """By a stretch's first value and its last."""
        self.spellings: dict[object, _Spelling] = {None: _Spelling(_LANDMARKS)}

    def add(self, node: Value) -> list[Value]:
        chains = [[x, *self.chains.get(x, ())] for x in node.inputs if x.rank or not x.is_constant]
        is_alike = chains and all(chain[0].shape == node.shape for chain in chains)
        shared = [x for x in chains[0] if all(x in chain for chain in chains[1:])] if is_alike else []
        self.chains[node] = shared[: 4 * _FARTHEST_INPUT]
        return shared[:_FARTHEST_INPUT]

    def spelling(self, node: Value, x: Value) -> _Spelling:
        known = self.spelt.setdefault(x, {x: self.spellings[None]})
        for y in walk([node], known.__contains__):
            parts = [known[each] for each in y.inputs]
            key = y if y.is_constant else (type(y), *y.attributes.values(), *parts)
            if key not in self.spellings:
                results = y.data if y.is_constant else compute(y, *(each.at_landmarks for each in parts))
                self.spellings[key] = _Spelling(results)
            known[y] = self.spellings[key]
        return known[node]


@rule
def _recognized(node: ops.Elementwise, *, stretches: _Stretches, facts: Analysis) -> Value | None:
    sources = stretches.add(node)
    if isinstance(node, ops.Arithmetic | ops.Select | ops.Maximum | ops.Minimum) and node.dtype == F32:
        for x in (x for x in reversed(sources) if x.dtype == F32):
            spelling = stretches.spelling(node, x)
            for function in _candidates(node, *spelling.at_landmarks.tolist()):
                if (trial := (function, _special(facts(x)))) not in spelling.verdicts:
                    spelling.verdicts[trial] = _agrees(node, x, *trial)
                if spelling.verdicts[trial]:
                    return function.build(x)
    return None


def _special(x: Facts) -> tuple[float, ...]:
    """The numbers that it may be, of those that are not finite."""
    return (*(end for end in (x.low, x.high) if np.isinf(end)), *([np.nan] if x.may_be_nan else []))


def _agrees(node: Value, x: Value, function: _Function, special: tuple[float, ...]) -> bool:
    steps = walk([node], lambda each: each is x or each.is_constant)
    if (points := with_all_jumps(_GRID, x, steps)) is None:
        return False
    points = np.append(points, np.array(special, F32))
    variable = ops.Input(points.shape, F32)
    (got,), (wanted,) = evaluate([node], {x: points}), evaluate([function.build(variable)], {variable: points})
    size = np.nan_to_num(np.abs(points), posinf=0)
    overflowed = np.isinf(got) & (size > LARGEST / 8)
    return bool(np.all(np.isclose(got, wanted, 4e-6, function.slack * size + 1e-37, equal_nan=True) | overflowed))
