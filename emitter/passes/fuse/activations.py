"""Recognizes activation functions by what they compute, since each library and JAX release decomposes them its own way.

A subgraph of elementwise ops on one tensor and on scalars is a function of one variable. Its values at three probe
points suggest which activation it might be. It is replaced only if `equivalence` proves it within rounding of that
activation at every float, and if the two agree at zero, NaN and the infinities.

Before: 0.5 * x * erfc(-x / sqrt(2)), some 60 ops.   After: gelu(x).
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import F32, Analysis, Array, Program, Rules, Value, b, evaluate, ops, rule, walk
from jax2tflite.emitter.ir.evaluation import compute
from jax2tflite.emitter.ir.facts import Facts
from jax2tflite.emitter.passes.fuse.equivalence import Tolerance, is_within

_PROBE_POINTS = np.array([-100, -1, 1], F32)
_SPECIAL = np.array([-np.inf, np.inf, np.nan], F32)
_PIECEWISE_LINEAR, _SMOOTH = Tolerance(3e-7), Tolerance(4e-6)
_FARTHEST_INPUT = 6


class _Function(NamedTuple):
    build: Callable[[Value], Value]
    at_minus_one: float
    at_one: float
    tolerance: Tolerance = _SMOOTH


class _Match(NamedTuple):
    """An activation that a subgraph is proved to compute at all finite numbers."""

    build: Callable[[Value], Value]
    exceptions: list[float]
    """The inputs among NaN and the infinities at which the subgraph and the activation differ."""


def _softplus(x: Value) -> Value:
    """Has no comparison, so XNNPACK can run it: log1p(u) = 2 atanh(u / (2 + u)), and u is at most 1."""
    small = b.exp(-abs(x))
    ratio = small / (small + 2)
    return ops.Relu(x) + ratio * b.polynomial(ratio * ratio, [2 / n for n in range(13, 0, -2)])


def _scaled_elu(x: Value, above: float, below: float) -> Value:
    if above == below == 1:
        return ops.Elu(x)
    return ops.Relu(x) * above + ops.Elu(b.minimum(x, 0)) * below


_FIXED = [
    _Function(ops.Relu, 0, 1, _PIECEWISE_LINEAR),
    _Function(ops.Relu6, 0, 1, _PIECEWISE_LINEAR),
    _Function(ops.Logistic, 0.26894, 0.73106),
    _Function(partial(ops.Gelu, approximate=False), -0.15866, 0.84134, Tolerance(4e-6, 5e-7)),
    _Function(partial(ops.Gelu, approximate=True), -0.15881, 0.84119, Tolerance(4e-6, 5e-7)),
    _Function(ops.HardSwish, -0.33333, 0.66667, Tolerance(4e-6, 2e-7)),
    _Function(_softplus, 0.31326, 1.31326),
]


def _candidates(last: Value, far_below: float, at_minus_one: float, at_one: float) -> Iterator[_Function]:
    yield from (each for each in _FIXED if abs(each.at_minus_one - at_minus_one) + abs(each.at_one - at_one) < 1e-4)
    if isinstance(last, ops.Select | ops.Maximum) and at_one == 1 and -1 < at_minus_one < 0:
        yield _Function(partial(ops.LeakyRelu, alpha=-at_minus_one), at_minus_one, 1, _PIECEWISE_LINEAR)
    if isinstance(last, ops.Select) and far_below < 0 and abs(at_minus_one / far_below - 0.63212) < 1e-4:
        yield _Function(partial(_scaled_elu, above=at_one, below=-far_below), at_minus_one, at_one)


def recognize_activations(program: Program) -> Program:
    return Rules(_recognized)(program, subgraphs=_Subgraphs())


@dataclasses.dataclass(eq=False)
class _Form:
    """Results shared by all subgraphs with the same ops and constants, such as those of each layer of a network."""

    at_probes: Array
    matches: list[_Match] | None = None
    """None until the proofs have been tried."""


class _Subgraphs:
    def __init__(self) -> None:
        self.chains: dict[Value, list[Value]] = {}
        """For each elementwise value, the nearest values that determine it on their own: its dominators."""
        self.by_ends: dict[Value, dict[Value, _Form]] = {}
        """The form of each subgraph, by its input and then by its result."""
        self.forms: dict[object, _Form] = {None: _Form(_PROBE_POINTS)}

    def add(self, node: Value) -> list[Value]:
        chains = [[x, *self.chains.get(x, ())] for x in node.inputs if x.rank or not x.is_constant]
        is_alike = chains and all(chain[0].shape == node.shape for chain in chains)
        shared = [x for x in chains[0] if all(x in chain for chain in chains[1:])] if is_alike else []
        self.chains[node] = shared[: 4 * _FARTHEST_INPUT]
        return shared[:_FARTHEST_INPUT]

    def form(self, node: Value, x: Value) -> _Form:
        known = self.by_ends.setdefault(x, {x: self.forms[None]})
        for y in walk([node], known.__contains__):
            parts = [known[each] for each in y.inputs]
            key = y if y.is_constant else (type(y), *y.attributes.values(), *parts)
            if key not in self.forms:
                results = y.data if y.is_constant else compute(y, *(each.at_probes for each in parts))
                self.forms[key] = _Form(results)
            known[y] = self.forms[key]
        return known[node]


@rule
def _recognized(node: ops.Elementwise, *, subgraphs: _Subgraphs, facts: Analysis) -> Value | None:
    sources = subgraphs.add(node)
    if isinstance(node, ops.Arithmetic | ops.Select | ops.Maximum | ops.Minimum) and node.dtype == F32:
        for x in (x for x in reversed(sources) if x.dtype == F32):
            form = subgraphs.form(node, x)
            if form.matches is None:
                candidates = _candidates(node, *form.at_probes.tolist())
                form.matches = [match for each in candidates if (match := _proved(node, x, each))]
            for match in form.matches:
                if not any(_may_be(facts(x), number) for number in match.exceptions):
                    return match.build(x)
    return None


def _may_be(x: Facts, number: float) -> bool:
    return x.may_be_nan if np.isnan(number) else x.low <= number <= x.high


def _proved(node: Value, x: Value, function: _Function) -> _Match | None:
    if (fused := function.build(x)) is node:
        return None
    (got_zero, *got), (wanted_zero, *wanted) = evaluate([node, fused], {x: np.append(np.float32(0), _SPECIAL)})
    if not abs(got_zero - wanted_zero) <= function.tolerance.relative * abs(wanted_zero):
        return None
    differs = np.not_equal(got, wanted) & ~(np.isnan(got) & np.isnan(wanted))
    # A limit that is off by one rounding is deliberate: `clip(sigmoid(x), tiny, 1 - eps)` keeps a logarithm finite.
    has_other_limit = np.any(differs & np.isfinite(got) & np.isfinite(wanted))
    if has_other_limit or not is_within(node, fused, x, function.tolerance):
        return None
    return _Match(function.build, _SPECIAL[differs].tolist())
