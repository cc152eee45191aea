"""Ties a task's report or refusal to the user's files. The compiler sees only paths, which a service makes up."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from jax2tflite.files import digests
from jax2tflite.schemas.problem import Problem, Refusal, listed
from jax2tflite.schemas.report import FileRecord, Report
from jax2tflite.schemas.task import MODEL, Input, Task

Names = Mapping[str, Sequence[str]]
"""By part, the names of a request's files, in order."""


class Recorder:
    """Hashes a task's inputs on another core while the task runs."""

    def __init__(self, task: Task) -> None:
        background = ThreadPoolExecutor(1)
        self._inputs = [background.submit(_record, file) for file in task.inputs]
        background.shutdown(wait=False)

    def record(self, report: Report, model: Path | None) -> None:
        """`model` is the one that the task wrote. `name_files` gives it its name."""
        written = [_record(Input(part=MODEL, filename="", path=model))] if model else []
        report.files = written + [each.result() for each in self._inputs]
        report.created_at = datetime.now(UTC).replace(microsecond=0)


def _record(file: Input) -> FileRecord:
    members = [x for x in file.path.rglob("*") if x.is_file()] if file.path.is_dir() else [file.path]
    size, digest = sum(x.stat().st_size for x in members), digests.of_a_checkpoint([file.path])
    return FileRecord(part=file.part, name=file.filename, size=size, sha256=digest)


def problem_of(refusal: Refusal, task: Task) -> Problem:
    """Names the file that the refusal is about, or else all those of the part that it is about."""
    problem = refusal.problem()
    made_up = {x.path.name: x.filename for x in task.inputs if x.filename and not x.path.is_absolute()}
    problem.detail = _replaced(problem.detail, made_up)
    blamed = [x for x in task.inputs if x.path == refusal.file] or [
        x for x in task.inputs if problem.code == f"invalid_{x.part}"
    ]
    problem.files = [x.filename for x in blamed if x.filename]
    if problem.files and refusal.alias and problem.detail.startswith(refusal.alias):
        problem.detail = problem.files[0] + problem.detail.removeprefix(refusal.alias)
    elif problem.files and not _mentions(problem.files).search(problem.detail):
        problem.detail = f"{listed(problem.files, most=3)}: {problem.detail}"
    return problem


def names_by_part(inputs: Sequence[Input]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for file in inputs:
        names.setdefault(file.part, []).append(file.filename)
    return names


def rename_in_report(report: Report, names: Names) -> None:
    """For a request that shares the run of one with the same files under other names."""
    for part, each in names.items():
        for record, name in zip((record for record in report.files if record.part == part), each):
            record.name = name


def rename_in_problem(problem: Problem, former: Names, names: Names) -> None:
    pairs = (pair for part, each in names.items() for pair in zip(former.get(part, ()), each))
    changes = {old: new for old, new in pairs if old}
    problem.detail = _replaced(problem.detail, {old: new or "a file" for old, new in changes.items()})
    problem.files = [changes[name] for name in problem.files if changes.get(name)]


def _replaced(text: str, changes: Mapping[str, str]) -> str:
    return _mentions(list(changes)).sub(lambda found: changes[found[0]], text) if changes else text


def _mentions(names: Sequence[str]) -> re.Pattern[str]:
    """A name with no suffix or number may be an ordinary word, so it counts only at the start of a message."""
    forms = (re.escape(x) if re.search(r"\.|-\d+$", x) else f"^{re.escape(x)}" for x in sorted(names, reverse=True))
    return re.compile(rf"(?<![\w.-])(?:{'|'.join(forms)})(?![\w-])")
