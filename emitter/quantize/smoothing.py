"""Evens out the channels of what layers read, and lets their weights make up for it. The function stays the same.

A row of data shares one scale, and so does a row of weights, so a channel that is far louder than the others in either
takes their precision. With `x` and `w` for the RMS of a channel's data and weights, dividing the data by sqrt(x / w)
gives the least noise from both. The division is folded into whatever makes the data, where the graph allows.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Set

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.calibration import Moments
from jax2tflite.emitter.quantize.editing import Editor, copy_of, drop_unused_buffers, elements
from jax2tflite.emitter.quantize.graph import (
    MOVES,
    Graph,
    Partition,
    Place,
    bias_of,
    bias_position,
    data_of,
    is_plain_layer,
    keeps_channels,
    place_of,
    size_of,
)
from jax2tflite.emitter.quantize.plan import Method, Plan
from jax2tflite.emitter.quantize.rounding import shared_axes
from jax2tflite.emitter.tflite import ModelFile, Operator, shape_of

_FIXED = "fixed"
_LINEAR = (schema.ActivationFunctionType.NONE, schema.ActivationFunctionType.RELU)
_QUIETEST = 0.25
"""A channel is taken to be at least this loud, beside the median one. Other inputs may wake one that slept."""
_WORTH_AN_OP, _WORTH_ANY_COST, _CHEAP = 1.15, 4, 256
"""By what factor the noise must fall for a MUL of its own: if each number meets `_CHEAP` weights, and if not."""


def smoothed(
    graph: Graph, plan: Plan, moments: Mapping[Place, Moments], fixed: Set[int], has_integer_ports: bool
) -> tuple[ModelFile, dict[Place, Moments]]:
    """The model, and its layers' moments. The buffers in `fixed` keep their numbers."""
    model = copy_of(graph.model)
    kept = {place for place, op in graph.layers.items() if not fixed.isdisjoint(x.buffer for x in op.inputs)}
    _Channels(Graph(model), plan, moments, kept).add_factors(set() if has_integer_ports else graph.raw())
    channels = _Channels(Graph(model), plan, moments, kept)
    moments = channels.rescale()
    drop_unused_buffers(model)
    return model, moments


@dataclasses.dataclass
class _Loudness:
    """Of each channel, as shares of the whole, summed over layers."""

    data: Array | float = 0.0
    weights: Array | float = 0.0

    @property
    def factors(self) -> Array:
        data, weights = (x + _QUIETEST**2 * np.median(x[x > 0]) for x in map(np.asarray, (self.data, self.weights)))
        factors = (data / weights) ** 0.25
        return np.asarray(factors / np.exp(np.log(factors).mean()), np.float32)

    @property
    def gain(self) -> float:
        """An estimate: each side's step goes with its loudest channels, and meets all of the other side."""

        def noise(data: Array, weights: Array) -> float:
            return float(np.linalg.norm(data) * weights.sum() + np.linalg.norm(weights) * data.sum())

        data, weights, squares = np.asarray(self.data), np.asarray(self.weights), self.factors**2
        return noise(data, weights) / noise(data / squares, weights * squares)


