"""Turns a function, a module or an export into an artifact file."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import jax

from jax2tflite.api import causal_lms, keras_models, statics, tracing
from jax2tflite.api.lifting import OwnState
from jax2tflite.api.trees import OWN_STATE, Trees, as_array, plain
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption, listed

File = bytes | bytearray | str | os.PathLike[str]
Source = Callable[..., Any] | jax.export.Exported | File


@dataclasses.dataclass(frozen=True)
class Examples:
    """What a function is traced with. Only the shapes and types of arrays count."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shapes: Any
    constraints: Sequence[str]

    def specs(self, fixed: statics.Statics) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Of the arguments that are not static. `shapes` may have an entry for each static one too, or none."""
        args, kwargs = statics.split(self.args, self.kwargs, fixed)
        if (shapes := self.shapes) is None:
            if self.constraints:
                raise InvalidOption("`constraints` has no effect without `shapes`.")
            return args, kwargs
        places = [*range(len(self.args)), *self.kwargs]
        if isinstance(shapes, list | tuple) and len(shapes) == len(places):
            shapes = tuple(x for place, x in zip(places, shapes) if place not in fixed)
        # One call, since an export takes its symbolic dimensions from one scope.
        specs = jax.export.symbolic_args_specs((*args, *kwargs.values()), shapes, constraints=self.constraints)
        return specs[: len(args)], dict(zip(kwargs, specs[len(args) :]))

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
    """A module's own weights, which were kept out of the file."""
    examples: Sequence[Any] = ()
    """If the model keeps state, the example of each flattened argument, which is what that state starts as."""
    state_roles: str = ""
    """If the callable has state of its own, the value of `roles` that pairs those inputs and outputs."""


def is_file(given: object) -> TypeGuard[File]:
    return isinstance(given, bytes | bytearray | str | os.PathLike)


def artifact_of(source: Source, examples: Examples, options: Options, *, weights_apart: bool) -> Artifact:
    """With `weights_apart`, a module's weights are not copied into the artifact, which could not hold 2 GB."""
    if keras_models.is_layer(source):
        if options.is_chat_model and causal_lms.is_causal_lm(source):
            return _of_causal_lm(source, examples, options, weights_apart)
        return _of_keras(source, examples, options)
    if callable(source):
        return _of_callable(source, examples, options, weights_apart)
    if not isinstance(source, jax.export.Exported) and not is_file(source):
        raise InvalidArtifact(
            f"A {type(source).__name__} cannot be converted. Give a function, a module, an Exported, bytes or a path."
        )
    if examples:
        raise InvalidOption("An artifact has its shapes already. Give no example arguments; `dims` pins its sizes.")
    if isinstance(source, jax.export.Exported):
        return Artifact(_serialized(source, options.gradient), f"{source.fun_name}.jaxexport", Trees.of(source, {}))
    return Artifact(source, "model.jaxexport" if isinstance(source, bytes | bytearray) else None, _stored_trees(source))


def _of_callable(function: Callable[..., Any], examples: Examples, options: Options, weights_apart: bool) -> Artifact:
    fixed, is_internal = statics.statics_of(function, examples.args, examples.kwargs), options.state == "internal"
    donated = statics.donated_of(function, examples.args, examples.kwargs) if is_internal else ()
    exported, weights, state = tracing.export(
        function, *examples.specs(fixed), fixed, weights_apart=weights_apart, donated=donated, may_train=is_internal
    )
    if options.is_chat_model:
        _check_unused(state)
    args, kwargs = statics.split(examples.args, examples.kwargs, fixed)
    # With 0 for each weight, these are the export's arguments.
    own = {OWN_STATE: dict(state.initial), **jax.tree.map(lambda _: 0, weights or {})}
    values = jax.tree.leaves((args, {**kwargs, **own})) if is_internal or state.slots else []
    file, name = _serialized(exported, options.gradient), f"{exported.fun_name}.jaxexport"
    return Artifact(file, name, Trees.of(exported, fixed), weights, values, state.roles)


def _check_unused(state: OwnState) -> None:
    if used := [name for name, x in state.initial.items() if as_array(x).any()]:
        raise InvalidArtifact(
            f"LiteRT-LM starts each conversation from a cache of zeros, and {listed(used, most=3)} is not zero. "
            "Call `init_cache` again, and then convert the module."
        )


def _of_keras(model: Any, examples: Examples, options: Options) -> Artifact:
    def artifact(args: Sequence[Any]) -> Artifact:
        specs, kwargs = dataclasses.replace(examples, args=args).specs(flags)
        flat = Examples(jax.tree.leaves(specs), kwargs, None, ())
        found = _of_callable(keras_models.flattened(model, specs, flags), flat, options, weights_apart=False)
        assert found.trees
        trees = dataclasses.replace(found.trees, positional=list(map(jax.tree.structure, specs)), statics=flags)
        return dataclasses.replace(found, trees=trees)

    # Keras branches in Python on flags such as `training`.
    flags: Any = {name: x for name, x in examples.kwargs.items() if isinstance(x, bool | str)}
    *general, last = [examples.args] if examples.args else [[x] for x in keras_models.input_specs(model)]
    for args in general:
        with contextlib.suppress(TypeError, ValueError, jax.errors.InconclusiveDimensionOperation):
            return artifact(args)
    return artifact(last)


def _of_causal_lm(model: Any, examples: Examples, options: Options, weights_apart: bool) -> Artifact:
    if examples or not weights_apart:
        raise InvalidOption(
            "A KerasHub language model has its own shapes and weights, so give no examples and no `weights`. "
            "`dims={'c': 1024}` fixes the length of its cache."
        )
    exported, weights = causal_lms.export(model)
    if options.parity != "off":
        causal_lms.check_cached_path(model)
    return Artifact(_serialized(exported, gradient=False), f"{exported.fun_name}.jaxexport", None, weights)


def _stored_trees(file: File) -> Trees | None:
    try:
        content = file if isinstance(file, bytes | bytearray) else Path(file).read_bytes()
        return Trees.of(jax.export.deserialize(bytearray(content)), {})
    except Exception:  # The compiler reads more than JAX does, and says what is wrong with the rest.
        return None


def _serialized(exported: jax.export.Exported, gradient: bool) -> bytearray:
    exported = dataclasses.replace(exported, in_tree=plain(exported.in_tree), out_tree=plain(exported.out_tree))
    return exported.serialize(vjp_order=int(gradient and exported.has_vjp()))
