"""Finds the reads that meet their row at the same slot of a sliding window in every iteration, and need no search."""

from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.ir import Array, Value, Values

_MOST_SIMULATED = 1 << 24


class FixedSlots:
    """Simulates the positions that a window of `length` rows holds.

    `tables` gives each access's positions as [iteration, position]. `written` are an iteration's writes, newest first.
    """

    def __init__(self, tables: Mapping[Value, Array], written: Values, length: int) -> None:
        self._tables, self._length = tables, length
        self._written = np.concatenate([tables[x] for x in written], 1)
        self.initial: dict[int, int] = {}
        """For some slots, the row of the buffer that they must start with, since the first iterations read them."""

    def of(self, positions: Value, written: Values) -> list[int] | None:
        """Each position's slot, after these writes of its iteration. The buffer's own rows follow the window's."""
        iterations, each = self._written.shape
        if iterations * self._length > _MOST_SIMULATED:
            return None
        # A slot that no write has reached holds ~n, where n is the initial slot whose row has moved there.
        history = np.concatenate([self._written[::-1].ravel(), ~np.arange(self._length)])
        before = np.lib.stride_tricks.sliding_window_view(history, self._length)[each::each][::-1]
        held = np.concatenate([*(self._tables[x] for x in written), before], 1)[:, : self._length]
        slots, initial = [], dict(self.initial)
        for number, wanted in enumerate(self._tables[positions].T):
            matches = held == wanted[:, None]
            if not (is_hit := matches.any(1)).any():
                slots.append(self._length + number)
                continue
            slots.append(slot := int(matches[is_hit][0].argmax()))
            if np.any(matches[is_hit].argmax(1) != slot) or np.any(held[~is_hit, slot] >= 0):
                return None
            early = zip((~held[~is_hit, slot]).tolist(), wanted[~is_hit].tolist())
            if any(initial.setdefault(first, row) != row for first, row in early):
                return None
        self.initial = initial
        return slots
