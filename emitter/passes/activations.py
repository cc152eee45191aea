"""Finds activation functions by what they compute, since each library and JAX release spells them differently.

A stretch of elementwise ops on one tensor and on scalars is a function of one variable. It is evaluated on a grid
over the whole range of float32 and around each of its own constants, and replaced if it agrees with a known function.

Before: 0.5 * x * erfc(-x / sqrt(2)), some 60 ops.   After: gelu(x).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.graph import OPS, Array, Value, apply, evaluate, placeholder, walk
from jax2tflite.emitter.ir.rewrite import Program, Uses, rewrite

_LANDMARKS = np.array([-100, -1, 1], F32)
_SPAN = np.logspace(-20, 30, 201)
_GRID = np.concatenate([np.linspace(-12, 12, 769), _SPAN, -_SPAN]).astype(np.float32)
_FARTHEST_INPUT = 6
_LAST_OPS = ("add", "sub", "mul", "div", "select", "maximum", "minimum")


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
    return apply("relu", x) + ratio * b.polynomial(ratio * ratio, [2 / n for n in range(13, 0, -2)])


def _scaled_elu(x: Value, above: float, below: float) -> Value:
    if above == below == 1:
        return apply("elu", x)
    return apply("relu", x) * above + apply("elu", b.minimum(x, 0)) * below


_FIXED = [
    _Function(partial(apply, "relu"), 0, 1),
    _Function(partial(apply, "relu6"), 0, 1),
    _Function(partial(apply, "logistic"), 0.26894, 0.73106),
    _Function(partial(apply, "gelu", approximate=False), -0.15866, 0.84134, 5e-7),
    _Function(partial(apply, "gelu", approximate=True), -0.15881, 0.84119, 5e-7),
    _Function(partial(apply, "hard_swish"), -0.33333, 0.66667, 1e-7),
    _Function(_softplus, 0.31326, 1.31326),
]


def _candidates(last: Value, far_below: float, at_minus_one: float, at_one: float) -> Iterator[_Function]:
    yield from (each for each in _FIXED if abs(each.at_minus_one - at_minus_one) + abs(each.at_one - at_one) < 1e-4)
    if last.op in ("select", "maximum") and at_one == 1 and -1 < at_minus_one < 0:
        yield _Function(partial(apply, "leaky_relu", alpha=-at_minus_one), at_minus_one, 1)
    if last.op == "select" and far_below < 0 and abs(at_minus_one / far_below - 0.63212) < 1e-4:
        yield _Function(partial(_scaled_elu, above=at_one, below=-far_below), at_minus_one, at_one)


def recognize_activations(program: Program) -> Program:
    return rewrite(program, _Recognizer())


class _Recognizer:
    def __init__(self) -> None:
        self.chains: dict[Value, list[Value]] = {}
        """For each value, the nearest values that it is a function of alone, itself first."""
        self.at_landmarks: dict[Value, dict[Value, Array]] = {}

    def __call__(self, node: Value, _: Uses) -> Value | None:
        self.chains[node] = [node, *self._sources(node)]
        if node.op not in _LAST_OPS or node.dtype != F32:
            return None
        for x in reversed(self.chains[node][1 : 1 + _FARTHEST_INPUT]):
            for function in _candidates(node, *self._landmarks(node, x)) if x.dtype == F32 else ():
                if _agrees(node, x, function):
                    return function.build(x)
        return None

    def _sources(self, node: Value) -> list[Value]:
        if node.op not in OPS or not (OPS[node.op].elementwise or node.op == "bitcast"):
            return []
        chains = [self.chains[x] for x in node.inputs if not (x.is_constant and not x.rank)]
        if not chains or any(chain[0].shape != node.shape for chain in chains):
            return []
        return [x for x in chains[0] if all(x in chain for chain in chains[1:])][: 4 * _FARTHEST_INPUT]

    def _landmarks(self, node: Value, x: Value) -> list[float]:
        known = self.at_landmarks.setdefault(x, {x: _LANDMARKS})
        missing = walk([node], known.__contains__)
        known.update(zip(missing, evaluate(missing, known)))
        return known[node].tolist()


def _agrees(node: Value, x: Value, function: _Function) -> bool:
    steps = walk([node], lambda each: each is x)
    constants = np.array([each.scalar for each in steps if each.is_constant and each.dtype == F32], F32)
    constants = constants[np.abs(constants) < 1e30]
    points = np.concatenate([_GRID, *(constants * np.float32(factor) for factor in (1, -1, 0.999, 1.001))])
    variable = placeholder("input", points.shape, F32)
    (got,), (wanted,) = evaluate([node], {x: points}), evaluate([function.build(variable)], {variable: points})
    return bool(np.all(np.abs(got - wanted) <= 4e-6 * np.abs(wanted) + function.slack * np.abs(points) + 1e-37))
