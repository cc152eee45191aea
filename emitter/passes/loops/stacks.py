"""Stacks: loop variables of which each iteration writes one row and reads none, such as a scan's outputs."""

from collections.abc import Mapping
from typing import NamedTuple

from jax2tflite.emitter.ir import Array, Program, Value, Values, b, dims, evaluate, walk
from jax2tflite.emitter.ir.batching import batched
from jax2tflite.emitter.ir.ops import Gather, UpdateSlice, Variable
from jax2tflite.emitter.passes.loops.induction import Counted, State, last_of, state_of, with_each_counted

_FEW = 64


class Stack(NamedTuple):
    row: Value
    """The row that an iteration writes, with a first axis of size 1."""
    backwards: bool

    def ordered(self, rows: Value) -> Value:
        """The whole stack, from its rows in iteration order."""
        return b.reverse(rows, 0) if self.backwards else rows


def stacks_of(counted: Counted) -> dict[Value, Stack]:
    loop, _, iterations = counted
    found = {}
    for at, (variable, following) in enumerate(zip(loop.variables, loop.following)):
        if not isinstance(following, UpdateSlice) or following.x is not variable or variable.shape[0] != iterations:
            continue
        _, row, start = following.inputs
        others = (loop.condition, row, *loop.following[:at], *loop.following[at + 1 :])
        affine = counted.affine(b.slice_axis(start, 0, 0, 1))
        is_row = row.shape == dims.replaced(variable.shape, 0, 1) and affine in ((1, 0), (-1, iterations - 1))
        if is_row and not any(variable in x.free for x in others):
            found[variable] = Stack(row, affine != (1, 0))
    return found


def stacking(counted: Counted, x: Value) -> State:
    """The loop state that collects the value of `x` in each iteration."""
    stack = Variable((counted.iterations, *x.shape), x.dtype)
    written = b.update_slice(stack, b.expand_dims(x, 0), [counted.counter, *[0] * x.rank])
    return {stack: (b.full(stack.shape, 0, x.dtype), written)}


def vectorized(counted: Counted, values: Values, states: Mapping[Value, Value] = {}) -> list[Value] | None:
    """The values of all iterations, computed without a loop. `states` gives those of the variables that they read.

    None if that would take far more memory than the loop reads and writes: `lax.map` is often there to save memory.
    """
    given = {counted.counter: b.iota(counted.iterations), **states}
    if any(not x.free.intersection(counted.loop.variables) <= given.keys() for x in values):
        return None
    steps = walk(values, lambda x: x.free.isdisjoint(given))
    read = [x for x in steps if isinstance(x, Gather) and x.x.shape[x.axis] == counted.iterations and x.index.size == 1]
    most = max(_FEW, *(2 * dims.estimate(x.size) for x in (*read, *values, *states)))
    return batched(values, given) if all(dims.estimate(x.size) <= most for x in steps) else None


def tabulated(counted: Counted, values: Values) -> dict[Value, Array] | None:
    """The values of all iterations, if the counter alone decides them and its range is known."""
    every = vectorized(counted, values)
    return dict(zip(values, evaluate(every, {}))) if every and all(x.is_fixed for x in every) else None


def vectorize_stacks(program: Program) -> Program:
    """Compute a stack without the loop, if its rows have no loop-carried dependence."""

    def rewrite(counted: Counted) -> Values | None:
        state, last = state_of(counted.loop), dict[Value, Value]()
        for x, stack in stacks_of(counted).items():
            if rows := vectorized(counted, [b.squeeze(stack.row, 0)]):
                last[x] = stack.ordered(rows[0])
                del state[x]
        if not last:
            return None
        last |= last_of(state, counted.loop.condition)
        return [last[x] for x in counted.loop.variables]

    return with_each_counted(program, rewrite)
