"""A task for a child process, and its outcome. Both are stored, so fields are only ever added."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel, Field

from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import Problem, Refusal

Kind = Literal["convert", "inspect", "verify", "compare"]

# The files that a task may leave.
MODEL = "model"
REPORT = "report.json"
INSPECTION = "inspection.json"
FAILING_INPUTS = "failing_inputs.npz"
COMPARISON = "comparison.json"
RESULTS = (MODEL, REPORT, INSPECTION, COMPARISON, FAILING_INPUTS)

# The files that go into the metadata for a MediaPipe task.
METADATA_PARTS = ("class_names", "vocabulary")

# The files that each kind of task takes, by the name of their part in a form.
PARTS: dict[Kind, tuple[str, ...]] = {
    "convert": ("artifact", "samples", "weights", "tokenizer", *METADATA_PARTS, "baseline"),
    "inspect": ("artifact", "samples", "weights", "tokenizer", *METADATA_PARTS),
    "verify": ("artifact", "model", "samples", "weights", "baseline"),
    "compare": ("baseline", "model", "samples"),
}


class Input(BaseModel, frozen=True):
    part: str
    filename: str
    """What the user called the file. Never used as a path."""
    path: Path
    """Absolute, or within the task's folder. It is a file, unless it is a local Orbax checkpoint's folder."""

    @property
    def stem(self) -> str:
        return PurePosixPath(self.filename).stem


class Task(BaseModel, frozen=True):
    kind: Kind
    options: Options
    inputs: list[Input]

    def paths(self, part: str) -> list[Path]:
        return [file.path for file in self.inputs if file.part == part]

    @property
    def signatures(self) -> Mapping[str, Path]:
        return {file.stem: file.path for file in self.inputs if file.part == "artifact"}

    @property
    def tokenizer(self) -> Mapping[str, Path]:
        return {file.filename: file.path for file in self.inputs if file.part == "tokenizer"}

    @property
    def metadata_files(self) -> Mapping[str, list[Path]]:
        return {part: self.paths(part) for part in METADATA_PARTS}

    @property
    def filenames(self) -> list[str]:
        """What the task is about: its artifacts, or the old and the new model of a comparison."""
        parts = ("baseline", "model") if self.kind == "compare" else ("artifact",)
        return [file.filename for part in parts for file in self.inputs if file.part == part and file.filename]


class Outcome(BaseModel):
    problem: Problem | None = None
    verdict: str | None = None
    summary: str | None = None
    repeatable: bool = False
    """Whether the request alone decided this outcome, so that it may be cached."""
    log_tail: str = Field("", exclude=True)
    """The end of a failed child's output. It is for the operator, and is never stored or sent."""

    @classmethod
    def refusing(cls, refusal: Refusal, *, repeatable: bool = False) -> Outcome:
        return cls(problem=refusal.problem(), repeatable=repeatable)


class Protections(BaseModel):
    """What confines a job's process, beyond its clean environment and its limits of time and memory."""

    files: bool = Field(description="It can open only its job's files and the installed software (Landlock).")
    network: bool = Field(description="It cannot open a socket (seccomp).")
    signals: bool = Field(description="It cannot signal processes outside its job (Landlock).")


Watcher = Callable[[str | None], None]
"""Called with a running task's stage several times a second. It may raise to cancel the task."""
