"""A KerasHub causal language model, as the step function that format=litertlm takes."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax2tflite.api import statefulness
from jax2tflite.schemas.problem import InvalidArtifact

_STEP_PARAMETERS = ("token_ids", "cache", "cache_update_index")
_LENGTH_LIMITS = ("max_sequence_length", "pretraining_sequence_length")
"""A table of positions ends at the first. Past the second, Phi-3 rotates keys in a way that the cached ones are not."""
_CHECKED_TOKENS = 8
_FLOAT32_ERROR, _ROUNDED_ERROR = 0.01, 0.1
"""How far two ways of computing the logits may differ, relative to the logits' standard deviation."""


def is_causal_lm(source: Any) -> bool:
    """KerasHub is not imported here: if the source is one of its models, it is loaded already."""
    hub = sys.modules.get("keras_hub")
    return bool(hub and isinstance(source, hub.models.CausalLM))


def export(model: Any) -> tuple[jax.export.Exported, dict[str, Any]]:
    """The step for `t` tokens and a cache of `c` rows, and the checkpoint for its argument `weights`."""
    parameters = inspect.signature(getattr(model, "call_with_cache", model.call)).parameters
    if tuple(parameters)[:3] != _STEP_PARAMETERS:
        raise InvalidArtifact(
            f"format=litertlm takes a decoder with `call_with_cache({', '.join(_STEP_PARAMETERS)})`, and "
            f"{type(model).__name__} has none. Write its step function, or convert it to a .tflite."
        )
    keras, variables = sys.modules["keras"], {f"{i}/{x.path}": x for i, x in enumerate(model.weights)}

    def step(weights: Mapping[str, Any], tokens: Any, position: Any, cache: Any) -> dict[str, Any]:
        with keras.StatelessScope() as scope:
            for name, x in weights.items():
                scope.add_update((variables[name], x))  # The constructor would round it to the variable's type.
            logits, cache = _step(model, tokens, position, cache)
        return {"logits": logits, "cache": cache}

    step.__name__ = type(model).__name__
    limits = [f"c <= {most}" for name in _LENGTH_LIMITS if (most := getattr(model.backbone, name, None))]
    t, c = jax.export.symbolic_shape("t, c", constraints=["c >= t", *limits])
    weights = {name: jax.ShapeDtypeStruct(x.shape, _widened(x.dtype)) for name, x in variables.items()}
    with statefulness.fresh_trace(), _computing_in_float32(model):
        specs = weights, _tokens(t), jax.ShapeDtypeStruct((), np.int32), _cache(model, c)
        try:
            exported = jax.export.export(jax.jit(step), platforms=["cpu"])(*specs)
        except jax.errors.InconclusiveDimensionOperation as error:
            raise InvalidArtifact(
                f"{step.__name__}.call_with_cache branches on the number of tokens or the cache's length, as a model "
                "with recurrent layers does, so it cannot be exported for all lengths. Write its step function."
            ) from error
    return exported, {"weights": {name: x.value for name, x in variables.items()}}


def check_cached_path(model: Any) -> None:
    """The parity check compares with `call_with_cache`, which in some of KerasHub's models is itself wrong."""
    tokens = np.random.default_rng(0).integers(model.backbone.vocabulary_size, size=(1, _CHECKED_TOKENS), dtype="int32")
    empty = jax.tree.map(jnp.zeros_like, _cache(model, _CHECKED_TOKENS))
    first, second = np.split(tokens, 2, axis=1)
    early, cache = _step(model, first, 0, empty)
    got = np.concatenate([early, _step(model, second, first.size, cache)[0]], 1, dtype=np.float32)
    text = {"token_ids": tokens, "padding_mask": np.ones_like(tokens), "position_ids": np.arange(tokens.size)[None]}
    # A multimodal model's own call needs an image too.
    want = (
        model({x: text[x] for x in model.input}) if set(model.input) <= set(text) else _step(model, tokens, 0, empty)[0]
    )
    want = np.asarray(want, np.float32)
    error = np.std(got - want, -1).mean() / np.std(want, -1).mean()
    is_float32 = {model.compute_dtype, *(x.dtype for x in model.weights)} == {"float32"}
    if error > (_FLOAT32_ERROR if is_float32 else _ROUNDED_ERROR):
        raise InvalidArtifact(
            f"{type(model).__name__}.call_with_cache gives other logits than the model does without a cache: they "
            f"differ by {error:.0%} of their standard deviation. Try a newer KerasHub, or write the step function."
        )


@contextlib.contextmanager
def _computing_in_float32(model: Any) -> Iterator[None]:
    """The bundle computes in float32, so a reference that rounds to 16 bits would only hide the bundle's own error."""
    with contextlib.ExitStack() as restoring:
        for layer in model._flatten_layers():
            if layer.compute_dtype != "float32" and not layer.quantization_mode:
                restoring.callback(setattr, layer, "_dtype_policy", layer._dtype_policy)
                layer._dtype_policy = sys.modules["keras"].DTypePolicy("float32")
            if getattr(layer, "reverse_dtype", None):  # of an embedding that is the output layer too
                restoring.callback(setattr, layer, "reverse_dtype", layer.reverse_dtype)
                layer.reverse_dtype = None
        yield


def _widened(dtype: str) -> str:
    return "float32" if dtype in ("bfloat16", "float16") else dtype


def _step(model: Any, tokens: Any, position: Any, cache: Any) -> tuple[Any, Any]:
    logits, _, cache = _on_text(model.call_with_cache, tokens, cache, position)
    return logits, cache


def _cache(model: Any, rows: Any) -> Any:
    """Its shapes and types. They differ between architectures, and KerasHub has no public way to ask for them."""
    short, long = (jax.eval_shape(lambda x: _on_text(model._build_cache, x)[1], _tokens(count)) for count in (2, 3))

    def resized(x: Any, y: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct([size if size == other else rows for size, other in zip(x.shape, y.shape)], x.dtype)

    return jax.tree.map(resized, short, long)


def _tokens(count: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, count), np.int32)


def _on_text(method: Callable[..., Any], *args: Any) -> Any:
    """Calls it with None for its other required parameters, which are for images, audio and padding."""
    others = list(inspect.signature(method).parameters.values())[len(args) :]
    return method(*args, **{x.name: None for x in others if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD})
