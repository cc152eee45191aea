"""Loops that count their trips, as `lax.scan` and `fori_loop` do."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from jax2tflite.emitter.ir import I32, Dim, Program, Rules, Value, b, constant, dims, ops, rule, substitute
from jax2tflite.emitter.ir.ops import Activated, Add, Less, Reshape, Result, Slice, Sub, UpdateSlice, Variable, While

_LEAST_TRIPS, _LEAST_STACKED = 32, 1 << 13


class _Counted(NamedTuple):
    """A loop whose `counter` goes from 0 up to `trips`."""

    loop: While
    counter: Value
    trips: Dim


def _number(x: Value) -> Dim | None:
    return None if x.size != 1 or (known := x.known) is None else known.item()


def _counted(loop: Value) -> _Counted | None:
    if not isinstance(loop, While) or not isinstance(loop.condition, Less) or loop.condition.x not in loop.variables:
        return None
    counter, trips = loop.condition.x, _number(loop.condition.y)
    at = loop.variables.index(counter)
    counts = counter.dtype == I32 and loop.initial[at].scalar == 0 and loop.following[at] is counter + 1
    return _Counted(loop, counter, trips) if counts and trips is not None and dims.at_most(1, trips) else None


def _with_each(program: Program, improved: Callable[[_Counted], Sequence[Value] | None]) -> Program:
    """`improved` gives a loop's results anew, or None to leave it."""
    results = cache(lambda loop: (counted := _counted(loop)) and improved(counted))
    return Rules(_of_a_better_loop, once=True)(program, results=results)


@rule
def _of_a_better_loop(node: Result, *, results: Callable[[Value], Sequence[Value] | None]) -> Value | None:
    return better[node.index] if (better := results(node.control)) else None


def drop_idle_guards(program: Program) -> Program:
    """The body sees the counter only in range. The condition sees one more, so the variable cannot say so itself."""

    def improved(counted: _Counted) -> Sequence[Value]:
        loop, counter, trips = counted
        in_range = Variable((), I32)
        in_range.bounds = 0, trips - 1
        following = substitute(substitute(loop.following, {counter: in_range}), {in_range: counter})
        return While(loop.initial, loop.variables, loop.condition, tuple(following)).results()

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
    if isinstance(x, Reshape):
        return _line(x.x, counter)
    if not isinstance(x, Add | Sub) or not (first := _line(x.x, counter)) or not (last := _line(x.y, counter)):
        return None
    sign = 1 if isinstance(x, Add) else -1
    return first[0] + sign * last[0], first[1] + sign * last[1]


def _stacks(counted: _Counted) -> Mapping[int, bool]:
    """The variables of which each trip writes one row and reads none, and whether each fills from its end."""
    loop, counter, trips = counted
    found = {}
    for at, (variable, following) in enumerate(zip(loop.variables, loop.following)):
        if not isinstance(following, UpdateSlice) or following.x is not variable or variable.shape[0] != trips:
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

    def state(rows: Dim) -> tuple[Value, ...]:
        shapes = (dims.replaced(x.shape, 0, rows) if at in stacks else x.shape for at, x in enumerate(loop.variables))
        return tuple(Variable(shape, x.dtype) for shape, x in zip(shapes, loop.variables))

    def begun(variables: Sequence[Value], given: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(b.full(x.shape, 0, x.dtype) if at in stacks else given[at] for at, x in enumerate(variables))

    def stored(variables: Sequence[Value], new: Sequence[Value], row: Value) -> tuple[Value, ...]:
        written = {at: b.update_slice(variables[at], new[at], [row, *[0] * (new[at].rank - 1)]) for at in stacks}
        return tuple(written.get(at, x) for at, x in enumerate(new[: len(variables)]))

    outer, inner, row = state(dims.ceil_div(trips, length) * length), state(length), Variable((), I32)
    first = outer[loop.variables.index(counter)]
    step = [x.inputs[1] if at in stacks else x for at, x in enumerate(loop.following)]
    step = substitute(step, dict(zip(loop.variables, inner)))
    going = row < (length if trips % length == 0 else b.minimum(b.full((), trips, I32) - first, length))
    block = While((*begun(inner, outer), constant(0, I32)), (*inner, row), going, (*stored(inner, step, row), row + 1))
    results = While(begun(outer, loop.initial), outer, first < trips, stored(outer, block.results(), first)).results()
    for at, backwards in stacks.items():
        results[at] = b.reverse(b.slice_axis(results[at], 0, 0, trips), *[0] * backwards)
    return results


@rule
def gates_together(node: Add | Activated) -> Value | None:
    """A recurrent cell adds two projections gate by gate. Added whole, they take fewer ops, each of which is a call."""
    match node:
        case Add(Slice(x) as gate, Slice(y) as other) | Activated(Slice(x) as gate, Slice(y) as other, ops.Add):
            is_alike = node.free and gate.attributes == other.attributes and x.shape == y.shape
            is_gate = is_alike and gate.shape[:-1] == x.shape[:-1] and dims.at_most(x.shape[-1], 4 * gate.shape[-1])
            return gate.replace(x=node.on([x, y])) if is_gate else None
