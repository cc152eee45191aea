"""Keras 3 models on the JAX back end: their input specs, and their layers' names for the inputs and outputs."""

import inspect
import itertools
import keyword
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jax2tflite.api.statefulness import Function
from jax2tflite.api.trees import Named
from jax2tflite.schemas.problem import InvalidArtifact


def is_layer(source: Any) -> bool:
    """Keras is not imported here: if the source is one of its layers or models, it is loaded already."""
    keras = sys.modules.get("keras")
    if not (keras and isinstance(source, keras.Layer)):
        return False
    if (backend := keras.backend.backend()) != "jax":
        raise InvalidArtifact(
            f"Keras runs on {backend} here. Set KERAS_BACKEND=jax before importing it, and load the model again."
        )
    if isinstance(source, keras.Model) and not source.built:
        raise InvalidArtifact(f"The Keras model {source.name} has no weights yet. Call it once, or load its weights.")
    return True


def input_specs(model: Any) -> Iterator[Any]:
    """The model's only argument, from its input layers. The most general specs come first.

    A first axis of None is `batch`. Any other is first a size of its own, and then shared by all inputs, as the length
    of tokens and of their mask must be. Keras does not record which it is.
    """
    if (inputs := _inputs(model)) is None:
        raise InvalidArtifact(
            f"The Keras model {model.name} has no input layers to take its shapes from. Give an example of each "
            "argument, such as `jax.ShapeDtypeStruct((1, 28, 28), 'float32')`."
        )

    def specs(size_name: Callable[[Any, int], str]) -> Any:
        def spec(x: Any) -> jax.ShapeDtypeStruct:
            sizes = (size or (size_name(x, axis) if axis else "batch") for axis, size in enumerate(x.shape))
            return jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(map(str, sizes)), scope=scope), x.dtype)

        scope = jax.export.SymbolicScope()
        return jax.tree.map(spec, inputs)

    yield specs(lambda x, axis: f"{_identifier(_layer_name(x))}_{axis}")
    if sum(None in x.shape[1:] for x in model.inputs) > 1:
        yield specs(lambda _, axis: f"axis_{axis}")


def flattened(model: Any, args: Sequence[Any], flags: Mapping[str, Any]) -> Function:
    """A function of the leaves of `args`, whose parameters and results are named as Keras names them."""
    tree, (inputs, outputs) = jax.tree.structure(tuple(args)), _names(model, args)

    def call(*leaves: Any, **kwargs: Any) -> Any:
        result = model(*jax.tree.unflatten(tree, leaves), **kwargs, **flags)
        arrays, structure = jax.tree.flatten(result)
        return (
            Named(outputs, arrays, structure)
            if len(outputs) == len(arrays) and not isinstance(result, dict)
            else result
        )

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in inputs]
    parameters.append(inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD))
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__name__ = _identifier(model.name)
    return call


def _inputs(model: Any) -> Any:
    """The symbolic tensors that it is called on. None for a layer or a subclass, which have no input layers."""
    if not (inputs := getattr(model, "inputs", None)):
        return None
    given = getattr(model, "input", inputs)  # A Sequential has only the list.
    return inputs[0] if len(inputs) == 1 and not isinstance(given, dict) else given


def _names(model: Any, args: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The keys of a dict come first, then the names of input and output layers, and then `call`'s parameters."""
    own = jax.tree.leaves(_inputs(model))
    paths = [path for path, _ in jax.tree.leaves_with_path(tuple(args))]
    parameters = [*inspect.signature(model.call).parameters, *itertools.repeat("input", len(args))]
    if len(args) == 1 and isinstance(args[0], dict):
        inputs = [jax.tree_util.keystr(path[1:], simple=True, separator="_") for path in paths]
    elif len(own) == len(paths):
        inputs = list(map(_layer_name, own))
    else:
        inputs = [parameters[path[0].idx] + jax.tree_util.keystr(path[1:]) for path in paths]
    inputs = list(map(_identifier, inputs))
    outputs = getattr(model, "output_names", None) or ([model.layers[-1].name] if own else [])
    return [f"{x}_{i}" if inputs.count(x) > 1 else x for i, x in enumerate(inputs)], list(map(_identifier, outputs))


def _layer_name(tensor: Any) -> str:
    """An unnamed input's tensor is not named after its layer, and a Sequential does not list that layer."""
    return str(tensor._keras_history.operation.name)


def _identifier(name: str) -> str:
    name = "_".join(re.findall(r"\w+", name))
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
