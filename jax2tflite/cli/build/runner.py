"""Builds the chosen variants in turn. One that fails does not stop the others."""

import argparse
import dataclasses
import fnmatch
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax2tflite.cli import commands, display
from jax2tflite.cli.build.plans import Planner
from jax2tflite.cli.build.state import STATE, State
from jax2tflite.execution import dispatch
from jax2tflite.execution.progress import progress
from jax2tflite.execution.settings import Misconfigured, TaskSettings
from jax2tflite.files.outputs import Output, write_text
from jax2tflite.files.project import MOST_BYTES, Project
from jax2tflite.reports import summary
from jax2tflite.reports.text import printable
from jax2tflite.schemas.build import VariantResult
from jax2tflite.schemas.problem import InvalidOption, Refusal, listed
from jax2tflite.schemas.project import PROJECT_FILE, Variant
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import MODEL, Task

MARKDOWN, JUNIT = "summary.md", "junit.xml"


def run(given: argparse.Namespace) -> int:
    file = given.file / PROJECT_FILE if given.file.is_dir() else given.file
    if not file.is_file():
        raise Misconfigured(f"There is no {file}. Write one that lists the models, or name it with --file.")
    folder = given.output or file.parent / "build"
    for name in (MARKDOWN, JUNIT):  # An interrupted build must not leave an earlier pass.
        Output(folder / name).check()
        Output(folder / name).remove()
    try:
        with file.open("rb") as content:
            planner = Planner(
                Project(content.read(MOST_BYTES + 1), str(file)), file.parent, folder, TaskSettings.load()
            )
        variants = [_with_baseline(variant, given) for variant in planner.project.variants]
        own_files = [file, *(folder / name for name in (MARKDOWN, JUNIT, STATE))]
        planner.check_outputs(variants, own_files)
        chosen = _chosen(variants, given.variant)
        builder = _Builder(planner, given)
    except Refusal as refusal:
        _write_summary([VariantResult(name=PROJECT_FILE, file=str(file), problem=refusal.problem())], folder)
        if isinstance(refusal, InvalidOption):
            raise Misconfigured(printable(str(refusal))) from None
        raise

    results = list(map(builder.result, chosen))
    builder.state.save()
    _write_summary(results, folder)
    if not given.quiet:
        print(f"{summary.plain(results)}\n{summary.headline(results)}. See {folder / MARKDOWN}.", file=sys.stderr)
    return int(any(result.problem for result in results))


def _write_summary(results: Sequence[VariantResult], folder: Path) -> None:
    write_text({folder / MARKDOWN: summary.markdown(results), folder / JUNIT: summary.junit_xml(results)})


def _with_baseline(variant: Variant, given: argparse.Namespace) -> Variant:
    if given.no_baseline:
        return variant.without_baseline()
    if not given.baseline or not variant.takes_baseline:
        return variant
    keys = {name: key for name, key in variant.keys.items() if name != "baseline"}
    return dataclasses.replace(
        variant, files={**variant.files, "baseline": [str(given.baseline.absolute())]}, keys=keys
    )


def _chosen(variants: Sequence[Variant], patterns: Sequence[str]) -> list[Variant]:
    def matching(pattern: str) -> list[str]:
        names = [x.name for x in variants if any(fnmatch.fnmatchcase(x.name, pattern + end) for end in ("", "/*"))]
        if not names:
            raise InvalidOption(f"There is no variant {pattern!r}. There are {listed([x.name for x in variants])}.")
        return names

    names = {name for pattern in patterns or ["*"] for name in matching(pattern)}
    return [variant for variant in variants if variant.name in names]


class _Builder:
    def __init__(self, planner: Planner, given: argparse.Namespace) -> None:
        self._planner, self._given = planner, given
        self.state = State(planner.folder)
        with progress(quiet=given.quiet) as watch:
            self._converter = dispatch.converter_release(given.server, watch)

    def result(self, variant: Variant) -> VariantResult:
        outputs = self._planner.outputs(variant)
        result = VariantResult(name=variant.name, file=outputs[MODEL].path.as_posix())
        log_tail = ""
        try:
            task, options = self._planner.task(variant)
            key = self.state.key(task, outputs, sorted(options), self._converter)
        except (Refusal, OSError) as error:
            self._clear(variant, outputs)
            result.problem = (error if isinstance(error, Refusal) else InvalidOption(str(error))).problem()
        else:
            if not self._given.force and (unchanged := self.state.unchanged(variant.name, key, outputs)):
                return unchanged.model_copy(update={"file": result.file})
            self._clear(variant, outputs)
            log_tail = self._convert(task, options, outputs, result)
        if result.problem:
            print(display.refusal(result.problem, log_tail, variant.name), file=sys.stderr)
        else:
            self.state.remember(key, outputs, result)
        return result

    def _clear(self, variant: Variant, outputs: Mapping[str, Output]) -> None:
        """Nothing may show an earlier pass. The model itself stays until a new one has passed."""
        self.state.forget(variant.name)
        for name in outputs.keys() - {MODEL}:
            outputs[name].remove()

    def _convert(
        self, task: Task, options: dict[str, Any], outputs: Mapping[str, Output], result: VariantResult
    ) -> str:
        """Fills in the result, and returns the end of the log if the converter crashed."""
        started, settings = time.monotonic(), self._planner.settings
        try:
            for output in outputs.values():
                output.check()
            with outputs[MODEL].scratch() as folder:
                with progress(result.name, quiet=self._given.quiet) as watch:
                    outcome = dispatch.execute(task, folder, settings, options, server=self._given.server, watch=watch)
                size = (folder / MODEL).stat().st_size if outcome.verdict else None
                report = commands.deliver_results(task, outcome, folder, outputs)
        except Refusal as refusal:
            result.problem = refusal.problem()
            return ""
        result.problem, result.size, result.seconds = outcome.problem, size, time.monotonic() - started
        if report:
            _copy_figures(report, result)
        if self._given.no_baseline:
            result.notes.append("It was built with --no-baseline, and so compared with nothing.")
        return outcome.log_tail


def _copy_figures(report: Report, result: VariantResult) -> None:
    result.verdict, result.summary, result.notes = report.verdict, report.summary, report.notes
    result.model, result.gate, result.baseline = report.model, report.gate, report.baseline
    result.size = report.model.size if report.model else result.size
    result.latency_ms = next(iter(report.deployment.latency_ms.values()), None) if report.deployment else None
