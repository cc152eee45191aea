"""Builds and validates a task from the user's files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax2tflite.files.folders import check_metadata_files, check_tokenizer, files_of
from jax2tflite.schemas import text
from jax2tflite.schemas.options import BASELINE_OPTIONS, GATE_OPTIONS, Options
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption
from jax2tflite.schemas.task import Input, Kind, Task


def inputs_at(part: str, path: Path, earlier: Sequence[Input] = ()) -> list[Input]:
    """The inputs that a user's path stands for. Samples among the `earlier` inputs are never taken for weights."""
    samples = [file.path for file in earlier if file.part == "samples"]
    files = [file.absolute() for file in files_of(part, path, samples)]
    for file in files:
        text.checked(str(file), f"The path {file}")
    return [Input(part=part, filename=file.name, path=file) for file in files]


def make_task(kind: Kind, options: Options, inputs: Sequence[Input]) -> Task:
    """Raises a refusal unless the inputs are the ones that this kind of task takes."""
    task = Task(kind=kind, options=options, inputs=list(inputs))
    _check_gate(task)
    if kind == "compare":
        _check_comparison(task)
        return task
    artifacts = len(task.paths("artifact"))
    if not artifacts:
        raise InvalidArtifact("There is no artifact. Send it as the body, or as the form's part `artifact`.")
    if artifacts > 1 and kind != "convert":
        raise InvalidArtifact(f"There are {artifacts} artifacts, and {kind} takes one.")
    if len(task.signatures) < artifacts or (artifacts > 1 and "" in task.signatures):
        names = ", ".join(repr(file.filename) for file in inputs if file.part == "artifact")
        raise InvalidArtifact(f"Each signature is named after its file, so these need distinct names: {names}.")
    if kind == "verify" and len(task.paths("model")) != 1:
        raise InvalidOption("Send the one .tflite to verify as the form's part `model`.")
    if kind != "verify":
        check_tokenizer([file.filename for file in inputs if file.part == "tokenizer"], options.format)
        check_metadata_files(task.metadata_files, options.task)
    return task


def _check_gate(task: Task) -> None:
    baselines = task.paths("baseline")
    if baselines[1:]:
        raise InvalidOption(f"There are {len(baselines)} files for `baseline`. Give one model.")
    if baselines and (need := task.options.inapplicable.get("max_drift")):
        raise InvalidOption(f"`baseline` has no effect without {need}.")
    if not baselines and (needing := task.options.among(BASELINE_OPTIONS)):
        raise InvalidOption(f"`{needing[0]}` has no effect without `baseline`, the model to compare with.")
    if task.options.max_drift is not None and not task.paths("samples"):
        raise InvalidOption("`max_drift` is measured on the samples, and there are none. Give `samples`.")


def _check_comparison(task: Task) -> None:
    if task.paths("artifact") or not task.paths("baseline") or len(task.paths("model")) != 1:
        raise InvalidOption("Send the old .tflite as the form's part `baseline`, and the new one as `model`.")
    if idle := task.options.among([x for x in Options.model_fields if x not in (*GATE_OPTIONS, "backend")]):
        raise InvalidOption(f"`{idle[0]}` has no effect on a comparison, which takes {', '.join(GATE_OPTIONS)}.")


def option_text(name: str, value: Any) -> Any:
    """Converts the tables, lists and paths of Python and of a project file to the text that the option takes."""
    match name, value:
        case "dims" | "roles", Mapping():
            return ",".join(f"{key}={each}" for key, each in value.items()) or None
        case "metadata" | "quantize_recipe", Mapping():
            return json.dumps(dict(value), default=str)
        case "quantize_recipe", Path():
            return read_option(value)
        case "quantize_skip", list() | tuple():
            return ",".join(map(str, value)) or None
    return value


def read_option(path: Path) -> str:
    return option_in(path.read_bytes(), str(path))


def option_in(content: bytes, filename: str) -> str:
    """An option's value from a file. An empty file is refused, since the option would have no effect."""
    if not (value := text.checked(content.decode(errors="surrogateescape"), filename).replace("\r\n", "\n")):
        raise InvalidOption(f"{filename} is empty. Write it again, or leave its option out.")
    return value
