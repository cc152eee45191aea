"""Assigns each value to the main block, a loop's condition or body, or a branch. This hoists loop invariants."""

import dataclasses
from collections.abc import Hashable

from jax2tflite.emitter.ir import Value, walk
from jax2tflite.emitter.ir.ops import Control, If, Result, ShapeOf, While
from jax2tflite.emitter.ir.value import Values


@dataclasses.dataclass
class Block:
    """Values in execution order. Constants belong to no block, and any block may use them."""

    parameters: list[Value]
    steps: list[Value]
    results: list[Value]
    captured: list[Value]
    """Outer values that the block reads. Both blocks of a `While` or an `If` capture the same values."""
    inner: dict[Value, tuple["Block", "Block"]]
    """For each `While` its condition and body, and for each `If` its two branches."""


def schedule(parameters: Values, results: Values, outer: frozenset[Value] = frozenset()) -> Block:
    """A value goes to the outermost block that can compute it, unless only one branch of an `If` needs it."""
    visible = outer.union(parameters)
    order = walk(results, lambda x: x in visible or x.is_constant)
    branches = _exclusive_branches(order, results)
    steps = [x for x in order if x.free <= visible and branches[x] is None]
    reachable = visible.union(steps)
    inner: dict[Value, tuple[Block, Block]] = {x: _inner_blocks(x, reachable) for x in steps if isinstance(x, Control)}
    reads = [*results, *(x for step in steps for x in (operands(step, inner[step]) if step in inner else step.inputs))]
    captured = [x for x in dict.fromkeys(reads) if x in outer]
    return Block(list(parameters), steps, list(results), captured, inner)


def operands(node: Value, blocks: tuple[Block, Block]) -> list[Value]:
    """What a `While` or an `If` reads from the block that it is in."""
    own = node.initial if isinstance(node, While) else node.inputs[:1]
    return [*own, *blocks[0].captured]


def _inner_blocks(node: Control, outer: frozenset[Value]) -> tuple[Block, Block]:
    if isinstance(node, While):
        first, second = (schedule(node.variables, results, outer) for results in ([node.condition], node.following))
    else:
        first, second = (schedule([], results, outer) for results in node.alternatives)
    first.captured = second.captured = list(dict.fromkeys(first.captured + second.captured))
    return first, second


def _exclusive_branches(order: list[Value], results: Values) -> dict[Value, Hashable]:
    """For each value, the one branch through which all its uses go, or None."""
    branches: dict[Value, Hashable] = dict.fromkeys([*results, *_data_independent(order)])
    for node in reversed(order):
        for position, x in enumerate(node.inputs):
            branch = branches[node]
            if branch is None and isinstance(node, If) and position:
                branch = (node, position > len(node.inputs) // 2)
            branches[x] = branch if branches.get(x, branch) == branch else None
    # A loop or a branch gives all its results at once.
    return branches | {x: branches[x.control] for x in order if isinstance(x, Result)}


def _data_independent(order: list[Value]) -> set[Value]:
    """Values that only shapes and constants decide. Kernels may compute them at allocation, which IF would lose."""
    found: set[Value] = set()
    for node in order:
        if isinstance(node, ShapeOf) or (node.inputs and all(x.is_constant or x in found for x in node.inputs)):
            found.add(node)
    return found
