"""`convert`, `verify`, `inspect` and `compare`, on objects. docs/python.md describes their arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from jax2tflite.api import data, tracing
from jax2tflite.api.keywords import OptionKeywords
from jax2tflite.api.model import Model
from jax2tflite.api.report import Comparison, GateError, ParityError, Report
from jax2tflite.api.sources import Artifact, Examples, File, Source, artifact_of, is_file
from jax2tflite.api.tasks import Names, Request, refusal_of
from jax2tflite.api.tokenizers import add_tokenizer
from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.problem import InvalidOption, InvalidWeights
from jax2tflite.schemas.task import COMPARISON, FAILING_INPUTS, INSPECTION, REPORT, Kind

_ONLY_SIGNATURE = "serving_default"


def convert(
    source: Source | Mapping[str, jax.export.Exported | File],
    /,
    *example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    samples: Any = None,
    weights: Any = None,
    tokenizer: Any = None,
    class_names: Names | Sequence[Names] | None = None,
    vocabulary: Names | None = None,
    baseline: Model | File | None = None,
    server: str | None = None,
    token: str | None = None,
    progress: bool = True,
    **options: Unpack[OptionKeywords],
) -> Model:
    """Convert to a .tflite, and check it against JAX.

    Args:
        source: A function, a Flax NNX or Equinox module, or a Keras model; or an artifact, as an `Exported`, its
            bytes or its path; or a dict of several artifacts, by the names of their signatures.
        example_args, example_kwargs: What `jax.export` would be given. Only the shapes and types of arrays count.
            Static arguments and strings are fixed in the model. A Keras model with input layers needs no examples.
            With `state="internal"`, the state starts as its example.
        shapes, constraints: Symbolic shapes for the examples, as `jax.export.symbolic_args_specs` takes them.
        samples: Inputs to check and calibrate on: a tuple of arguments, the only argument, or a list of such.
        weights: A pytree or a checkpoint's path. The arguments that it names become constants.
        tokenizer: With `format="litertlm"`, the model's Hugging Face folder, its name as "hf://ORG/NAME", or a KerasHub
            tokenizer. A KerasHub causal language model defaults to its own, which has no chat template.
        class_names: With a `task`, a file of the classes' names, or the names. For several outputs, a list of such.
        vocabulary: With a text `task`, a WordPiece vocabulary's file, its Hugging Face folder, or its tokens.
        baseline: The last release's model. The new one is compared with it, and must keep its inputs and outputs.
        server, token: Have that service do the work.
        progress: Show the stage on standard error, once the work has taken a few seconds.
        options: Such as `quantize="int8"` or `dims={"b": 1}`. docs/options.md lists them.

    Raises:
        ParityError: The model is not shown to match JAX, and `parity` is "enforce", the default.
        GateError: The model breaks a budget such as `max_size`, or changes the baseline's signature.
        Refusal: It cannot be done. The message says why, and what to change.
    """
    request = Request(options, server, token, progress)
    examples = Examples(example_args, example_kwargs or {}, shapes, constraints)
    artifacts = _add_artifacts(request, source, examples, weights_apart=weights is None)
    _add_data(request, list(artifacts.values()), samples, weights)
    add_tokenizer(request, source, tokenizer)
    request.add_names(class_names=class_names, vocabulary=vocabulary)
    _add_model(request, "baseline", baseline)
    with tracing.naming_weights(source):
        report = _checked(request, "convert")
    return Model(request.storage, report, {name: artifact.trees for name, artifact in artifacts.items()})


def verify(
    source: Source,
    model: Model | File,
    /,
    *example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    samples: Any = None,
    weights: Any = None,
    baseline: Model | File | None = None,
    server: str | None = None,
    token: str | None = None,
    progress: bool = True,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Check a .tflite from any converter against JAX. It takes and raises what `convert` does."""
    request = Request(options, server, token, progress)
    with request.storage, tracing.naming_weights(source):
        examples = Examples(example_args, example_kwargs or {}, shapes, constraints)
        artifacts = _add_artifacts(request, source, examples, weights_apart=weights is None)
        _add_data(request, list(artifacts.values()), samples, weights)
        _add_model(request, "model", model)
        _add_model(request, "baseline", baseline)
        return _checked(request, "verify")


