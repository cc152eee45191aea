"""What the program does with each input, which says what values make sense for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from jax2tflite.emitter.ir import dims, dtypes
from jax2tflite.emitter.ir.control import Branch, Loop
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.graph import Value
from jax2tflite.emitter.ir.ops import MOVEMENT
from jax2tflite.emitter.ir.rewrite import Program

_KEEPS_SCALE = ("cast", "variable", "result")
_KEEPS_RANGE = (*_KEEPS_SCALE, "add", "sub", "mul", "select", "minimum", "maximum")


@dataclasses.dataclass
class Role:
    limit: int | None = None
    """For an index: the least size that it indexes."""
    fan_in: int | None = None
    """For a weight: how many products each of its results sums."""
    positive: bool = False
    """It reaches a root or a logarithm as it is, as a variance does."""
    steers_loop: bool = False
    """When a loop ends depends on it."""


def roles_of(program: Program, sizes: Mapping[str, int]) -> dict[str, Role]:
    graph = _Graph(program)

    def sized(pairs: Iterable[tuple[Value, Dim]]) -> list[tuple[Value, int]]:
        return [(x, int(dims.evaluate(size, sizes))) for x, size in pairs]

    limits = graph.least(sized(pair for node in graph.nodes for pair in _indices(node)), _keeps_range)
    fan_ins = graph.least(sized(pair for node in graph.nodes for pair in _weights(node)), _keeps_scale)
    positive = graph.least(((x.inputs[0], 0) for x in graph.nodes if x.op in ("sqrt", "rsqrt", "log")), _keeps_sign)
    conditions = ((Loop.of(x.inputs).condition, 0) for x in graph.nodes if x.op == "while")
    steering = graph.least(conditions, lambda _: True)
    return {
        name: Role(limits.get(x), fan_ins.get(x), x in positive, x in steering) for name, x in program.inputs.items()
    }


class _Graph:
    def __init__(self, program: Program) -> None:
        self.nodes = program.values()
        loops = [Loop.of(node.inputs) for node in self.nodes if node.op == "while"]
        self._carried = {x: ends for loop in loops for x, *ends in zip(loop.variables, loop.initial, loop.following)}

    def least(self, marks: Iterable[tuple[Value, int]], through: Callable[[Value], bool]) -> dict[Value, int]:
        """Spread each number back from its value, through the ops for which `through` holds. The least one stays."""
        found: dict[Value, int] = {}
        for start, number in sorted(marks, key=lambda mark: mark[1]):
            pending = [start]
            while pending:
                if (node := pending.pop()) not in found:
                    found[node] = number
                    pending += self._sources(node) if through(node) else ()
        return found

    def _sources(self, node: Value) -> Iterable[Value]:
        if node.op == "result":
            control, index = node.inputs[0], node.attrs["index"]
            if control.op == "while":
                return [Loop.of(control.inputs).variables[index]]
            branch = Branch.of(control.inputs)
            return [branch.condition, branch.if_true[index], branch.if_false[index]]
        return self._carried.get(node, node.inputs)


def _indices(node: Value) -> Iterator[tuple[Value, Dim]]:
    """The operands that are positions, each with the size that it must stay below."""
    if node.op == "gather":
        yield node.inputs[1], node.inputs[0].shape[node.attrs["axis"]]
    elif node.op.startswith("segment_"):
        yield node.inputs[1], node.attrs["count"]
    elif node.op == "update_slice":
        whole, update, start = node.inputs[:3]
        starts = start.inputs if start.op == "concatenate" and len(start.inputs) == whole.rank else [start] * whole.rank
        yield from ((x, size - part + 1) for x, size, part in zip(starts, whole.shape, update.shape) if size != part)
    elif node.op in ("minimum", "equal") and dtypes.is_integer(node.inputs[0].dtype):
        for x, other in (node.inputs[:2], node.inputs[1::-1]):
            if node.op == "minimum" and other.scalar and 0 < other.scalar < 2**24:  # the clamp before an index
                yield x, other.scalar + 1
            elif node.op == "equal" and (count := _classes(other)):  # a one-hot encoding
                yield x, count


def _classes(x: Value) -> Dim | None:
    """n, if `x` counts from 0 up to n."""
    while x.op in ("broadcast", "reshape"):
        x = x.inputs[0]
    counts = x.is_constant and x.is_small and x.size > 1 and x.data.ravel().tolist() == list(range(x.size))
    return x.size if counts or x.op == "iota" else None


def _weights(node: Value) -> Iterator[tuple[Value, Dim]]:
    if node.op == "matmul":
        yield node.inputs[1], node.inputs[1].shape[-1 if node.attrs.get("transpose_y") else -2]
    elif node.op in ("conv", "transposed_conv", "dense"):
        yield node.inputs[1], dims.product(node.inputs[1].shape[1:])
    elif node.op == "depthwise_conv":
        yield node.inputs[1], dims.product(node.inputs[1].shape[1:3])


def _keeps_scale(node: Value) -> bool:
    return node.op in MOVEMENT or node.op in _KEEPS_SCALE


def _keeps_range(node: Value) -> bool:
    return dtypes.is_integer(node.dtype) and (node.op in MOVEMENT or node.op in _KEEPS_RANGE)


def _keeps_sign(node: Value) -> bool:
    is_scaling = node.op == "mul" and any(x.scalar for x in node.inputs)
    return _keeps_scale(node) or is_scaling or node.op in ("add", "div")