class _Channels:
    """Sorts tensors, and the columns and rows of weights, into sets that must share their factors."""

    def __init__(self, graph: Graph, plan: Plan, moments: Mapping[Place, Moments], kept: Set[Place]) -> None:
        self.graph, self.plan, self.moments = graph, plan, moments
        self.sets = Partition[Hashable]()
        self.sets.join([_FIXED, *graph.inputs, *graph.outputs])
        self.free = {place for place, op in graph.layers.items() if place not in kept and self._is_free(op)}
        """The layers whose weights may change."""
        self.absorbing = set[Place]()
        for op in graph.ops.values():
            for each in self._links(op):
                self.sets.join(each)

    def _is_free(self, op: Operator) -> bool:
        uses, shape = self.graph.uses[op.inputs[1].buffer], shape_of(op.inputs[1])

        def agrees(use: Operator) -> bool:
            if use.name == "GATHER":
                is_lookup = use.options.axis == 0 and shape_of(use.inputs[0]) == shape and len(shape) == 2
                return is_lookup and place_of(use) not in self.graph.outputs
            return use.name == op.name and is_plain_layer(use) and shape_of(use.inputs[1]) == shape

        return is_plain_layer(op) and all(use.subgraph in self.graph.mains and agrees(use) for use in uses)

    def _links(self, op: Operator) -> Iterator[list[Hashable]]:
        graph, result, operands = self.graph, place_of(op), self.graph.computed(op)
        is_linear = getattr(op.options, "fusedActivationFunction", 0) in _LINEAR
        if result in self.free:
            columns, rows = _sides(op)
            yield [data_of(op), columns, *([] if keeps_channels(op) else [_FIXED])]
            yield [result, rows, *([] if is_linear and not graph.is_tied(op.inputs[1]) else [_FIXED])]
            return
        # A constant of an integer op has one scale, so it cannot take factors.
        is_float = result not in self.plan or self.plan[result].method is not Method.INTEGER
        constants = [graph.tensor(x) for x in graph.floats(op) if x not in operands]
        alike = [x for x in operands if graph.width(x) == graph.width(result) > 0]
        can_take = is_float and all(size_of(x) == 1 or shape_of(x)[-1] == graph.width(result) for x in constants)
        carried: list[Place] = []
        if not is_linear or not alike or op.subgraph not in graph.mains:
            pass
        elif op.name == "MUL" and constants and can_take:
            self.absorbing.add(result)
            return
        elif op.name == "MUL" and len(set(operands)) == 2:
            carried = sorted(alike, key=lambda x: x not in self.graph.layers)[:1]
        elif op.name == "MUL" and constants:
            carried = alike
        elif op.name in ("ADD", "SUB") and alike == operands and (can_take or not constants):
            self.absorbing.update([result] if constants else [])
            carried = alike
        elif alike == operands and keeps_last_axis(graph, op) and all(map(self._is_unmoved, constants)):
            carried = alike
        yield [*carried, result] if carried else [_FIXED, *((op.subgraph, i) for i in op.raw.outputs)]
        yield [_FIXED, *(x for x in operands if x not in carried)]

    def _is_unmoved(self, constant: object) -> bool:
        """Whether it means the same at any scale, as the padding of a pool does."""
        data = elements(self.graph.model, constant)
        return bool(np.all((data == 0) | (data < -1e30)))

    def _loudness(self, sets: Partition[Hashable]) -> dict[Hashable, _Loudness]:
        found: dict[Hashable, _Loudness] = defaultdict(_Loudness)
        for place, op in self.graph.layers.items():
            if place in self.free and place in self.moments and sets[_sides(op)[0]] != sets[_FIXED]:
                weights = elements(self.graph.model, op.inputs[1])
                weights = weights.reshape(-1, weights.shape[-1])
                columns = np.einsum("nk,nk->k", weights, weights).astype(np.float64)
                data = self.moments[place].energy.reshape(-1, len(columns)).mean(0)
                if columns.any():
                    each = found[sets[_sides(op)[0]]]
                    each.data, each.weights = each.data + data / data.sum(), each.weights + columns / columns.sum()
        return found

    def add_factors(self, raw: Set[Place]) -> None:
        """Where data cannot take its factors, and they are worth it, put a MUL by ones before its layers.

        That is worth much to `raw` inputs in mixed units, so those may be multiplied even in a model of integers.
        """
        families, members = Partition[Hashable](), defaultdict(list)
        layers = [op for place, op in self.graph.layers.items() if place in self.free and keeps_channels(op)]
        layers = [op for op in layers if self.sets[data_of(op)] == self.sets[_FIXED]]
        for op in layers:
            families.join([data_of(op), _sides(op)[0]])
        for op in layers:
            members[families[data_of(op)]].append(op)
        for family, loudness in self._loudness(families).items():
            ops = members.get(family, [])
            on_floats = all(map(self._reads_floats, ops))
            if not ops or not (on_floats or raw >= set(map(data_of, ops))):
                continue
            work = sum(size_of(op.inputs[1]) / shape_of(op.inputs[1])[-1] for op in ops) / len(set(map(data_of, ops)))
            if loudness.gain > (_WORTH_AN_OP if on_floats and work >= _CHEAP else _WORTH_ANY_COST):
                products: dict[Place, int] = {}
                for op in ops:
                    if data_of(op) not in products:
                        products[data_of(op)] = _multiplied(op, data_of(op), 1.0, before=True)
                    op.raw.inputs[op.kernel.data] = products[data_of(op)]

    def _reads_floats(self, op: Operator) -> bool:
        """Whether a MUL in float can come before it without parting a chain of integer ops."""
        if self.plan[place_of(op)].method.gives_floats:
            return True
        return data_of(op) in self.plan and self.plan[data_of(op)].method.gives_floats

    def rescale(self) -> dict[Place, Moments]:
        graph, moments, one = self.graph, dict(self.moments), np.ones(1, np.float32)
        loudness = self._loudness(self.sets)
        factors = {key: each.factors for key, each in loudness.items() if each.gain > 1}
        changed: dict[int, int] = {}

        def of(member: Hashable) -> Array:
            return factors.get(self.sets[member], one)

        for place in sorted(self.absorbing):
            op = graph.ops[place]
            (data,), position = graph.computed(op), int(not op.inputs[0].buffer)
            if of(place) is not one or of(data) is not one:
                _scale(op, position, (of(data) if op.name == "MUL" else one) / of(place))
        tables = [(op, of((op.inputs[0].buffer, "columns"))) for op in graph.layers.values() if op.name == "GATHER"]
        for place, op in graph.layers.items():
            columns, rows = map(of, _sides(op)) if place in self.free else (one, one)
            if columns is one and rows is one:
                continue
            weights, edit = op.inputs[1], Editor(op)
            if weights.buffer not in changed:
                scaled = np.multiply(elements(graph.model, weights), columns, order="C")
                if rows is not one:
                    scaled /= np.expand_dims(rows, shared_axes(op))
                changed[weights.buffer] = graph.model.buffers.index(scaled)
            edit.read(1, edit.tensor(weights, "smoothed", buffer=changed[weights.buffer]))
            if bias_of(op) and rows is not one:
                _scale(op, bias_position(op), 1 / rows)
            if place in moments:
                moments[place] = moments[place].divided(columns)
        for op, columns in tables:
            if columns is not one:
                edit, table = Editor(op), op.inputs[0]
                edit.read(0, edit.tensor(table, "smoothed", buffer=changed[table.buffer]))
                restored = _multiplied(op, place_of(op), 1 / columns, before=False)
                for reader in graph.readers[place_of(op)]:
                    reader.raw.inputs = [restored if i == op.raw.outputs[0] else i for i in reader.raw.inputs]
        return moments


