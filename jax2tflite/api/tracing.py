"""Exports a function, or a module: any callable pytree that holds arrays, as those of Flax NNX do."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jax2tflite.api.trees import OWN_WEIGHTS
from jax2tflite.schemas.problem import InvalidArtifact

_WEIGHT_TYPES = ("float16", "bfloat16", "float32", "float64")


def export(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, weights_apart: bool
) -> tuple[jax.export.Exported, Mapping[str, Any] | None]:
    """The export, and any weights that it takes in place of the module's own."""
    module = _Module(function, args, kwargs)
    if not module.arrays:
        # JAX hashes the function, which a bound Linen module refuses and a partial does not.
        return _export(partial(function), args, kwargs), None
    weights = module.weights if weights_apart else []
    exported = module.export(weights)
    module.check_stateless()
    return exported, {OWN_WEIGHTS: module.as_argument(weights)} if weights else None


def _export(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> jax.export.Exported:
    return jax.export.export(jax.jit(function), platforms=["cpu"])(*args, **kwargs)


class _Module:
    """A module or a method of one, with example arguments. Its leaves go by their positions."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._owner = function.__self__ if inspect.ismethod(function) else function
        self._leaves, self._tree = jax.tree.flatten(self._owner)
        self._paths = [path for path, _ in jax.tree.leaves_with_path(self._owner)]
        self._changed: list[int] = []
        self.arrays = [i for i, x in enumerate(self._leaves) if isinstance(x, jax.Array | np.ndarray)]
        self.weights = [i for i in self.arrays if self._leaves[i].dtype.name in _WEIGHT_TYPES]

    def as_argument(self, positions: Iterable[int]) -> dict[str, Any]:
        return {str(i): self._leaves[i] for i in positions}

    def export(self, given: Iterable[int]) -> jax.export.Exported:
        """With the `given` leaves as one more argument, and the others as constants."""

        def call(*args: Any, **kwargs: Any) -> Any:
            traced = kwargs.pop(OWN_WEIGHTS)
            leaves = [traced.get(str(i), x) for i, x in enumerate(self._leaves)]
            copy = jax.tree.unflatten(self._tree, leaves)  # so that the user's module never holds a tracer
            function = getattr(copy, self._function.__name__) if inspect.ismethod(self._function) else copy
            result = function(*args, **kwargs)
            after = dict(jax.tree.leaves_with_path(copy))  # by path, since a call may add leaves
            self._changed = [i for i in self.arrays if after.get(self._paths[i]) is not leaves[i]]
            return result

        # JAX names the inputs after the parameters.
        signature = inspect.signature(self._function)
        parameters = [*signature.parameters.values(), inspect.Parameter(OWN_WEIGHTS, inspect.Parameter.KEYWORD_ONLY)]
        parameters.sort(key=lambda each: each.kind)
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__name__ = type(self._owner).__name__
        return _export(call, self._args, {**self._kwargs, OWN_WEIGHTS: self.as_argument(given)})

    def check_stateless(self) -> None:
        """A counter may change if no result depends on it, as when an RNN draws a key for a carry of zeros."""
        if not self._changed:
            return
        probe = self.export(self._changed)
        _, places = jax.tree.unflatten(probe.in_tree, range(len(probe.in_avals)))
        for i in self._changed:
            if i in self.weights or places[OWN_WEIGHTS][str(i)] in probe.module_kept_var_idx:
                name = jax.tree_util.keystr(self._paths[i], simple=True, separator="/")
                raise InvalidArtifact(
                    f"A call changes the module's {name}, and a model keeps no state. "
                    "Call `module.eval()` first, or convert a function that returns the state."
                )
