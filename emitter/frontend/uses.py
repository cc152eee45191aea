"""What the program does with each input: the evidence for its role, and for its test values."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from jax2tflite.emitter.ir import Dim, Program, Value, dims, dtypes, ops, reachable

_KeepsScale = ops.Movement | ops.Cast | ops.Variable | ops.Result
_KeepsRange = _KeepsScale | ops.Add | ops.Sub | ops.Mul | ops.Select | ops.Minimum | ops.Maximum


@dataclasses.dataclass
class Use:
    limit: int | None = None
    """For an index: the size of the smallest axis that it indexes."""
    fan_in: int | None = None
    """For a weight: how many products each of its results sums."""
    positive: bool = False
    """It feeds a square root or a logarithm directly, as a variance does."""
    controls_loop: bool = False
    """A loop's termination depends on it."""
    is_length: bool = False
    """It says how many positions count, as in `arange(n) < length`."""
    is_offset: bool = False
    """It says where in an array an update is written."""


def uses_of(program: Program, sizes: Mapping[str, int]) -> dict[str, Use]:
    graph = Graph(program)

    def sized(pairs: Iterable[tuple[Value, Dim]]) -> list[tuple[Value, int]]:
        return [(x, int(dims.evaluate(size, {"unknown": 1, **sizes}))) for x, size in pairs]

    limits = graph.least(sized(pair for node in graph.nodes for pair in _indices(node)), _keeps_range)
    lengths = graph.least(sized(pair for node in graph.nodes for pair in _lengths(node)), _keeps_range)
    fan_ins = graph.least(
        sized(pair for node in graph.nodes for pair in _weights(node)), lambda x: isinstance(x, _KeepsScale)
    )
    roots = ((node.x, 0) for node in graph.nodes if isinstance(node, ops.Sqrt | ops.Rsqrt | ops.Log))
    positive = graph.least(roots, _keeps_sign)
    controlling = graph.least(((x.condition, 0) for x in graph.nodes if isinstance(x, ops.While)), lambda _: True)
    offsets = graph.least(((x.start, 0) for x in graph.nodes if isinstance(x, ops.UpdateSlice)), _keeps_range)
    return {
        name: Use(
            limits.get(x, lengths.get(x)), fan_ins.get(x), x in positive, x in controlling, x in lengths, x in offsets
        )
        for name, x in program.inputs.items()
    }


class Graph:
    def __init__(self, program: Program) -> None:
        self.nodes = program.values
        loops = [node for node in self.nodes if isinstance(node, ops.While)]
        self._carried = {x: ends for loop in loops for x, *ends in zip(loop.variables, loop.initial, loop.following)}

    def least(self, marks: Iterable[tuple[Value, int]], through: Callable[[Value], bool]) -> dict[Value, int]:
        """Propagates each number back from its value, through the ops for which `through` holds. The least wins."""
        found: dict[Value, int] = {}

        def step(x: Value) -> Iterable[Value]:
            return self.sources(x) if x not in found and through(x) else ()

        for start, number in sorted(marks, key=lambda mark: mark[1]):
            found |= dict.fromkeys(reachable([start], step).difference(found), number)
        return found

    def sources(self, node: Value) -> Iterable[Value]:
        match node:
            case ops.Result(ops.While(variables=variables), index):
                return [variables[index]]
            case ops.Result(ops.If(condition, if_true, if_false), index):
                return [condition, if_true[index], if_false[index]]
        return self._carried.get(node, node.inputs)


def _indices(node: Value) -> Iterator[tuple[Value, Dim]]:
    """The operands that are positions, each with the size that it must stay below."""
    match node:
        case ops.Gather(x, index, axis):
            yield index, x.shape[axis]
        case ops.Segments(_, segments, count):
            yield segments, count
        case ops.UpdateSlice(whole, update, start):
            is_listed = isinstance(start, ops.Concatenate) and len(start.parts) == whole.rank
            starts = zip(start.inputs if is_listed else [start] * whole.rank, whole.shape, update.shape)
            yield from ((x, size - part + 1) for x, size, part in starts if size != part)
        case ops.Minimum(x, last) if dtypes.is_integer(x.dtype) and 0 < (last.scalar or 0) < 2**24:
            yield x, last.scalar + 1  # the clamp before an index
        case ops.Equal(x, y) if dtypes.is_integer(x.dtype):  # a one-hot encoding
            yield from ((label, count) for label, other in ((x, y), (y, x)) if (count := _classes(other)))


def _lengths(node: Value) -> Iterator[tuple[Value, Dim]]:
    if isinstance(node, ops.Less | ops.LessEqual) and dtypes.is_integer(node.x.dtype):
        yield from ((x, count + 1) for x, other in (node.inputs, node.inputs[::-1]) if (count := _classes(other)))


def _classes(x: Value) -> Dim | None:
    """n, if `x` counts from 0 up to n."""
    while isinstance(x, ops.Broadcast | ops.Reshape):
        x = x.x
    counts = x.is_constant and x.is_small and x.size > 1 and x.data.ravel().tolist() == list(range(x.size))
    return x.size if counts or isinstance(x, ops.Iota) else None


def _weights(node: Value) -> Iterator[tuple[Value, Dim]]:
    if isinstance(node, ops.MatrixProduct):
        yield node.y, node.x.shape[-1]
    elif isinstance(node, ops.Layer):
        yield node.weights, node.fan_in


def _keeps_range(node: Value) -> bool:
    return dtypes.is_integer(node.dtype) and isinstance(node, _KeepsRange)


def _keeps_sign(node: Value) -> bool:
    is_scaling = isinstance(node, ops.Mul) and any(x.scalar for x in node.inputs)
    return is_scaling or isinstance(node, _KeepsScale | ops.Add | ops.Div)
