"""A loop that reads and writes a few rows of a large buffer carries only a journal of the rows that it wrote.

A read looks there first, and else in the buffer, which then does not change and so is not copied.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import I32, Dim, Program, Value, Values, b, constant, dims, on_behalf_of, substitute, walk
from jax2tflite.emitter.ir.evaluation import evaluate
from jax2tflite.emitter.ir.ops import Argmax, Gather, Reshape, Scatter, Slice, Variable, While
from jax2tflite.emitter.lowering.combiners import REPLACE
from jax2tflite.emitter.passes.loops import counting
from jax2tflite.emitter.passes.loops.counting import Counted, State, last_of, loop_of, state_of
from jax2tflite.emitter.passes.loops.stacks import for_all_trips, stacks_of
from jax2tflite.emitter.passes.loops.writes import as_scatter

_LEAST_BUFFER, _LEAST_SHARE, _MOST_ROWS, _LEAST_BLOCK = 1 << 15, 16, 64, 12
_LONG = 1 << 12
"""The length that a symbolic axis is taken to have."""


class _Journal(NamedTuple):
    """The newest row comes first. An unused place has the position -1."""

    positions: Value
    rows: Value
    fresh: int = 0
    """How many of its rows this trip has written."""

    def becoming(self, last: "_Journal") -> State:
        """The state of a journal that starts empty."""
        empty = b.full(self.positions.shape, -1, I32), b.full(self.rows.shape, 0, self.rows.dtype)
        return {self.positions: (empty[0], last.positions), self.rows: (empty[1], last.rows)}


_Record = Callable[[_Journal, Value, Value], tuple[Value, Value]]
"""From a journal and some positions and rows, to its positions and rows with those."""


@dataclasses.dataclass
class _Detour:
    """Rebuilds values so that they reach `buffer`, a loop's variable, only through a journal and `base`."""

    buffer: Value
    axis: int
    base: Value
    record: _Record
    reads: list[Value] = dataclasses.field(default_factory=list)
    writes: list[Value] = dataclasses.field(default_factory=list)

    def __call__(self, values: Values, first: _Journal) -> tuple[list[Value], dict[Value, _Journal]] | None:
        """Also gives the journal of each version of the buffer. None if some op reads more than a few rows."""
        journals, views, new = {self.buffer: first}, dict[Value, Value](), dict[Value, Value]()
        for node in walk(values, lambda x: x is self.buffer or self.buffer not in x.free):
            x, *rest = node.inputs
            if any(each in journals or each in views for each in rest):
                return None
            with on_behalf_of(node.origin):
                if x in journals and isinstance(node, Reshape):
                    views[node] = x
                elif x in journals and as_scatter(node):
                    new[node] = node.on(new.get(each, each) for each in node.inputs)
                    if not (after := self._written(journals[x], as_scatter(new[node]))):
                        return None
                    journals[node] = after
                elif x in journals or x in views:
                    if not (found := self._picked(journals[views.get(x, x)], node, [new.get(y, y) for y in rest])):
                        return None
                    new[node] = found
                else:
                    new[node] = node.on(new.get(each, each) for each in node.inputs)
        return None if views.keys() & values else ([new.get(x, x) for x in values], journals)

    def _read(self, journal: _Journal, positions: Value) -> Value:
        self.reads.append(positions)
        rows = b.concatenate([journal.rows, b.gather(self.base, positions, self.axis)], self.axis)
        return b.gather(rows, _first_place(positions, b.concatenate([journal.positions, positions], 0)), self.axis)

    def _picked(self, journal: _Journal, node: Value, rest: Values) -> Value | None:
        """A reshape before the read may have merged the axis with later ones."""
        axis, shape, length = self.axis, node.inputs[0].shape, self.buffer.shape[self.axis]
        if shape[:axis] != self.buffer.shape[:axis] or len(shape) <= axis or shape[axis] % length != 0:
            return None
        if isinstance(node, Slice):
            index = b.iota(node.shape[axis]) * node.step[axis] + node.start[axis]
        elif isinstance(node, Gather) and node.axis == axis:
            index = b.reshape(rest[0], [rest[0].size])
        else:
            return None
        if not dims.is_static([index.size]) or index.size > _MOST_ROWS:
            return None
        each = shape[axis] // length
        rows = b.reshape(self._read(journal, index // each), dims.replaced(shape, axis, index.size * each))
        rows = rows if each == 1 else b.gather(rows, b.iota(index.size) * each + index % each, axis)
        if isinstance(node, Slice):
            cuts = zip((node.start, node.stop, node.step), (0, index.size, 1))
            return b.slice_(rows, *(dims.replaced(cut, axis, whole) for cut, whole in cuts))
        return b.reshape(rows, node.shape)

    def _written(self, journal: _Journal, write: Scatter | None) -> _Journal | None:
        if not write or self.axis not in write.axes:
            return None
        axis, at, length = self.axis, write.axes.index(self.axis), write.window[self.axis]
        if not dims.is_static([count := write.fits.size * length]) or count > _MOST_ROWS:
            return None
        if 1 not in (length, write.fits.size):
            return None
        start = write.starts[at] if write.fits.scalar else b.clip(write.starts[at], 0, write.shape[axis] - length)
        positions = b.reshape(start, [write.fits.size]) + b.iota(length)
        if write.combine is REPLACE and write.fits.size == 1 and write.fits.scalar and len(write.axes) == 1:
            rows = b.reshape(write.updates, write.window)
        else:  # the same write on a copy of its rows, where all that meet in a row go to its first copy
            places = _first_place(positions, positions) if write.fits.size > 1 else b.iota(count)
            local = b.reshape(b.slice_axis(places, 0, 0, write.fits.size), write.fits.shape)
            rows = write.replace(x=self._read(journal, positions), starts=dims.replaced(write.starts, at, local))
            rows = b.gather(rows, places, axis)
        self.writes.append(positions)
        return _Journal(*self.record(journal, positions, rows), journal.fresh + count)


def _first_place(wanted: Value, among: Value) -> Value:
    return Argmax(b.cast(b.equal(b.expand_dims(wanted, 1), among), I32), 1)


def _new_journal(buffer: Value, axis: int, length: int) -> _Journal:
    return _Journal(Variable((length,), I32), Variable(dims.replaced(buffer.shape, axis, length), buffer.dtype))


def _likely(size: Dim) -> int:
    return _LONG if dims.is_symbolic(size) else size


def _surveyed(loop: While, buffer: Value) -> _Detour | None:
    """How a trip uses the buffer, if that is large and a journal can stand for it."""
    last = state_of(loop)[buffer][1]
    if not (write := as_scatter(last)):
        return None
    axis = write.axes[0]
    if _likely(buffer.shape[axis]) * dims.roughly(dims.product(dims.replaced(buffer.shape, axis))) < _LEAST_BUFFER:
        return None
    detour, others = _Detour(buffer, axis, buffer, lambda journal, *_: journal[:2]), list(loop.following)
    others.remove(last)
    found = detour([last, loop.condition, *others], _new_journal(buffer, axis, 1))
    return detour if found and last in found[1] and found[1].keys().isdisjoint(others) else None


def carry_windows(program: Program) -> Program:
    """Where the counter alone decides the rows, it can be proved that reads reach back only a few trips.

    A journal of that length serves them all, after which the loop only writes the buffer.
    """
    return counting.with_each_counted(program, _with_windows)


def _with_windows(counted: Counted) -> Values | None:
    loop, stacks, state = counted.loop, stacks_of(counted), state_of(counted.loop)
    for buffer in loop.variables:
        survey = None if buffer in stacks else _surveyed(loop_of(state, loop.condition), buffer)
        if not survey or not survey.reads or (reach := _reach(counted, survey)) is None:
            continue
        axis, length = survey.axis, (reach + 1) * sum(x.size for x in survey.writes)
        if length * _LEAST_SHARE <= _likely(buffer.shape[axis]):
            initial, following = zip(*state.values())
            journal, (base, last) = _new_journal(buffer, axis, length), state[buffer]
            found = _Detour(buffer, axis, base, _sliding(axis))(following, journal)
            assert found
            state = dict(zip(state, zip(initial, found[0]))) | journal.becoming(found[1][last])
    return loop_of(state, loop.condition).results() if len(state) > len(loop.variables) else None


def _sliding(axis: int) -> _Record:
    """The oldest rows drop out."""

    def pushed(old: Value, new: Value, axis: int) -> Value:
        return b.concatenate([new, b.slice_axis(old, axis, 0, old.shape[axis] - new.shape[axis])], axis)

    return lambda journal, positions, rows: (pushed(journal.positions, positions, 0), pushed(journal.rows, rows, axis))


def _reach(counted: Counted, survey: _Detour) -> int | None:
    """The most trips that lie between a read and the last earlier trip that wrote its row. Every trip is tried."""
    both = [b.concatenate(positions, 0) for positions in (survey.reads, survey.writes)]
    if not (every := for_all_trips(counted, both)) or not all(x.is_fixed for x in every):
        return None
    trips = np.arange(counted.trips)[:, None]
    reads, writes = ((x.astype(np.int64) * counted.trips + trips).ravel() for x in evaluate(every, {}))
    writes = np.concatenate([[-1], np.sort(writes)])
    last = writes[np.searchsorted(writes, reads) - 1]
    return int(np.max(reads - last, initial=0, where=last // counted.trips == reads // counted.trips))


def carry_journals(program: Program) -> Program:
    """For any other rows, an inner loop fills a journal, which the outer one then writes to the buffer.

    A step then costs about the root of the buffer's length.
    """
    return counting.with_each_loop(program, _with_journals)


def _with_journals(loop: While) -> Values | None:
    surveys = {x: survey for x in loop.variables if (survey := _surveyed(loop, x))}
    counts = {x: sum(each.size for each in survey.writes) for x, survey in surveys.items()}
    lengths = {x: _likely(x.shape[survey.axis]) for x, survey in surveys.items()}
    surveys = {x: survey for x, survey in surveys.items() if lengths[x] >= counts[x] * _LEAST_BLOCK**2}
    known = counting.counted(loop)
    if surveys.keys() <= (stacks_of(known).keys() if known else set()):
        return None
    block = min(math.isqrt(lengths[x] // counts[x]) for x in surveys)
    block = min(block, _likely(known.trips)) if known else block

    done, journals = Variable((), I32), dict[Value, _Journal]()
    inner: dict[Value, Value] = {x: Variable(x.shape, x.dtype) for x in loop.variables}
    state: State = {inner[x]: (x, after) for x, after in zip(loop.variables, loop.following)}
    state[done], going = (constant(0, I32), done + 1), (done < block) & loop.condition
    for x, survey in surveys.items():
        journals[x], (_, last) = _new_journal(x, survey.axis, block * counts[x]), state.pop(inner[x])
        initial, following = map(list, zip(*state.values()))
        detour = _Detour(x, survey.axis, x, _filling(survey.axis, (block - done) * counts[x]))
        found = detour([last, going, *following], journals[x])
        assert found
        _, going, *following = found[0]
        state = dict(zip(state, zip(initial, following))) | journals[x].becoming(found[1][last])
    initial, following = map(list, zip(*state.values()))
    going, *following = substitute([going, *following], {x: own for x, own in inner.items() if x not in surveys})
    ends = last_of(dict(zip(state, zip(initial, following))), going)
    after = {x: _flushed(x, surveys[x].axis, ends[each.positions], ends[each.rows]) for x, each in journals.items()}
    outer = {x: (first, after.get(x) or ends[inner[x]]) for x, first in zip(loop.variables, loop.initial)}
    return loop_of(outer, loop.condition).results()


def _filling(axis: int, room: Value) -> _Record:
    """The journal fills from its end. `room` is what was left at the start of the trip."""

    def record(journal: _Journal, positions: Value, rows: Value) -> tuple[Value, Value]:
        at = room - (journal.fresh + positions.size)
        start = dims.replaced((0,) * rows.rank, axis, at)
        return b.update_slice(journal.positions, positions, [at]), b.update_slice(journal.rows, rows, start)

    return record


def _flushed(buffer: Value, axis: int, positions: Value, rows: Value) -> Value:
    positions, rows = b.reverse(positions, 0), b.move_axis(b.reverse(rows, axis), axis, 0)
    return Scatter(buffer, b.expand_dims(rows, axis + 1), positions >= 0, (positions,), (axis,), REPLACE)
