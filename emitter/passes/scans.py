"""Loops that count their trips, as `lax.scan` and `fori_loop` do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.control import Loop
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.graph import Value, constant, placeholder
from jax2tflite.emitter.ir.rewrite import Program, Uses, rebuild, substitute, translate

_LEAST_TRIPS, _LEAST_STACKED = 32, 1 << 13


class _Counted(NamedTuple):
    """A loop whose `counter` goes from 0 up to `trips`."""

    loop: Loop
    counter: Value
    trips: Dim


def _number(x: Value) -> Dim | None:
    return None if x.size != 1 or (known := x.known) is None else known.item()


def _counted(loop: Loop) -> _Counted | None:
    if loop.condition.op != "less" or (counter := loop.condition.inputs[0]) not in loop.variables:
        return None
    at, trips = loop.variables.index(counter), _number(loop.condition.inputs[1])
    counts = counter.dtype == I32 and loop.initial[at].scalar == 0 and loop.following[at] is counter + 1
    return _Counted(loop, counter, trips) if counts and trips is not None and dims.at_most(1, trips) else None


def _with_each(program: Program, improved: Callable[[_Counted], Sequence[Value] | None]) -> Program:
    """`improved` gives a loop's results anew, or None to leave it."""
    results: dict[Value, Sequence[Value] | None] = {}

    def visit(node: Value, inputs: list[Value]) -> Value:
        if node.op == "while" and (counted := _counted(Loop.of(inputs))):
            results[node] = improved(counted)
        if node.op == "result" and (new := results.get(node.inputs[0])):
            return new[node.attrs["index"]]
        return rebuild(node, inputs)

    return translate(program, visit)


def drop_idle_guards(program: Program) -> Program:
    """The body sees the counter only in range. The condition sees one more, so the variable cannot say so itself."""

    def improved(counted: _Counted) -> Sequence[Value]:
        loop, counter, trips = counted
        in_range = placeholder("variable", (), I32)
        in_range.bounds = 0, trips - 1
        following = substitute(substitute(loop.following, {counter: in_range}), {in_range: counter})
        return loop._replace(following=following).results()

    return _with_each(program, improved)


def stack_in_blocks(program: Program) -> Program:
    """WHILE copies its state twice on each trip, so that a scan's stacked results cost the square of their length.

    Here an inner loop fills a short block of them, and the outer one stores each block.
    """
    return _with_each(program, _in_blocks)


def _line(x: Value, counter: Value) -> tuple[Dim, Dim] | None:
    """The slope and the offset with which `x` follows the counter."""
    if x is counter or _number(x) is not None:
        return (1, 0) if x is counter else (0, _number(x))
    lines = [_line(each, counter) for each in x.inputs] if x.op in ("add", "sub", "reshape") else [None]
    if not (first := lines[0]) or not (last := lines[-1]):
        return None
    sign = {"add": 1, "sub": -1, "reshape": 0}[x.op]
    return first[0] + sign * last[0], first[1] + sign * last[1]


def _stacks(counted: _Counted) -> Mapping[int, bool]:
    """The variables of which each trip writes one row and reads none, and whether each fills from its end."""
    loop, counter, trips = counted
    found = {}
    for at, (variable, following) in enumerate(zip(loop.variables, loop.following)):
        if following.op != "update_slice" or following.inputs[0] is not variable or variable.shape[0] != trips:
            continue
        _, row, start = following.inputs
        others = (loop.condition, row, *loop.following[:at], *loop.following[at + 1 :])
        line = _line(b.slice_axis(start, 0, 0, 1), counter)
        is_row = row.shape == dims.replaced(variable.shape, 0, 1) and line in ((1, 0), (-1, trips - 1))
        if is_row and not any(variable in x.free for x in others):
            found[at] = line != (1, 0)
    return found


def _block_length(trips: Dim) -> int:
    """A trip copies `length + trips / length**2` rows, and a block starts a loop. A divisor needs no padding."""
    best = round(1.5 * (2 * dims.roughly(trips)) ** (1 / 3))
    near = sorted(range(best * 2 // 3, best * 3 // 2), key=lambda length: abs(length - best))
    return next((length for length in near if trips % length == 0), best)


def _in_blocks(counted: _Counted) -> Sequence[Value] | None:
    (loop, counter, trips), stacks = counted, _stacks(counted)
    stacked = sum(dims.roughly(loop.variables[at].size) for at in stacks)
    if dims.roughly(trips) < _LEAST_TRIPS or stacked < _LEAST_STACKED:
        return None
    length = _block_length(trips)

    def state(rows: Dim) -> list[Value]:
        shapes = (dims.replaced(x.shape, 0, rows) if at in stacks else x.shape for at, x in enumerate(loop.variables))
        return [placeholder("variable", shape, x.dtype) for shape, x in zip(shapes, loop.variables)]

    def begun(variables: Sequence[Value], given: Sequence[Value]) -> list[Value]:
        return [b.full(x.shape, 0, x.dtype) if at in stacks else given[at] for at, x in enumerate(variables)]

    def stored(variables: Sequence[Value], new: Sequence[Value], row: Value) -> list[Value]:
        return [
            b.update_slice(x, new[at], [row, *[0] * (x.rank - 1)]) if at in stacks else new[at]
            for at, x in enumerate(variables)
        ]

    outer, inner, row = state(dims.ceil_div(trips, length) * length), state(length), placeholder("variable", (), I32)
    first = outer[loop.variables.index(counter)]
    step = [x.inputs[1] if at in stacks else x for at, x in enumerate(loop.following)]
    step = substitute(step, dict(zip(loop.variables, inner)))
    going = row < (length if trips % length == 0 else b.minimum(b.full((), trips, I32) - first, length))
    block = Loop([*begun(inner, outer), constant(0, I32)], [*inner, row], going, [*stored(inner, step, row), row + 1])
    results = Loop(begun(outer, loop.initial), outer, first < trips, stored(outer, block.results(), first)).results()
    for at, backwards in stacks.items():
        results[at] = b.reverse(b.slice_axis(results[at], 0, 0, trips), *[0] * backwards)
    return results


def gates_together(node: Value, _: Uses) -> Value | None:
    """A recurrent cell adds two projections gate by gate. Added whole, they take fewer ops, each of which is a call."""
    if node.op != "add" or not node.free or not all(x.op == "slice" for x in node.inputs):
        return None
    x, y = node.inputs
    if x.attrs != y.attrs or x.inputs[0].shape != y.inputs[0].shape:
        return None
    is_gate = x.shape[:-1] == x.inputs[0].shape[:-1] and dims.at_most(x.inputs[0].shape[-1], 4 * x.shape[-1])
    return rebuild(x, [rebuild(node, [x.inputs[0], y.inputs[0]])]) if is_gate else None
