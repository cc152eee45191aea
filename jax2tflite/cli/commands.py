"""`convert`, `inspect`, `verify` and `compare`: run one task, and write its results."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax2tflite.cli import destinations, display
from jax2tflite.cli.destinations import HTML, JUNIT, PRODUCTS, RECIPE
from jax2tflite.execution.dispatch import execute
from jax2tflite.execution.progress import progress
from jax2tflite.execution.settings import Misconfigured, TaskSettings
from jax2tflite.files.outputs import Output, deliver
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.files.tasks import inputs_at, make_task, read_option
from jax2tflite.reports import text
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, ParityFailed
from jax2tflite.schemas.release import ModelComparison
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import COMPARISON, INSPECTION, MODEL, PARTS, REPORT, Input, Outcome, Task


def run(given: argparse.Namespace) -> int:
    with destinations.prepared(given) as outputs:
        settings, options = TaskSettings.load(), _options(given)
        task = make_task(given.command, settings.options(options), _inputs(given))
        if RECIPE in outputs and task.options.quantize == "none":
            raise InvalidOption("--save-recipe has no effect without --quantize.")

        with outputs[MODEL].scratch() if MODEL in outputs else scratch_folder() as folder:
            with progress(quiet=given.quiet) as watch:
                outcome = execute(task, folder, settings, options, server=given.server, watch=watch, is_only_task=True)
            report = deliver_results(task, outcome, folder, outputs)
            _print_result(given, outcome, report, folder)
    return 1 if outcome.problem else 0


def deliver_results(task: Task, outcome: Outcome, folder: Path, outputs: Mapping[str, Output]) -> Report | None:
    """Moves a finished task's results to the user's paths, and returns its report."""
    report = _rendered_report(folder, task, outputs)
    due = [x for x in outputs if (folder / x).exists() and not (outcome.problem and x in PRODUCTS)]
    deliver([(folder / result, outputs[result]) for result in due])
    return report


def _options(given: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in Options.model_fields if (value := getattr(given, name, None)) is not None}
    if isinstance(recipe := options.get("quantize_recipe"), Path):
        try:
            options["quantize_recipe"] = read_option(recipe)
        except (OSError, InvalidOption) as error:
            raise Misconfigured(f"--quantize-recipe takes a JSON object or a file of one: {error}") from None
    return options


def _inputs(given: argparse.Namespace) -> list[Input]:
    inputs: list[Input] = []
    for part in PARTS[given.command]:
        files = [file for path in getattr(given, part) or () for file in inputs_at(part, path, inputs)]
        inputs += dict.fromkeys(files) if part == "weights" else files  # An index may come with its shards.
    return inputs


def _rendered_report(folder: Path, task: Task, wanted: Mapping[str, Output]) -> Report | None:
    """The task's report, if it left one, after writing the requested renderings beside it."""
    if not (folder / REPORT).exists():
        return None
    report = Report.model_validate_json((folder / REPORT).read_bytes())
    if MODEL in wanted and not wanted[MODEL].is_stream:
        name_files(report, task.filenames, wanted[MODEL].path.name)
        (folder / REPORT).write_bytes(report.model_dump_json(indent=2).encode())
    if report.quantization:
        (folder / RECIPE).write_bytes(report.quantization.recipe_json.encode())
    for name in wanted.keys() & {HTML, JUNIT}:
        from jax2tflite.reports import html, junit

        (folder / name).write_bytes((html.report_html if name == HTML else junit.junit_xml)(report).encode())
    return report


def _print_result(given: argparse.Namespace, outcome: Outcome, report: Report | None, folder: Path) -> None:
    if report and not given.quiet:
        print(text.evidence(report), end="", file=sys.stderr)
    answer = next((folder / name for name in (INSPECTION, COMPARISON) if (folder / name).exists()), None)
    if answer and given.json:
        sys.stdout.buffer.write(answer.read_bytes() + b"\n")
    elif answer and given.command == "inspect":
        print(text.inspection(Inspection.model_validate_json(answer.read_bytes())))
    elif answer:
        print(text.comparison(ModelComparison.model_validate_json(answer.read_bytes())))
    sys.stdout.flush()
    if outcome.problem:
        print(display.refusal(outcome.problem, outcome.log_tail), file=sys.stderr)
        if outcome.problem.code == ParityFailed.code:
            print("--report-html FILE gives the details; --parity report accepts the model as it is.", file=sys.stderr)
    elif not answer and not given.quiet:
        print(display.success(outcome, getattr(given, "output", None)), file=sys.stderr)