def keeps_last_axis(graph: Graph, op: Operator) -> bool:
    """For an op whose operands are as wide as its result: whether it treats each channel alone, at any scale."""
    last = len(shape_of(op.inputs[op.kernel.data])) - 1
    if op.name in ("SUM", "MEAN"):
        return last not in (graph.reduced_axes(op) or [last])
    if op.name in ("TRANSPOSE", "STRIDED_SLICE"):
        numbers, wanted = op.inputs[-1], last if op.name == "TRANSPOSE" else 1
        is_whole = len(shape_of(op.outputs[0])) == size_of(numbers) == last + 1
        return is_whole and bool(numbers.buffer) and elements(graph.model, numbers)[-1] == wanted
    if op.name == "GATHER":
        return bool(op.options.axis % (last + 1) != last)
    return op.name in MOVES or op.name in ("RELU", "LEAKY_RELU")


def _sides(op: Operator) -> tuple[Hashable, Hashable]:
    return (op.inputs[1].buffer, "columns"), (op.inputs[1].buffer, "rows")


def _scale(op: Operator, position: int, factors: Array) -> None:
    """One of its constants."""
    edit, constant = Editor(op), op.inputs[position]
    edit.read(position, edit.constant(constant, "smoothed", elements(op.model, constant) * factors))


def _multiplied(op: Operator, place: Place, factors: Array | float, before: bool) -> int:
    edit = Editor(op)
    data = edit.graph.tensors[place[1]]
    shape = (1,) * (len(shape_of(data)) - 1) + shape_of(data)[-1:]
    constant, product = (
        edit.constant(data, "factors", np.full(shape, factors, np.float32)),
        edit.tensor(data, "smoothed"),
    )
    (edit.before if before else edit.after)("MUL", [place[1], constant], product, schema.MulOptionsT())
    return product
