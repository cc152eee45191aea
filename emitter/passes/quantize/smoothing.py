"""Smoothing and cross-layer equalization: rescales a layer's input channels, and its weights by the inverse.

A row of data shares one scale, and so does a row of weights, so an outlier channel in either costs the others their
precision. With `x` and `w` for the RMS of a channel's data and weights, dividing the data by sqrt(x / w) minimizes the
noise from both. The division is folded into the ops that produce the data where the graph allows, or else is a MUL.

Before: dense(relu(dense(x, v, bias)), w)   After: dense(relu(dense(x, v / factors, bias / factors)), w * factors)
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from jax2tflite.emitter.ir import F32, Array, Program, Value, b, constant, dims, ops, translate, walk, with_origin
from jax2tflite.emitter.ir.schedule import schedule
from jax2tflite.emitter.passes.quantize.patterns import is_channelwise, is_on_a_grid, kind_of
from jax2tflite.emitter.passes.quantize.rotation import rotate, worth_rotating
from jax2tflite.emitter.passes.quantize.statistics import Calibrate, Statistics, column_energies
from jax2tflite.emitter.tflite.buffers import Buffers

Item = TypeVar("Item")
_FIXED = "fixed"
_FLOOR = 0.25
"""The least RMS assumed of a channel, relative to the median: other inputs may activate one that samples did not."""
_LEAST_GAIN, _LEAST_GAIN_IF_COSTLY, _CHEAP = 1.15, 4, 256
"""The noise reduction that justifies an extra MUL where each element meets `_CHEAP` weights or more, and elsewhere."""


class Partition:
    """Disjoint sets. A member that was never joined is a set by itself."""

    def __init__(self, groups: Iterable[Iterable[Hashable]]) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        for group in groups:
            roots = [self[member] for member in group]
            self._parents.update((root, roots[0]) for root in roots[1:])

    def __getitem__(self, member: Hashable) -> Hashable:
        """The representative of its set."""
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def grouped(self, items: Iterable[Item], member: Callable[[Item], Hashable]) -> dict[Hashable, list[Item]]:
        groups = defaultdict(list)
        for item in items:
            groups[self[member(item)]].append(item)
        return groups


def smooth(calibrate: Calibrate, programs: Sequence[Program]) -> list[Program]:
    """The rescaled weights are recipes, which take no memory until they are read."""
    if not (statistics := calibrate(programs)).moments:
        return list(programs)
    smoother = _Smoother(programs, statistics)
    smoothed = [translate(program, smoother.rescaled) for program in programs]
    return [rotate(program, statistics, smoother.to_rotate) for program in smoothed]


class _Smoother:
    """Groups the values, and each layer's `(weights, "columns")` and `(weights, "rows")`, that must share factors."""

    def __init__(self, programs: Sequence[Program], statistics: Statistics) -> None:
        self.statistics = statistics
        self.outputs = [x for program in programs for x in program.outputs.values()]
        self.values = walk(self.outputs)
        self.main = {x for each in programs for x in schedule([], list(each.outputs.values())).steps}
        """The values outside loops and branches."""
        self.tables = {x.x for x in self.values if isinstance(x, ops.Gather)}
        self.layers = dict.fromkeys(self._changeable_layers())
        self.rotated = worth_rotating([x for x in self.layers if x.weights not in self.tables], statistics)
        self.to_rotate = set[Value]()
        """Those weights, once they are rescaled."""
        self.columns = {weights: column_energies(weights.data) for weights in statistics.moments}
        self.absorbing = set[Value]()
        """The arithmetic whose constant takes the factors."""
        self.multiplied = set[Value]()
        """The layers that get a MUL before them."""
        self.multiplied = set(self._worth_a_multiplication(self._partition()))
        self.sets = self._partition()
        groups = self.sets.grouped(self.layers, lambda x: (x.weights, "columns"))
        self.factors = {key: self._solve(layers, 1) for key, layers in groups.items() if key != self.sets[_FIXED]}

    def _changeable_layers(self) -> Iterator[ops.Layer]:
        """Those whose weights can be rescaled for all their readers alike, so that the file holds no second copy."""
        buffer_of, uses = cache(Buffers().index), defaultdict(list)
        for node in self.values:
            for x in _float_inputs(node, is_constant=True):
                uses[buffer_of(x)].append(node)

        def agrees(use: Value, layer: ops.Layer) -> bool:
            if isinstance(use, ops.Gather):
                return use.x is layer.weights and use.axis == 0 and use.x.rank == 2
            return isinstance(use, type(layer)) and use.weights is layer.weights and _float_inputs(use) == [use.x]

        for x in (x for x in self.values if isinstance(x, ops.Layer) and x.weights.is_constant):
            if all(use in self.main and agrees(use, x) for use in uses[buffer_of(x.weights)]) and not is_on_a_grid(x):
                yield x

    def _partition(self) -> Partition:
        return Partition([[_FIXED, *self.outputs], *(x for node in self.values for x in self._constraints(node))])

    def _constraints(self, node: Value) -> Iterator[list[Hashable]]:
        """Groups that must have the same factors. The factors of `_FIXED` are 1."""
        is_homogeneous = getattr(node, "activation", None) in (None, ops.Relu)
        if isinstance(node, ops.Layer) and node in self.layers:
            data = (node.x, "multiplied") if node in self.multiplied else node.x
            yield [data, (node.weights, "columns"), *([] if _is_ungrouped(node) else [_FIXED])]
            has_free_rows = is_homogeneous and node.weights not in self.tables
            yield [node, (node.weights, "rows"), *([] if has_free_rows else [_FIXED])]
            return
        kind, operands, constants = kind_of(node), _float_inputs(node), _float_inputs(node, is_constant=True)
        alike = [x for x in operands if x.rank and x.shape[-1:] == node.shape[-1:] and dims.is_static(x.shape[-1:])]
        # The constant of an integer op has a single scale, so it cannot take factors.
        fits = all(x.size == 1 or x.shape[-1:] == node.shape[-1:] for x in constants)
        can_absorb = fits and node not in self.statistics.integer
        carried: list[Value] = []
        if not is_homogeneous or not alike or node not in self.main:
            pass
        elif kind is ops.Mul and constants and can_absorb:
            self.absorbing.add(node)
            return
        elif kind is ops.Mul and len(set(operands)) + len(constants) == 2:
            carried = sorted(alike, key=lambda x: not isinstance(x, ops.Layer))[:1]
        elif kind in (ops.Add, ops.Sub) and alike == operands and (can_absorb or not constants):
            self.absorbing.update([node] if constants else [])
            carried = alike
        elif alike == operands and is_channelwise(node) and all(map(_is_scale_invariant, constants)):
            carried = alike
        yield [node, *carried] if carried else [node, _FIXED]
        yield [_FIXED, *(x for x in operands if x not in carried)]

    def _solve(self, layers: Sequence[ops.Layer], least_gain: float) -> Array | None:
        """The best factors for these layers, each of which counts equally, if they reduce the noise by `least_gain`."""
        shares = [
            (each.energy.reshape(-1, len(columns)).mean(0), columns)
            for weights in dict.fromkeys(layer.weights for layer in layers)
            for each in self.statistics.moments.get(weights, ())
            if (columns := self.columns[weights]).any()
        ]
        if not shares:
            return None
        data, weights = (np.sum([x / x.sum() for x in side], 0) for side in zip(*shares))
        # With four bits, the weights' noise is the larger part, and a rotation evens out the data anyway.
        is_int4 = (x.weights in self.rotated and self.statistics.dynamic[x.weights] == "int4" for x in layers)
        power = 0.125 if any(is_int4) else 0.25
        ratios = _floored(data) ** power / _floored(weights) ** (0.5 - power)
        factors = np.asarray(ratios / np.exp(np.log(ratios).mean()), np.float32)
        return factors if _noise(data, weights) > least_gain * _noise(data / factors**2, weights * factors**2) else None

    def _worth_a_multiplication(self, sets: Partition) -> Iterator[Value]:
        """Of the layers whose data cannot take factors. A MUL splits a chain of integer ops only at raw inputs."""
        layers = [x for x in self.layers if _is_ungrouped(x) and sets[x.x] == sets[_FIXED]]
        integer = self.statistics.integer
        for family in Partition([x.x, x.weights] for x in layers).grouped(layers, lambda x: x.x).values():
            on_floats = all(x not in integer or (x.x.inputs and x.x not in integer) for x in family)
            work = sum(x.weights.size / x.weights.shape[-1] for x in family) / len({x.x for x in family})
            least = _LEAST_GAIN if on_floats and work >= _CHEAP else _LEAST_GAIN_IF_COSTLY
            is_allowed = on_floats or all(x.weights in self.statistics.on_raw_inputs for x in family)
            if is_allowed and self._solve(family, least) is not None:
                yield from family

    def _factors(self, member: Hashable) -> Any:
        return 1 if (found := self.factors.get(self.sets[member])) is None else found

    def rescaled(self, node: Value, inputs: list[Value]) -> Value:
        """The op that computes `node` divided by its factors, from operands that are divided by theirs."""
        if node in self.absorbing:
            (data,), position = _float_inputs(node), node.inputs[1].is_constant
            undone = self._factors(data) if kind_of(node) is ops.Mul else 1
            inputs[position] = _scaled(inputs[position], undone / self._factors(node), node.rank)
        elif isinstance(node, ops.Gather):
            columns = self._factors((node.x, "columns"))
            return _scaled(node.on([_scaled(inputs[0], columns, 2), inputs[1]]), 1 / columns, node.rank)
        elif isinstance(node, ops.Layer) and node in self.layers:
            columns, rows = self._factors((node.weights, "columns")), self._factors((node.weights, "rows"))
            weights = _scaled(node.weights, columns, node.weights.rank)
            if np.ndim(rows):
                with with_origin(node.weights.origin):
                    weights /= b.place_axes(constant(rows), [node.output_axis], weights.rank)
            if moments := self.statistics.moments.get(node.weights):
                self.statistics.moments[weights] = [each.divided(columns) for each in moments]
            self.to_rotate.update([weights] if node.weights in self.rotated else [])
            data = _scaled(inputs[0], self._factors(node.x) / columns, node.x.rank)
            inputs[:3] = data, weights, _scaled(node.bias, 1 / rows, 1)
        return node.on(inputs)


def _scaled(x: Value, factors: Any, rank: int) -> Value:
    """Multiplied along the last axis. A constant keeps its origin, since a layer may be named after its weights."""
    if np.all(factors == 1):
        return x
    with with_origin(x.origin) if x.is_constant else contextlib.nullcontext():
        return x * b.with_rank(constant(factors), rank)


def _floored(energies: Array) -> Array:
    return energies + _FLOOR**2 * np.median(energies[energies > 0])


def _noise(data: Array, weights: Array) -> float:
    """An estimate from each channel's energy: either side's scale follows its outliers, and meets all of the other."""
    return float(np.linalg.norm(data) * weights.sum() + np.linalg.norm(weights) * data.sum())


def _float_inputs(node: Value, is_constant: bool = False) -> list[Value]:
    return [x for x in node.inputs if x.dtype == F32 and x.is_constant == is_constant]


def _is_ungrouped(layer: ops.Layer) -> bool:
    return bool(layer.x.shape[-1] == layer.weights.shape[-1])


def _is_scale_invariant(x: Value) -> bool:
    """Whether a constant means the same at any scale, as a pool's padding does."""
    return bool(np.all((x.data == 0) | (np.abs(x.data) > 1e30)))
