"""A loop that accesses a few rows of a large buffer carries only a journal, a write log of the rows that it changed.

A read looks in the journal first, and then in the buffer, which is now loop-invariant and so is not copied.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import I32, Array, Program, Value, Values, b, constant, dims, substitute
from jax2tflite.emitter.ir.ops import Variable, While
from jax2tflite.emitter.passes.loops import induction
from jax2tflite.emitter.passes.loops.induction import Counted, State, last_of, loop_of, state_of
from jax2tflite.emitter.passes.loops.redirection import Redirection, accesses_of, estimated, first_index, with_rows
from jax2tflite.emitter.passes.loops.slots import FixedSlots
from jax2tflite.emitter.passes.loops.stacks import stacks_of, tabulated

_LEAST_SHARE, _LEAST_BLOCK = 16, 12


class _Journal(NamedTuple):
    """The newest row comes first. An unused slot has the position -1."""

    positions: Value
    rows: Value
    written: tuple[Value, ...] = ()
    """The positions of each write of the current iteration, the newest first."""

    def as_state(self, last: "_Journal") -> State:
        """The state of a journal that starts empty."""
        empty = b.full(self.positions.shape, -1, I32), b.full(self.rows.shape, 0, self.rows.dtype)
        return {self.positions: (empty[0], last.positions), self.rows: (empty[1], last.rows)}


_Record = Callable[[_Journal, Value, Value], tuple[Value, Value]]
"""Adds positions and rows to a journal, and returns its new positions and rows."""


def _redirection(buffer: Value, axis: int, base: Value, record: _Record) -> Redirection[_Journal]:
    def read(journal: _Journal, positions: Value) -> Value:
        rows = b.concatenate([journal.rows, b.gather(base, positions, axis)], axis)
        return b.gather(rows, first_index(positions, b.concatenate([journal.positions, positions], 0)), axis)

    def write(journal: _Journal, positions: Value, rows: Value) -> _Journal:
        return _Journal(*record(journal, positions, rows), (positions, *journal.written))

    return Redirection(buffer, axis, read, write)


def _new_journal(buffer: Value, axis: int, length: int) -> _Journal:
    return _Journal(Variable((length,), I32), Variable(dims.replaced(buffer.shape, axis, length), buffer.dtype))


def carry_windows(program: Program) -> Program:
    """If the counter alone decides the rows, the dependence distance from a write to a read can be proved short.

    A sliding window of that length then serves all reads, and the loop only writes the buffer.
    """
    return induction.with_each_counted(program, _with_windows)


def _with_windows(counted: Counted) -> Values | None:
    loop, stacks, state = counted.loop, stacks_of(counted), state_of(counted.loop)
    for buffer in loop.variables:
        access = None if buffer in stacks else accesses_of(loop_of(state, loop.condition), buffer)
        if not access or not access.reads or not (tables := tabulated(counted, [*access.reads, *access.writes])):
            continue
        axis, length = access.axis, (_dependence_distance(access, tables) + 1) * sum(x.size for x in access.writes)
        if length * _LEAST_SHARE <= estimated(buffer.shape[axis]):
            state = _with_window(state, buffer, axis, length, tables)
    return loop_of(state, loop.condition).results() if len(state) > len(loop.variables) else None


def _with_window(state: State, buffer: Value, axis: int, length: int, tables: Mapping[Value, Array]) -> State:
    initial, following = zip(*state.values())
    journal, (base, last) = _new_journal(buffer, axis, length), state[buffer]
    searching = _redirection(buffer, axis, base, _sliding(axis))
    found = searching(following, journal)
    assert found
    slots = FixedSlots(tables, found[1][last].written, length)

    def read(now: _Journal, positions: Value) -> Value:
        if (fixed := slots.of(positions, now.written)) is None:
            return searching.read(now, positions)
        return b.gather(b.concatenate([now.rows, b.gather(base, positions, axis)], axis), b.vector(fixed), axis)

    found = dataclasses.replace(searching, read=read)(following, journal)
    assert found
    rows = b.gather(base, b.vector(slots.initial.get(slot, 0) for slot in range(length)), axis)
    window = journal.as_state(found[1][last]) | {journal.rows: (rows, found[1][last].rows)}
    return dict(zip(state, zip(initial, found[0]))) | window


def _sliding(axis: int) -> _Record:
    """Record into a sliding window, from which the oldest rows drop out."""

    def pushed(old: Value, new: Value, axis: int) -> Value:
        return b.concatenate([new, b.slice_axis(old, axis, 0, old.shape[axis] - new.shape[axis])], axis)

    return lambda journal, positions, rows: (pushed(journal.positions, positions, 0), pushed(journal.rows, rows, axis))


def _dependence_distance(access: Redirection[Value], tables: Mapping[Value, Array]) -> int:
    """The most iterations between a read and the last earlier write of its row."""
    every = [np.concatenate([tables[x] for x in each], 1, dtype=np.int64) for each in (access.reads, access.writes)]
    count = len(every[0])
    reads, writes = ((x * count + np.arange(count)[:, None]).ravel() for x in every)
    writes = np.concatenate([[-1], np.sort(writes)])
    last = writes[np.searchsorted(writes, reads) - 1]
    return int(np.max(reads - last, initial=0, where=last // count == reads // count))


def carry_journals(program: Program) -> Program:
    """For data-dependent rows, an inner loop fills a journal, which the outer loop then flushes to the buffer.

    The cost is O(√n) per iteration, for a buffer of n rows.
    """
    return induction.with_each_loop(program, _with_journals)


def _with_journals(loop: While) -> Values | None:
    accesses = {x: access for x in loop.variables if (access := accesses_of(loop, x))}
    counts = {x: sum(each.size for each in access.writes) for x, access in accesses.items()}
    lengths = {x: estimated(x.shape[access.axis]) for x, access in accesses.items()}
    accesses = {x: access for x, access in accesses.items() if lengths[x] >= counts[x] * _LEAST_BLOCK**2}
    known = induction.counted(loop)
    if accesses.keys() <= (stacks_of(known).keys() if known else set()):
        return None
    block = min(math.isqrt(lengths[x] // counts[x]) for x in accesses)
    block = min(block, estimated(known.iterations)) if known else block

    done, journals = Variable((), I32), dict[Value, _Journal]()
    inner: dict[Value, Value] = {x: Variable(x.shape, x.dtype) for x in loop.variables}
    state: State = {inner[x]: (x, after) for x, after in zip(loop.variables, loop.following)}
    state[done], active = (constant(0, I32), done + 1), (done < block) & loop.condition
    for x, access in accesses.items():
        journals[x], (_, last) = _new_journal(x, access.axis, block * counts[x]), state.pop(inner[x])
        initial, following = map(list, zip(*state.values()))
        redirection = _redirection(x, access.axis, x, _filling(access.axis, (block - done) * counts[x]))
        found = redirection([last, active, *following], journals[x])
        assert found
        _, active, *following = found[0]
        state = dict(zip(state, zip(initial, following))) | journals[x].as_state(found[1][last])
    initial, following = map(list, zip(*state.values()))
    active, *following = substitute([active, *following], {x: own for x, own in inner.items() if x not in accesses})
    ends = last_of(dict(zip(state, zip(initial, following))), active)
    after = {x: _flushed(x, accesses[x].axis, ends[each.positions], ends[each.rows]) for x, each in journals.items()}
    outer = {x: (first, after.get(x) or ends[inner[x]]) for x, first in zip(loop.variables, loop.initial)}
    return loop_of(outer, loop.condition).results()


def _filling(axis: int, room: Value) -> _Record:
    """Record into a journal that fills from its end. `room` is the free space at the start of the iteration."""

    def record(journal: _Journal, positions: Value, rows: Value) -> tuple[Value, Value]:
        at = room - sum(x.size for x in (positions, *journal.written))
        start = dims.replaced((0,) * rows.rank, axis, at)
        return b.update_slice(journal.positions, positions, [at]), b.update_slice(journal.rows, rows, start)

    return record


def _flushed(buffer: Value, axis: int, positions: Value, rows: Value) -> Value:
    positions = b.reverse(positions, 0)
    return with_rows(buffer, axis, positions, b.reverse(rows, axis), positions >= 0)
