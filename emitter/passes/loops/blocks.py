"""Fills a loop's stacks in nested blocks, so that a row is copied a few times per level, and not in every iteration.

A level of n iterations copies each row about 2 n times, but an unrolled level only once. So, as far as the size of the
body allows, the innermost level is unrolled, which also saves the loop's overhead, and so is the outermost, whose
blocks do not fit the cache.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from jax2tflite.emitter.ir import I32, Dim, Operand, Program, Value, Values, b, constant, dims, substitute, walk
from jax2tflite.emitter.ir.batching import batched
from jax2tflite.emitter.ir.ops import Control, Layer, MatrixProduct, Variable
from jax2tflite.emitter.passes.loops.induction import Counted, State, last_of, with_each_counted
from jax2tflite.emitter.passes.loops.stacks import stacks_of
from jax2tflite.schemas import Options

_MIN_ITERATIONS, _LEAST_STACKED = 32, 1 << 13
_LOOP_STARTUP = 1 << 14
"""Starting a loop takes about as long as copying this many elements."""
_FITS_CACHE = 1 << 14
"""Blocks of more elements than this are slower to copy, so the next level holds fewer of them."""
_ASSUMED_LENGTH = 1 << 14
"""The number of iterations that a loop of symbolic length is tuned for."""
_MOST_OPS, _MOST_WEIGHTS = 640, 1 << 16
"""Limits on all copies of a body together. XNNPACK packs the weights once for each copy."""
_MOST_INNER, _MOST_OUTER, _LEAST_PIECE = 16, 8, 1 << 16

_ByVariable = Mapping[Value, Value]
_Block = Callable[[_ByVariable], _ByVariable]
"""Runs some iterations. It gives the state after them, with their rows in place of each stack."""


def stack_in_blocks(program: Program, options: Options) -> Program:
    """A layer that will be quantized is never copied, so that it keeps one name and one set of statistics."""
    most_weights = _MOST_WEIGHTS if options.quantize == "none" else 0
    return with_each_counted(program, partial(_in_blocks, most_weights=most_weights))


def _in_blocks(counted: Counted, most_weights: int) -> Values | None:
    (loop, counter, iterations), stacks = counted, stacks_of(counted)
    row_size = sum(dims.estimate(stack.row.size) for stack in stacks.values())
    length = _ASSUMED_LENGTH if dims.is_symbolic(iterations) else iterations
    if not row_size or length < _MIN_ITERATIONS or length * row_size < _LEAST_STACKED:
        return None
    step = {x: stacks[x].row if x in stacks else after for x, after in zip(loop.variables, loop.following)}
    inner, outer = _unroll_factors(_affordable_copies(counted, step, most_weights), length, row_size)
    lengths = _block_lengths(dims.ceil_div(length // inner, outer), row_size * inner)
    if inner == outer == 1 and not lengths:
        return None

    steps, block = iterations // inner, partial(_unrolled, counter, step, inner)
    span, is_static = 1, dims.is_static([iterations])
    for most in [*lengths, None]:
        needed = dims.maximum(dims.ceil_div(steps, span * (1 if most else outer)), 1)
        count = dims.minimum(needed, most) if most else needed
        if count != 1 or not is_static:
            end = None if is_static and steps % (span * count) == 0 else steps * inner
            block = partial(_looped, counter, block, count, span * inner, end)
        span *= most or count

    first = {x: each for x, each in zip(loop.variables, loop.initial) if x not in stacks}
    pieces = _in_turn([block] * (dims.ceil_div(steps, span) if is_static else outer), first)
    last, rest = {x: pieces[-1][x] for x in step if x not in stacks}, None
    if iterations % inner != 0:
        count = iterations % inner if is_static else inner
        rest = _looped(counter, partial(_unrolled, counter, step, 1), count, 1, None if is_static else iterations, last)
        last = {x: rest[x] for x in last}
    for x, stack in stacks.items():
        last[x] = stack.ordered(
            _joined([each[x] for each in pieces], steps * inner, rest[x] if rest else None, iterations)
        )
    return [last[x] for x in loop.variables]


def _joined(pieces: Values, filled: Dim, rest: Value | None, iterations: Dim) -> Value:
    """The first `filled` rows of the pieces, and then those of `rest` that make up the iterations."""
    room = sum(x.shape[0] for x in pieces)
    if dims.is_static([iterations]):
        last = b.slice_axis(pieces[-1], 0, 0, pieces[-1].shape[0] - (room - filled))
        return b.concatenate([*pieces[:-1], last, *filter(None, [rest])], 0)
    if not rest:
        return b.slice_axis(b.concatenate(pieces, 0), 0, 0, iterations)
    row = b.iota(iterations)
    return b.gather(b.concatenate([*pieces, rest], 0), b.where(row < filled, row, row + (room - filled)))


def _affordable_copies(counted: Counted, step: _ByVariable, most_weights: int) -> int:
    body = walk(step.values(), lambda x: x in step or x.free.isdisjoint(step))
    if any(isinstance(x, Control) for x in body):
        return 1
    products = (node for node in body if isinstance(node, Layer | MatrixProduct))
    weights = sum(dims.estimate(x.size) for node in products for x in node.inputs[:2] if x.is_fixed)
    shared = _counter_only(counted.counter, step)
    ops = len(walk(step.values(), lambda x: x in step or x in shared or x.free.isdisjoint(step))) + 2 * len(shared)
    return max(1, min(_MOST_OPS // ops, most_weights // weights if weights else _MOST_OPS))


def _unroll_factors(copies: int, iterations: int, row_size: int) -> tuple[int, int]:
    """For the innermost and the outermost level. A divisor of the iterations saves a loop for the remainder."""
    outer = max(1, min(_MOST_OUTER, math.isqrt(copies), iterations * row_size // _LEAST_PIECE))
    most = max(1, min(_MOST_INNER, copies // outer, _FITS_CACHE // row_size, iterations // 2))
    inner = next((n for n in range(most, most // 2, -1) if iterations % n == 0), most)
    return inner, max(1, min(_MOST_OUTER, copies // inner, iterations * row_size // _LEAST_PIECE))


def _block_lengths(iterations: int, row_size: int) -> list[int]:
    """The block length of each loop but the outermost, innermost first. A divisor is preferred, to avoid padding."""
    lengths, left = list[int](), iterations
    while True:
        span = math.prod(lengths)
        best = max(8 if span * row_size < _FITS_CACHE else 4, math.isqrt(_LOOP_STARTUP // row_size) // span)
        if left < 2 * best:
            return lengths
        near = sorted(range(best * 3 // 4, best * 3 // 2), key=lambda length: abs(length - best))
        lengths.append(next((length for length in near if left % length == 0), best))
        left = dims.ceil_div(left, lengths[-1])


def _counter_only(counter: Value, step: _ByVariable) -> list[Value]:
    """The last small values that depend on no state but the counter, such as a scan's rows of input."""

    def is_shared(x: Value) -> bool:
        return x.free.intersection(step) == {counter}

    results = [after for x, after in step.items() if x is not counter]
    rest = walk(results, lambda x: is_shared(x) or x.free.isdisjoint(step))
    reads = dict.fromkeys(x for x in (*results, *(x for node in rest for x in node.inputs)) if is_shared(x))
    sources = {x: walk([x], lambda y: counter not in y.free) for x in reads if x is not counter}
    return [x for x, each in sources.items() if all(dims.estimate(y.size) <= _FITS_CACHE for y in each)]


