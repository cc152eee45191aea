"""A function's static arguments: those that `jax.jit` was told are static, and those that are not arrays at all."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

Statics = Mapping[int | str, Any]
"""Their values, by position or by keyword."""


def statics_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Statics:
    declared = _declared(function, "static")
    return {place: x for place, x in by_place(args, kwargs) if place in declared or _is_not_data(x)}


def donated_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[int | str]:
    """The arguments that its `jax.jit` donates, and those that are an Equinox `State`, which a call uses up."""
    state = getattr(sys.modules.get("equinox.nn"), "State", ())
    declared = _declared(function, "donate")
    return {place for place, x in by_place(args, kwargs) if place in declared or isinstance(x, state)}


def by_place(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[int | str, Any]]:
    return [*enumerate(args), *kwargs.items()]


def split(args: Sequence[Any], kwargs: Mapping[str, Any], statics: Statics) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that are not static."""
    positional = tuple(x for i, x in enumerate(args) if i not in statics)
    return positional, {name: x for name, x in kwargs.items() if name not in statics}


def merged(args: Sequence[Any], kwargs: Mapping[str, Any], statics: Statics) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `split`."""
    positional = list(args)
    for position in sorted(place for place in statics if isinstance(place, int)):
        positional.insert(position, statics[position])
    return positional, {**kwargs, **{place: x for place, x in statics.items() if isinstance(place, str)}}


def bound(function: Callable[..., Any], statics: Statics) -> Callable[..., Any]:
    """The function of the other arguments, which keep their names."""

    def call(*args: Any, **kwargs: Any) -> Any:
        positional, keyword = merged(args, kwargs, statics)
        return function(*positional, **keyword)

    call.__name__ = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    with contextlib.suppress(ValueError):  # A builtin may have no signature.
        signature = inspect.signature(function)
        named = [x for x in signature.parameters.values() if x.kind < x.VAR_POSITIONAL]
        dropped = {x.name for i, x in enumerate(named) if i in statics} | statics.keys()
        kept = [x for x in signature.parameters.values() if x.name not in dropped]
        call.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return call


def _is_not_data(argument: Any) -> bool:
    """Whether it holds something that JAX cannot trace, such as a string, and no array."""
    leaves = jax.tree.leaves(argument)
    has_array = any(hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type | str) for x in leaves)
    return not has_array and not all(isinstance(x, int | float | complex | np.number) for x in leaves)


def _declared(function: Any, kind: Literal["static", "donate"], taken: int = 0) -> set[int | str]:
    """Looks through partials, methods and wrappers, which supply the first `taken` arguments, for a `jax.jit`."""
    if info := getattr(function, "_jit_info", None) if not inspect.ismethod(function) else None:
        count = len(inspect.signature(function).parameters)  # JAX has no public record of these arguments.
        numbers, names = getattr(info, f"{kind}_argnums"), getattr(info, f"{kind}_argnames")
        if kind == "donate":  # Its numbers leave out the static arguments, and its names stand for every parameter.
            numbers = [i for i, name in enumerate(inspect.signature(function).parameters) if name in names] or numbers
        return {*((i + count * (i < 0)) - taken for i in numbers), *names}
    if isinstance(function, functools.partial):
        return _declared(function.func, kind, taken + len(function.args))
    if inspect.ismethod(function):
        return _declared(function.__func__, kind, taken + 1)
    if inner := getattr(function, "jitted_fn", None) or getattr(function, "__wrapped__", None):  # the first is Flax's
        return _declared(inner, kind, taken)
    call = inspect.getattr_static(type(function), "__call__")
    return set() if isinstance(call, types.WrapperDescriptorType) else _declared(call, kind, taken + 1)
