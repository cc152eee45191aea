"""Turns a callable that changes arrays of its own, as a stateful RNN does, into one that takes and returns them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jax2tflite.api.snapshot import Change, Slot, Snapshot, is_array
from jax2tflite.api.statefulness import Function
from jax2tflite.api.trees import OWN_STATE, Named


@dataclasses.dataclass(frozen=True)
class OwnState:
    """The arrays that a callable replaces on each call, by names that suit a model's inputs."""

    slots: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    initial: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def roles(self) -> str:
        """The option that pairs each array with its next value."""
        return ",".join(f"{OWN_STATE}_{name}=state:new_{OWN_STATE}_{name}" for name in self.slots)

    def extended(self, changes: Sequence[Change], original: Snapshot) -> "OwnState":
        """With each array that was replaced by one of its shape and type. `original` has their present values."""
        slots, initial = dict(self.slots), dict(self.initial)
        for change in (x for x in changes if is_array(x.old) and is_array(x.new) and x.slot not in slots.values()):
            old, new = jax.typeof(change.old), jax.typeof(change.new)
            if (old.shape, old.dtype) == (new.shape, new.dtype) and 0 not in old.shape:
                name = "_".join(re.findall(r"[A-Za-z0-9]+", change.name))
                name = name if name and name not in slots else f"{name}_{len(slots)}"
                slots[name], initial[name] = change.slot, original.read(change.slot)
        return OwnState(slots, initial)

    def call(self, function: Function, before: Snapshot, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls it on the state in the keyword `OWN_STATE`, and returns its result with the new state."""
        if not self.slots:
            return function(*args, **kwargs)
        for name, slot in self.slots.items():
            before.write(slot, kwargs[OWN_STATE][name])
        result = function(*args, **{name: x for name, x in kwargs.items() if name != OWN_STATE})
        state = {name: before.read(slot) for name, slot in self.slots.items()}
        for slot in self.slots.values():
            before.undo(slot)
        return Named(["", f"new_{OWN_STATE}"], [result, state], jax.tree.structure((0, 0)))