def inspect(
    source: Source | Model,
    /,
    *example_args: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    samples: Any = None,
    weights: Any = None,
    tokenizer: Any = None,
    class_names: Names | Sequence[Names] | None = None,
    vocabulary: Names | None = None,
    server: str | None = None,
    token: str | None = None,
    progress: bool = True,
    **options: Unpack[OptionKeywords],
) -> Inspection:
    """The inputs and outputs that `convert` would give the model, and all that would not convert.

    It raises what `convert` would before its parity check. Given a model or a .tflite, it describes that.
    """
    request = Request(options, server, token, progress)
    with request.storage:
        examples = Examples(example_args, example_kwargs or {}, shapes, constraints)
        source = source.path if isinstance(source, Model) else source
        artifacts = _add_artifacts(request, source, examples, weights_apart=weights is None)
        _add_data(request, list(artifacts.values()), samples, weights)
        add_tokenizer(request, source, tokenizer)
        request.add_names(class_names=class_names, vocabulary=vocabulary)
        if (outcome := request.run("inspect")).problem:
            raise refusal_of(outcome.problem, outcome.log_tail)
        return Inspection.model_validate_json((request.folder / INSPECTION).read_bytes())


def compare(
    old: Model | File,
    new: Model | File,
    /,
    *,
    samples: Any = None,
    server: str | None = None,
    token: str | None = None,
    progress: bool = True,
    **options: Unpack[OptionKeywords],
) -> Comparison:
    """How two .tflite models differ: in signatures, size, ops, runtime, latency, and outputs on the samples.

    Raises:
        GateError: `options` has a budget such as `max_drift`, and the new model breaks it or changes the signature.
    """
    request = Request(options, server, token, progress)
    with request.storage:
        _add_model(request, "baseline", old)
        _add_model(request, "model", new)
        for file in data.sample_files(samples, list(new.trees.values()) if isinstance(new, Model) else [None]):
            request.add("samples", file)
        outcome = request.run("compare")
        if outcome.problem and outcome.problem.code != GateError.code:
            raise refusal_of(outcome.problem, outcome.log_tail)
        found = Comparison.model_validate_json((request.folder / COMPARISON).read_bytes())
    if outcome.problem:
        raise GateError(found)
    return found


def _add_model(request: Request, part: str, model: Model | File | None) -> None:
    if model is not None:
        request.add(part, model.path if isinstance(model, Model) else model)


def _add_artifacts(request: Request, source: Any, examples: Examples, *, weights_apart: bool) -> dict[str, Artifact]:
    """Add the artifacts to the request, and return them by signature name."""
    sources = source if isinstance(source, Mapping) and not callable(source) else {_ONLY_SIGNATURE: source}
    if len(sources) == 1:
        sources = {_ONLY_SIGNATURE: next(iter(sources.values()))}
    elif any(callable(each) or "/" in name for name, each in sources.items()):
        raise InvalidOption("Several signatures are artifacts, under names without `/`. Export each function first.")
    artifacts = {}
    for name, each in sources.items():
        artifacts[name] = artifact = artifact_of(each, examples, request.options, weights_apart=weights_apart)
        if artifact.state_roles:
            request.keep_state(artifact.state_roles)
        request.add("artifact", artifact.file, f"{name}.jaxexport" if len(sources) > 1 else artifact.filename)
    return artifacts


def _add_data(request: Request, artifacts: Sequence[Artifact], samples: Any, weights: Any) -> None:
    for file in data.sample_files(samples, [artifact.trees for artifact in artifacts]):
        request.add("samples", file)
    if isinstance(weights, jax.Array | np.ndarray):
        weights = {_argument_shaped(weights.shape, artifacts[0], request): weights}
    initial = None if request.options.is_chat_model else data.initial_state(artifacts[0].examples)
    for each in (weights, *(artifact.weights for artifact in artifacts), initial):
        if each is not None:
            request.add("weights", each if is_file(each) else data.write_weights(each, request.next_path()))


def _argument_shaped(shape: Sequence[int], artifact: Artifact, request: Request) -> str:
    """A lone array has no path to say which argument it is."""
    inputs = inspect(artifact.file, server=request.server, token=request.token).inputs
    if len(fitting := [x.name for x in inputs if x.shape == list(shape)]) != 1:
        raise InvalidWeights(
            f"{len(fitting)} of the arguments ({', '.join(x.name for x in inputs)}) have the shape of the weights, "
            f"{list(shape)}. Say which they are for, as `weights={{NAME: array}}`."
        )
    return fitting[0]


def _checked(request: Request, kind: Kind) -> Report:
    outcome = request.run(kind)
    if outcome.problem and outcome.problem.code not in (ParityError.code, GateError.code):
        raise refusal_of(outcome.problem, outcome.log_tail)
    report = Report.model_validate_json((request.folder / REPORT).read_bytes())
    if outcome.problem and outcome.problem.code == GateError.code:
        raise GateError(report)
    if outcome.problem:
        raise ParityError(report, data.read_sample(request.folder / FAILING_INPUTS))
    return report
