"""Where it is known before a loop which rows of a buffer each trip touches, a block of trips carries only its rows.

Blocks are made of shorter blocks, so a step costs its rows a few times for each level.
"""

import itertools
from collections.abc import Mapping, Sequence

from jax2tflite.emitter.ir import I32, Program, Value, Values, b, constant, dims, substitute
from jax2tflite.emitter.ir.loops import while_loop
from jax2tflite.emitter.ir.ops import SegmentMax
from jax2tflite.emitter.passes.loops.counting import Counted, with_each_counted
from jax2tflite.emitter.passes.loops.detours import Detour, likely, surveyed, with_rows
from jax2tflite.emitter.passes.loops.stacks import for_all_trips, stacks_of

_SHORTEST, _BLOCKS, _LEAST_SHARE = 16, 8, 4

_ByVariable = Mapping[Value, Value]


def carry_working_sets(program: Program) -> Program:
    return with_each_counted(program, _in_blocks)


def _touched(survey: Detour[Value]) -> list[Value]:
    return list(dict.fromkeys([*survey.reads, *survey.writes]))


def _spans(trips: int, most: int) -> list[int]:
    """The trips in a block of each level, from the inside."""
    spans, span = list[int](), min(_SHORTEST, trips)
    while span <= most and span not in spans:
        spans.append(span)
        span *= min(_BLOCKS, dims.ceil_div(trips, span))
    return spans


def _in_blocks(counted: Counted) -> Values | None:
    loop, counter, trips = counted
    surveys = {x: survey for x in loop.variables if (survey := surveyed(loop, x))}
    touched = [b.concatenate(_touched(survey), 0) for survey in surveys.values()]
    if surveys.keys() <= stacks_of(counted).keys() or not all(x.free <= loop.free | {counter} for x in touched):
        return None
    most = min(likely(x.shape[surveys[x].axis]) // (_LEAST_SHARE * at.size) for x, at in zip(surveys, touched))
    if not (spans := _spans(likely(trips), most)) or not (every := for_all_trips(counted, touched)):
        return None

    def blocks(spans: Sequence[int], state: _ByVariable, places: _ByVariable) -> _ByVariable:
        """The state after the trips for which `places` says where in each buffer their rows are."""
        *shorter, span = spans
        count = dims.ceil_div(next(iter(places.values())).shape[0], span)
        by_block = {x: b.pad_axis(at, 0, 0, count * span - at.shape[0]) for x, at in places.items()}

        def block(done: Value, *values: Value) -> list[Value]:
            now = dict(zip(state, values))
            own = {x: b.gather(b.reshape(at, (count, span * at.shape[1])), done) for x, at in by_block.items()}
            if not shorter:
                return [done + 1, *_trip(counted, surveys, now, own)]
            rows = {x: b.gather(now[x], at, surveys[x].axis) for x, at in own.items()}
            copies = {x: _last_copies(at, now[x].shape[surveys[x].axis], span) for x, at in own.items()}
            after = blocks(shorter, now | rows, copies)
            written = {x: with_rows(now[x], surveys[x].axis, at, after[x]) for x, at in own.items()}
            return [done + 1, *(written.get(x, after[x]) for x in state)]

        def going(done: Value, *values: Value) -> Value:
            return (done < count) & (dict(zip(state, values))[counter] < trips)

        return dict(zip(state, while_loop(going, block, [constant(0, I32), *state.values()])[1:]))

    return list(blocks([1, *spans], dict(zip(loop.variables, loop.initial)), dict(zip(surveys, every))).values())


def _last_copies(positions: Value, length: int, trips: int) -> Value:
    """A block has a copy of a row for each time that it is touched. It uses only the last, which is written back."""
    last = SegmentMax(b.iota(positions.size), positions, length)
    return b.reshape(b.gather(last, positions), (trips, positions.size // trips))


def _trip(counted: Counted, surveys: Mapping[Value, Detour[Value]], state: _ByVariable, places: _ByVariable) -> Values:
    following = dict(zip(counted.loop.variables, counted.loop.following))
    for x, survey in surveys.items():
        found = _to_copies(survey, places[x])(list(following.values()), state[x])
        assert found
        following = dict(zip(following, found[0])) | {x: found[1][following[x]]}
    return substitute(list(following.values()), state)


def _to_copies(survey: Detour[Value], places: Value) -> Detour[Value]:
    touched, axis = _touched(survey), survey.axis
    ends = itertools.accumulate(x.size for x in touched)
    own = {x: b.slice_axis(places, 0, end - x.size, end) for x, end in zip(touched, ends)}
    return Detour(
        survey.buffer,
        axis,
        lambda copies, at: b.gather(copies, own[at], axis),
        lambda copies, at, rows: with_rows(copies, axis, own[at], rows),
    )
