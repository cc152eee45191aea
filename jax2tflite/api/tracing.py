"""Exports a function, or a module: any callable pytree that holds arrays, as those of Flax NNX do."""

import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jax2tflite.api import statefulness
from jax2tflite.api.snapshot import Snapshot, is_array
from jax2tflite.api.statefulness import Function
from jax2tflite.api.statics import Statics, bound
from jax2tflite.api.trees import OWN_WEIGHTS
from jax2tflite.schemas.problem import InvalidWeights

_WEIGHT_TYPES = ("float16", "bfloat16", "float32", "float64")


def export(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], statics: Statics, *, weights_apart: bool
) -> tuple[jax.export.Exported, Mapping[str, Any] | None]:
    """The export, and any weights that it takes in place of the module's own. The function is left as it was."""
    module, snapshots = _Module(function), list[Snapshot]()
    weights = module.weights if weights_apart else {}
    with contextlib.ExitStack() as restoring:

        def call(*args: Any, **kwargs: Any) -> Any:
            copy = module.copy(kwargs.pop(OWN_WEIGHTS) if weights else {})
            snapshots.append(restoring.enter_context(Snapshot(copy)))
            return copy(*args, **kwargs)

        if module.has_arrays:
            exported = _export(
                bound(module.named_like(call), statics), args, {**kwargs, OWN_WEIGHTS: weights} if weights else kwargs
            )
        else:
            snapshots.append(restoring.enter_context(Snapshot(function)))
            # JAX hashes the function, which a bound Linen module refuses and a partial does not.
            exported = _export(bound(function, statics) if statics else partial(function), args, kwargs)
        statefulness.check_not_overwritten(snapshots[0])
        changes = snapshots[0].changes()
    if changes:
        statefulness.check_stateless(partial(module.copy, {}), args, kwargs, statics, changes)
    return exported, {OWN_WEIGHTS: weights} if weights else None


@contextlib.contextmanager
def naming_weights(source: Any) -> Iterator[None]:
    """Put the caller's names for closed-over arrays into an InvalidWeights message. The artifact lacks them."""
    try:
        yield
    except InvalidWeights as refusal:
        message, names = re.sub(rf"{OWN_WEIGHTS}/\d+/", "", str(refusal)), defaultdict[str, list[str]](list)
        for name, x in Snapshot(source).arrays() if callable(source) else ():
            if (constant := f"the constant {x.dtype}{list(x.shape)}") in message and not np.isfinite(x).all():
                names[constant].append(name)
        for constant, own in names.items():
            message = message.replace(constant, " or ".join(dict.fromkeys(own)))
        raise InvalidWeights(message) from None


def _export(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> jax.export.Exported:
    jitted = jax.jit(function)
    with statefulness.fresh_trace():
        statefulness.check_no_refs(jitted.trace(*args, **kwargs).jaxpr.jaxpr)  # the export reuses this trace
        return jax.export.export(jitted, platforms=["cpu"])(*args, **kwargs)


class _Module:
    """A callable or a method of one, as a pytree. A leaf is named by its position, which is unique, and its path."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._owner = function.__self__ if inspect.ismethod(function) else function
        leaves, self._tree = jax.tree.flatten_with_path(self._owner)
        spelled = partial(jax.tree_util.keystr, simple=True, separator="/")
        self._leaves = [(f"{i}/{spelled(path)}", x) for i, (path, x) in enumerate(leaves)]
        self.has_arrays = any(is_array(x) for _, x in self._leaves)
        self.weights = {name: x for name, x in self._leaves if is_array(x) and x.dtype.name in _WEIGHT_TYPES}

    def copy(self, weights: Mapping[str, Any]) -> Function:
        """With these weights in place of its own. Flax lets a trace change only the modules that were made in it."""
        if not self.has_arrays:
            return self._function
        copy: Function = jax.tree.unflatten(self._tree, [weights.get(name, x) for name, x in self._leaves])
        return getattr(copy, self._function.__name__) if inspect.ismethod(self._function) else copy

    def named_like(self, call: Function) -> Function:
        """JAX names the artifact after the function, and the inputs after its parameters."""
        signature = inspect.signature(self._function)
        own = inspect.Parameter(OWN_WEIGHTS, inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*signature.parameters.values(), own], key=lambda each: each.kind)
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__name__ = type(self._owner).__name__
        return call