def _unrolled(counter: Value, step: _ByVariable, times: int, state: _ByVariable) -> _ByVariable:
    """A block of iterations without a loop. What only the counter decides is computed for all of them at once."""
    first, shared = state[counter], _counter_only(counter, step) if times > 1 else []
    every = {x: b.unstack(found[0], 0) for x in shared if (found := batched([x], {counter: first + b.iota(times)}))}

    def iteration(number: int, now: _ByVariable) -> _ByVariable:
        given = {**now, counter: first + number, **{x: each[number] for x, each in every.items()}}
        return dict(zip(step, substitute(list(step.values()), given))) | {counter: first + (number + 1)}

    states = _in_turn([partial(iteration, number) for number in range(times)], state)
    return {x: states[-1][x] if x in state else b.concatenate([each[x] for each in states], 0) for x in step}


def _in_turn(blocks: Sequence[_Block], state: _ByVariable) -> list[_ByVariable]:
    """What each block gives, when each starts from the state that the one before left."""
    results = [state]
    for block in blocks:
        results.append(block({x: results[-1][x] for x in state}))
    return results[1:]


def _looped(counter: Value, block: _Block, count: Dim, span: int, end: Dim | None, state: _ByVariable) -> _ByVariable:
    """`count` runs of a block of `span` iterations, or fewer if the counter reaches `end`."""
    done, now = Variable((), I32), {x: Variable(x.shape, x.dtype) for x in state}
    after = block(dict(now))
    runs: Operand = count if end is None else b.minimum((-state[counter] + (end + span - 1)) // span, count)
    carried: State = {done: (constant(0, I32), done + 1), **{now[x]: (state[x], after[x]) for x in state}}
    for x in (x for x in after if x not in state):
        rows, *rest = after[x].shape
        now[x] = Variable((rows * count, *rest), x.dtype)
        written = b.update_slice(now[x], after[x], [done * rows, *[0] * len(rest)])
        carried[now[x]] = b.full(now[x].shape, 0, x.dtype), written
    last = last_of(carried, done < runs)
    return {x: last[now[x]] for x in after}
