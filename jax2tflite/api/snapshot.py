"""Records the Python state that a callable can reach, to see what tracing it changes and to undo that."""

import contextlib
import dataclasses
import inspect
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Self

import jax
import numpy as np

ABSENT = object()

_SCALARS = str | bytes | int | float | complex | np.generic | None
_USED_BY_THREADS = {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading", "weakref"}
_LARGEST_COPIED = 4096
"""A tracer cannot be written into a NumPy array, so one that changes in place is a counter or a small buffer."""


Slot = tuple[str, int, Any]
"""A place that holds a value, in an object or in any copy of it: a path, a number among those alike, and a key."""


@dataclasses.dataclass(frozen=True)
class Change:
    name: str
    slot: Slot
    old: Any
    new: Any
    """Either may be `ABSENT`."""


@dataclasses.dataclass(frozen=True)
class _Holder:
    """A container, a closure's cell, a class or an object with slots, and what it held."""

    path: str
    owner: Any
    saved: dict[Any, Any]
    names: Iterable[str] | None = None
    """Of a module's globals, those that the function mentions."""

    def name_of(self, key: Any) -> str:
        if isinstance(self.owner, dict) and isinstance(variable := self.owner.get("_path"), str):
            return variable  # Keras's own name for the variable
        return self.path if key in ("", "_value", "_raw_value") else f"{self.path}/{key}".lstrip("/")


class Snapshot:
    """It follows attributes, containers, closures, and the globals of code that is not a library's.

    As a context manager, it restores all that has changed.
    """

    def __init__(self, root: Any) -> None:
        self._holders: dict[tuple[str, int], _Holder] = {}
        self._arrays: list[tuple[str, Any, Any]] = []
        seen: dict[int, Any] = {}
        pending, alike = deque([("", root)]), Counter[str]()
        while pending:
            path, x = pending.popleft()
            if seen.get(id(x), ABSENT) is x or type(x).__module__.partition(".")[0] in _USED_BY_THREADS:
                continue
            seen[id(x)] = x
            if isinstance(x, np.ndarray) and x.flags.writeable and x.size <= _LARGEST_COPIED:
                self._arrays.append((path, x, x.copy()))
            found = list(_fixed_parts(path, x))
            for holder in _holders(path, x):
                alike[holder.path] += 1
                self._holders[holder.path, alike[holder.path]] = holder
                found += [(holder.name_of(key), y) for key, y in holder.saved.items() if not isinstance(y, _SCALARS)]
            pending += [(name, y) for name, y in found if not isinstance(y, _SCALARS | jax.Array)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for holder in self._holders.values():
            if changed := _changed(holder):
                _restore(holder, changed)
        for _name, array, copy in self._overwritten():
            array[...] = copy

    def changes(self) -> list[Change]:
        """The changes since the snapshot, those nearest to the root first."""
        return [
            Change(holder.name_of(key), (*place, key), holder.saved.get(key, ABSENT), new)
            for place, holder in self._holders.items()
            for key, new in _changed(holder).items()
        ]

    def read(self, slot: Slot) -> Any:
        holder = self._holders[slot[:2]]
        return _contents(holder.owner, holder.names)[slot[2]]

    def write(self, slot: Slot, value: Any) -> None:
        holder = self._holders[slot[:2]]
        _restore(dataclasses.replace(holder, saved=_contents(holder.owner, holder.names) | {slot[2]: value}), [slot[2]])

    def undo(self, slot: Slot) -> None:
        self.write(slot, self._holders[slot[:2]].saved[slot[2]])

    def in_training_mode(self) -> list[str]:
        """The paths of the Flax modules that `eval()` would switch."""
        flags = ("deterministic", "use_running_average")
        return [x.path for x in self._holders.values() if any(x.saved.get(flag) is False for flag in flags)]

    def overwritten(self) -> list[str]:
        """The names of the NumPy arrays that were changed in place."""
        return [name for name, *_ in self._overwritten()]

    def arrays(self) -> Iterator[tuple[str, Any]]:
        for holder in self._holders.values():
            yield from ((holder.name_of(key), x) for key, x in holder.saved.items() if is_array(x))

    def _overwritten(self) -> list[tuple[str, Any, Any]]:
        return [(name, array, copy) for name, array, copy in self._arrays if array.tobytes() != copy.tobytes()]


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _is_library(x: Any) -> bool:
    name = x.__name__ if isinstance(x, ModuleType) else str(x.__module__)
    file = x.__code__.co_filename if isinstance(x, FunctionType) else vars(sys.modules.get(name, sys)).get("__file__")
    return name.partition(".")[0] in sys.stdlib_module_names or bool(re.search(r"(site|dist)-packages", file or ""))


def _fixed_parts(path: str, x: Any) -> Iterator[tuple[str, Any]]:
    """The objects that this one refers to immutably."""
    if isinstance(x, MethodType):
        yield from ((path, x.__self__), (path, x.__func__))
    elif isinstance(x, partial):
        yield from ((path, x.func), (path, x.args), (path, x.keywords))
    elif isinstance(x, FunctionType):
        yield from zip(x.__code__.co_freevars, x.__closure__ or ())
        yield from ((path, x.__defaults__), (path, x.__kwdefaults__))
    elif not isinstance(x, ModuleType):
        yield from ((each.__name__, each) for each in inspect.getmro(x if isinstance(x, type) else type(x))[:-1])


def _holders(path: str, x: Any) -> Iterator[_Holder]:
    def holder(name: str, owner: Any, names: Iterable[str] | None = None) -> _Holder:
        return _Holder(name, owner, _contents(owner, names), names)

    if isinstance(x, ModuleType) or (isinstance(x, type) and _is_library(x)):
        return
    if isinstance(x, FunctionType) and not _is_library(x):
        names = list(_mentioned(x.__code__))
        yield (used := holder("", x.__globals__, names))
        modules = {key: y for key, y in used.saved.items() if isinstance(y, ModuleType) and not _is_library(y)}
        yield from (holder(key, vars(module), names) for key, module in modules.items())
    if not isinstance(x, FunctionType | MethodType):
        yield holder(path, x)
    with contextlib.suppress(AttributeError):
        if isinstance(attributes := object.__getattribute__(x, "__dict__"), dict):
            yield holder(path, attributes)


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _mentioned(inner) if isinstance(inner, CodeType) else ()


def _slots(x: Any) -> dict[str, Any]:
    """The descriptors of the attributes that are in no `__dict__`."""
    if isinstance(x, CellType):
        return {"": CellType.cell_contents}
    classes = [each for each in type(x).__mro__ if "__slots__" in vars(each)]
    return {name: y for each in classes for name, y in vars(each).items() if isinstance(y, MemberDescriptorType)}


def _contents(x: Any, names: Iterable[str] | None) -> dict[Any, Any]:
    if isinstance(x, dict):
        return dict(x.items()) if names is None else {name: x[name] for name in names if name in x}
    if isinstance(x, list | tuple | deque):
        return dict(enumerate(x))
    if isinstance(x, set):
        return {y: y for y in x}
    if isinstance(x, type):
        return dict(vars(x))
    found = {}
    for name, slot in _slots(x).items():
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            found[name] = slot.__get__(x)
    return found


def _changed(holder: _Holder) -> dict[Any, Any]:
    """The new value for each key that has one."""

    def is_same(old: Any, new: Any) -> bool:
        return old is new or (isinstance(old, _SCALARS) and type(old) is type(new) and bool(old == new))

    before, now = holder.saved, _contents(holder.owner, holder.names)
    return {
        key: now.get(key, ABSENT) for key in before | now if not is_same(before.get(key, ABSENT), now.get(key, ABSENT))
    }


def _restore(holder: _Holder, keys: Iterable[Any]) -> None:
    """Not through `append` or `__setattr__`, which frameworks override to track or to forbid changes."""
    x, saved = holder.owner, holder.saved
    for kind, fill in (list, list.extend), (deque, deque.extend), (set, set.update):
        if isinstance(x, kind):
            kind.clear(holder.owner)
            fill(holder.owner, saved.values())
            return
    for key in keys:
        if isinstance(x, dict):
            put, drop = partial(x.__setitem__, key), partial(x.__delitem__, key)
        elif isinstance(x, type):
            put, drop = partial(setattr, x, key), partial(delattr, x, key)
        else:
            slot = _slots(x)[key]
            put, drop = partial(slot.__set__, x), partial(slot.__delete__, x)
        put(saved[key]) if key in saved else drop()
