"""Stacks: loop variables of which each iteration writes one row and reads none, such as a scan's outputs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jax2tflite.emitter.ir import I32, Dim, Program, Value, Values, b, constant, dims, substitute, walk
from jax2tflite.emitter.ir.batching import batched
from jax2tflite.emitter.ir.ops import Gather, UpdateSlice, Variable
from jax2tflite.emitter.passes.loops.induction import Counted, State, last_of, state_of, with_each_counted

_MIN_ITERATIONS, _LEAST_STACKED = 32, 1 << 13
_LOOP_STARTUP = 1 << 14
"""Starting a loop takes about as long as copying this many elements."""
_FITS_CACHE = 1 << 14
"""Blocks of more elements than this are slower to copy, so the next level holds fewer of them."""
_ASSUMED_LENGTH = 1 << 14
"""The number of iterations that a loop of symbolic length is tuned for."""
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


def stack_in_blocks(program: Program) -> Program:
    """An inner loop fills a short block of each stack, the next one a block of those, and so on.

    A row is then copied a few times at each level, and not in every later iteration.
    """
    return with_each_counted(program, _in_blocks)


def _block_lengths(iterations: Dim, row_size: int) -> list[int]:
    """The block length of each level but the outermost, innermost first. A divisor is preferred, to avoid padding."""
    lengths, left = list[int](), _ASSUMED_LENGTH if dims.is_symbolic(iterations) else iterations
    while True:
        span = math.prod(lengths)
        best = max(8 if span * row_size < _FITS_CACHE else 4, math.isqrt(_LOOP_STARTUP // row_size) // span)
        if left < 2 * best:
            return lengths
        near = sorted(range(best * 3 // 4, best * 3 // 2), key=lambda length: abs(length - best))
        lengths.append(next((length for length in near if left % length == 0), best))
        left = dims.ceil_div(left, lengths[-1])


def _in_blocks(counted: Counted) -> Values | None:
    (loop, counter, iterations), stacks = counted, stacks_of(counted)
    row_size = sum(dims.estimate(stack.row.size) for stack in stacks.values())
    is_short = dims.is_static([iterations]) and (iterations < _MIN_ITERATIONS or iterations * row_size < _LEAST_STACKED)
    if not row_size or is_short or not (lengths := _block_lengths(iterations, row_size)):
        return None

    def block(level: int, state: Mapping[Value, Value]) -> dict[Value, Value]:
        """The state after the iterations of one block, with the block's rows in place of each stack."""
        if level < 0:
            step = [stacks[x].row if x in stacks else after for x, after in zip(loop.variables, loop.following)]
            return dict(zip(loop.variables, substitute(step, state)))
        span, now = math.prod(lengths[:level]), {x: Variable(x.shape, x.dtype) for x in state}
        count = dims.ceil_div(iterations, span)
        count = dims.minimum(count, lengths[level]) if level < len(lengths) else count
        done, after = Variable((), I32), block(level - 1, now)
        is_whole = level == len(lengths) or iterations % (span * lengths[level]) == 0
        active = done < (count if is_whole else b.minimum((-state[counter] + (iterations + span - 1)) // span, count))
        carried: State = {done: (constant(0, I32), done + 1), **{now[x]: (state[x], after[x]) for x in state}}
        for x in stacks:
            rows, rest = after[x].shape[0], x.shape[1:]
            now[x] = Variable((rows * count, *rest), x.dtype)
            written = b.update_slice(now[x], after[x], [done * rows, *[0] * len(rest)])
            carried[now[x]] = b.full(now[x].shape, 0, x.dtype), written
        last = last_of(carried, active)
        return {x: last[now[x]] for x in loop.variables}

    last = block(len(lengths), {x: first for x, first in zip(loop.variables, loop.initial) if x not in stacks})
    last |= {x: stack.ordered(b.slice_axis(last[x], 0, 0, iterations)) for x, stack in stacks.items()}
    return [last[x] for x in loop.variables]
