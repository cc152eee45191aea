"""`convert`, `inspect` and `verify`: one task, done here or by a server, and its results put in place."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import FAILING_INPUTS, INSPECTION, MODEL, PARTS, REPORT, Input, Outcome, Task
from jax2tflite.service.cli import display
from jax2tflite.service.sandbox import child, supervisor
from jax2tflite.service.settings import TaskSettings

_HTML, _JUNIT, _RECIPE = "report.html", "junit.xml", "recipe.json"
# The flag that says where each result goes.
_DESTINATIONS = {
    MODEL: "output",
    REPORT: "report",
    _HTML: "report_html",
    _JUNIT: "junit_xml",
    _RECIPE: "save_recipe",
    FAILING_INPUTS: "failing_inputs",
}


def perform(given: argparse.Namespace, settings: TaskSettings) -> int:
    options = {name: value for name in Options.model_fields if (value := getattr(given, name)) is not None}
    task = Task.of(given.command, settings.options(options), list(_inputs(given)))
    destinations = {name: path for name, flag in _DESTINATIONS.items() if (path := getattr(given, flag, None))}
    if _RECIPE in destinations and task.options.quantize == "none":
        raise InvalidOption("--save-recipe has no effect without --quantize.")
    for path in destinations.values():
        _prepare(path, task)

    with _folder_near(destinations.get(MODEL)) as folder:
        with display.progress(given.quiet) as watch:
            if given.server:
                from jax2tflite.service.cli import remote

                # The server's default back end holds, unless one is set here.
                chosen = {**settings.model_dump(include={"backend"}, exclude_unset=True), **options}
                outcome = remote.run(task, chosen, folder, given.server, watch)
            else:
                outcome = supervisor.run(task, folder, settings, child.start, watch)
        report = _rendered_report(folder, task, destinations)
        for name, path in destinations.items():
            if (folder / name).exists() and not (name == MODEL and outcome.problem):
                _deliver(folder / name, path)
        _conclude(given, outcome, report, folder)
    return 1 if outcome.problem else 0


def _inputs(given: argparse.Namespace) -> Iterator[Input]:
    for part in PARTS[given.command]:
        for path in getattr(given, part) or ():
            yield from Input.at(part, path)


def _prepare(destination: Path, task: Task) -> None:
    """Find out now, and not after the work, that a result could not be written."""
    if destination.is_dir():
        raise InvalidOption(f"{destination} is a folder. Name the file to write.")
    if destination.exists() and any(destination.samefile(file.path) for file in task.inputs):
        raise InvalidOption(f"{destination} is one of the inputs. Name another file to write.")
    destination.parent.mkdir(parents=True, exist_ok=True)


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def _folder_near(destination: Path | None) -> Iterator[Path]:
    """A temporary folder from which a file reaches `destination` by a rename."""
    parent = None if destination is None or _is_stream(destination) else destination.resolve().parent
    with tempfile.TemporaryDirectory(prefix=".jax2tflite-", dir=parent) as folder:
        yield Path(folder)


def _deliver(result: Path, destination: Path) -> None:
    """Replace `destination` in one step, so that nothing ever reads half of it."""
    if _is_stream(destination):
        with result.open("rb") as source, destination.open("wb") as stream:
            shutil.copyfileobj(source, stream)
        return
    with _folder_near(destination) as folder:
        os.replace(shutil.move(result, folder), destination.resolve())


def _rendered_report(folder: Path, task: Task, wanted: Mapping[str, Path]) -> Report | None:
    """The task's report, if it left one, with the forms of it that are wanted written beside it."""
    if not (folder / REPORT).exists():
        return None
    report = Report.model_validate_json((folder / REPORT).read_bytes())
    if MODEL in wanted and not _is_stream(wanted[MODEL]):
        report.name_files(task.filenames, wanted[MODEL].name)
        (folder / REPORT).write_text(report.model_dump_json(indent=2), "utf-8")
    if report.quantization:
        (folder / _RECIPE).write_text(report.quantization.recipe_json, "utf-8")
    for name in wanted.keys() & {_HTML, _JUNIT}:
        from jax2tflite.service import web

        (folder / name).write_text((web.report_html if name == _HTML else web.junit_xml)(report), "utf-8")
    return report


def _conclude(given: argparse.Namespace, outcome: Outcome, report: Report | None, folder: Path) -> None:
    if report and not given.quiet:
        print(display.evidence(report), end="", file=sys.stderr)
    if outcome.problem:
        print(display.refusal(outcome.problem, outcome.last_words), file=sys.stderr)
    elif given.command == "inspect":
        document = (folder / INSPECTION).read_text()
        print(document if given.json else display.inspection(Inspection.model_validate_json(document)))
    elif not given.quiet:
        print(display.success(outcome, getattr(given, "output", None)), file=sys.stderr)
