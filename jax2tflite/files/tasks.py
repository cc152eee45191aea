"""Builds and validates a task from the user's files."""

from collections.abc import Sequence
from pathlib import Path

from jax2tflite.files.folders import check_tokenizer, files_of
from jax2tflite.schemas import text
from jax2tflite.schemas.options import Options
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
    if kind == "convert":
        check_tokenizer([file.filename for file in inputs if file.part == "tokenizer"], options.format)
    return task


def read_option(path: Path) -> str:
    """An option's value from a file. An empty file is refused, since the option would have no effect."""
    if not (value := text.checked(path.read_text("utf-8", "surrogateescape"), str(path))):
        raise InvalidOption(f"{path} is empty. Write it again, or leave its option out.")
    return value
