"""If the rows that each iteration touches are known before the loop, a block of iterations carries only those rows.

Blocks are nested, so each row is copied a few times per level, whatever the size of the buffer.
"""

import itertools
from collections.abc import Mapping, Sequence

from jax2tflite.emitter.ir import I32, Program, Value, Values, b, constant, dims, substitute
from jax2tflite.emitter.ir.loops import while_loop
from jax2tflite.emitter.ir.ops import SegmentMax, While
from jax2tflite.emitter.passes.loops.induction import Counted, with_each_counted
from jax2tflite.emitter.passes.loops.redirection import Redirection, accesses_of, estimated, with_rows
from jax2tflite.emitter.passes.loops.stacks import stacks_of, vectorized

_SHORTEST, _BLOCKS, _LEAST_SHARE = 16, 8, 4
_INNERMOST_ELEMENTS = 1 << 13
"""Each iteration copies its block's rows several times, so a block of long rows has fewer iterations."""

_ByVariable = Mapping[Value, Value]


def carry_working_sets(program: Program) -> Program:
    return with_each_counted(program, _in_blocks)


def _touched(access: Redirection[Value]) -> list[Value]:
    return list(dict.fromkeys([*access.reads, *access.writes]))


def _spans(iterations: int, most: int, elements: int) -> list[int]:
    """The number of iterations in a block of each level, innermost first. An iteration touches these `elements`."""
    spans, span = list[int](), min(_SHORTEST, max(2, _INNERMOST_ELEMENTS // elements), iterations)
    while span <= most and span not in spans:
        spans.append(span)
        span *= min(_BLOCKS, dims.ceil_div(iterations, span))
    return spans


def _in_blocks(counted: Counted) -> Values | None:
    loop, counter, iterations = counted
    accesses = {x: access for x in loop.variables if (access := accesses_of(loop, x))}
    touched = [b.concatenate(_touched(access), 0) for access in accesses.values()]
    if accesses.keys() <= stacks_of(counted).keys() or not all(x.free <= loop.free | {counter} for x in touched):
        return None
    most = min(estimated(x.shape[accesses[x].axis]) // (_LEAST_SHARE * at.size) for x, at in zip(accesses, touched))
    rows = (dims.product(dims.replaced(x.shape, access.axis)) for x, access in accesses.items())
    elements = sum(at.size * dims.estimate(row) for at, row in zip(touched, rows))
    if not (spans := _spans(estimated(iterations), most, elements)) or not (every := vectorized(counted, touched)):
        return None

    def blocks(spans: Sequence[int], state: _ByVariable, places: _ByVariable) -> _ByVariable:
        """The state after a run of iterations. `places` gives the rows of each buffer that each one touches."""
        *shorter, span = spans
        count = dims.ceil_div(next(iter(places.values())).shape[0], span)
        by_block = {x: b.pad_axis(at, 0, 0, count * span - at.shape[0]) for x, at in places.items()}

        def block(done: Value, *values: Value) -> list[Value]:
            now = dict(zip(state, values))
            own = {x: b.gather(b.reshape(at, (count, span * at.shape[1])), done) for x, at in by_block.items()}
            if not shorter:
                return [done + 1, *_iteration(loop, accesses, now, own)]
            rows = {x: b.gather(now[x], at, accesses[x].axis) for x, at in own.items()}
            copies = {x: _last_copies(at, now[x].shape[accesses[x].axis], span) for x, at in own.items()}
            after = blocks(shorter, now | rows, copies)
            written = {x: with_rows(now[x], accesses[x].axis, at, after[x]) for x, at in own.items()}
            return [done + 1, *(written.get(x, after[x]) for x in state)]

        def active(done: Value, *values: Value) -> Value:
            return (done < count) & (dict(zip(state, values))[counter] < iterations)

        return dict(zip(state, while_loop(active, block, [constant(0, I32), *state.values()])[1:]))

    return list(blocks([1, *spans], dict(zip(loop.variables, loop.initial)), dict(zip(accesses, every))).values())


def _last_copies(positions: Value, length: int, iterations: int) -> Value:
    """A block has a copy of a row for each access to it. All accesses use the last copy, which is written back."""
    last = SegmentMax(b.iota(positions.size), positions, length)
    return b.reshape(b.gather(last, positions), (iterations, positions.size // iterations))


def _iteration(
    loop: While, accesses: Mapping[Value, Redirection[Value]], state: _ByVariable, places: _ByVariable
) -> Values:
    following = dict(zip(loop.variables, loop.following))
    for x, access in accesses.items():
        found = _to_copies(access, places[x])(list(following.values()), state[x])
        assert found
        following = dict(zip(following, found[0])) | {x: found[1][following[x]]}
    return substitute(list(following.values()), state)


def _to_copies(access: Redirection[Value], places: Value) -> Redirection[Value]:
    touched, axis = _touched(access), access.axis
    ends = itertools.accumulate(x.size for x in touched)
    own = {x: b.slice_axis(places, 0, end - x.size, end) for x, end in zip(touched, ends)}
    return Redirection(
        access.buffer,
        axis,
        lambda copies, at: b.gather(copies, own[at], axis),
        lambda copies, at, rows: with_rows(copies, axis, own[at], rows),
    )
