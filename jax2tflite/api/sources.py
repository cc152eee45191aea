"""What a user may ask to convert, made into an artifact."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import jax
import numpy as np

from jax2tflite.api.trees import OWN_WEIGHTS, Trees, plain
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption

File = bytes | bytearray | str | os.PathLike[str]
Source = Callable[..., Any] | jax.export.Exported | File

_WEIGHT_TYPES = ("float16", "bfloat16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class Examples:
    """What a function is traced with. Only their shapes and types count."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shapes: Any
    constraints: Sequence[str]

    def specs(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if self.shapes is None:
            if self.constraints:
                raise InvalidOption("`constraints` has no effect without `shapes`.")
            return self.args, self.kwargs
        # One call, since an export takes its symbolic dimensions from one scope.
        examples = (*self.args, *self.kwargs.values())
        specs = jax.export.symbolic_args_specs(examples, self.shapes, constraints=self.constraints)
        return specs[: len(self.args)], dict(zip(self.kwargs, specs[len(self.args) :]))

    def __bool__(self) -> bool:
        return bool(self.args or self.kwargs or self.shapes or self.constraints)


@dataclasses.dataclass(frozen=True)
class Artifact:
    file: File
    filename: str | None
    """For reports and lists of jobs. None for a path, which has its own."""
    trees: Trees | None
    """None where this process cannot rebuild them: the artifact is too old, or has pytree classes unknown here."""
    weights: Mapping[str, Any] | None = None
    """A module's own, which were kept out of the file."""


def is_file(given: object) -> TypeGuard[File]:
    return isinstance(given, bytes | bytearray | str | os.PathLike)


def artifact_of(source: Source, examples: Examples, *, gradient: bool, weights_apart: bool) -> Artifact:
    """With `weights_apart`, a module's weights are not copied into the artifact, which could not hold 2 GB."""
    if callable(source):
        exported, weights = _exported(source, examples, weights_apart)
        return Artifact(_serialized(exported, gradient), f"{exported.fun_name}.jaxexport", Trees.of(exported), weights)
    if not isinstance(source, jax.export.Exported) and not is_file(source):
        raise InvalidArtifact(
            f"A {type(source).__name__} cannot be converted. Give a function, a module, an Exported, bytes or a path."
        )
    if examples:
        raise InvalidOption("An artifact has its shapes already. Give no example arguments; `dims` pins its sizes.")
    if isinstance(source, jax.export.Exported):
        return Artifact(_serialized(source, gradient), f"{source.fun_name}.jaxexport", Trees.of(source))
    return Artifact(source, "model.jaxexport" if isinstance(source, bytes | bytearray) else None, _stored_trees(source))


def _stored_trees(file: File) -> Trees | None:
    try:
        content = file if isinstance(file, bytes | bytearray) else Path(file).read_bytes()
        return Trees.of(jax.export.deserialize(bytearray(content)))
    except Exception:  # The compiler reads more than JAX does, and says what is wrong with the rest.
        return None


def _exported(
    function: Callable[..., Any], examples: Examples, weights_apart: bool
) -> tuple[jax.export.Exported, Mapping[str, Any] | None]:
    args, kwargs = examples.specs()
    module = _Module(function, weights_apart)
    own = {OWN_WEIGHTS: module.weights} if module.weights else {}
    traced = module.pure() if module.has_state else function
    return jax.export.export(jax.jit(traced), platforms=["cpu"])(*args, **kwargs, **own), own or None


def _serialized(exported: jax.export.Exported, gradient: bool) -> bytearray:
    exported = dataclasses.replace(exported, in_tree=plain(exported.in_tree), out_tree=plain(exported.out_tree))
    return exported.serialize(vjp_order=int(gradient and exported.has_vjp()))


class _Module:
    """A callable pytree, or a method of one: a Flax NNX or Equinox module, say."""

    def __init__(self, function: Callable[..., Any], weights_apart: bool) -> None:
        self._function = function
        self._owner = function.__self__ if inspect.ismethod(function) else function
        self._leaves, self._tree = jax.tree.flatten(self._owner)
        arrays = {i: x for i, x in enumerate(self._leaves) if isinstance(x, jax.Array | np.ndarray)}
        self.has_state = bool(arrays)
        self.weights = {str(i): x for i, x in arrays.items() if weights_apart and x.dtype.name in _WEIGHT_TYPES}

    def pure(self) -> Callable[..., Any]:
        """Calls a copy, so that the user's module never holds a tracer."""

        def call(*args: Any, **kwargs: Any) -> Any:
            weights = kwargs.pop(OWN_WEIGHTS, {})
            leaves = [weights.get(str(i), x) for i, x in enumerate(self._leaves)]
            copy = jax.tree.unflatten(self._tree, leaves)
            function = getattr(copy, self._function.__name__) if inspect.ismethod(self._function) else copy
            result = function(*args, **kwargs)
            paths = jax.tree.leaves_with_path(copy)
            if changed := [path for (path, now), before in zip(paths, leaves) if now is not before]:
                raise InvalidArtifact(
                    f"A call changes the module's {jax.tree_util.keystr(changed[0], simple=True, separator='/')}, and "
                    "a model keeps no state. Call `module.eval()` first, or convert a function that returns the state."
                )
            return result

        # JAX names the inputs after the parameters.
        signature = inspect.signature(self._function)
        parameters = list(signature.parameters.values())
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            parameters.append(inspect.Parameter(OWN_WEIGHTS, inspect.Parameter.KEYWORD_ONLY, default=None))
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__name__ = type(self._owner).__name__
        return call
