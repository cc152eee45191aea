"""Where the command's results go, and what is left there when a run fails."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax2tflite.files.folders import files_of
from jax2tflite.files.outputs import Output
from jax2tflite.files.roles import role_of
from jax2tflite.schemas.problem import InvalidOption, Refusal
from jax2tflite.schemas.task import FAILING_INPUTS, MODEL, PARTS, REPORT

HTML, JUNIT, RECIPE = "report.html", "junit.xml", "recipe.json"
REPORTS = (REPORT, HTML, JUNIT)
PRODUCTS = (RECIPE, MODEL)
"""Written only by a run that succeeds."""
# The flag that says where each result goes, in the order in which they are written.
_FLAGS = {
    FAILING_INPUTS: "--failing-inputs",
    REPORT: "--report",
    HTML: "--report-html",
    JUNIT: "--junit-xml",
    RECIPE: "--save-recipe",
    MODEL: "--output",
}


@contextlib.contextmanager
def prepared(given: argparse.Namespace) -> Iterator[dict[str, Output]]:
    """Validate the outputs, and yield them by result name. Old reports are removed first, so none is left stale."""
    paths = {name: getattr(given, flag[2:].replace("-", "_"), None) for name, flag in _FLAGS.items()}
    outputs = {name: Output(path) for name, path in paths.items() if path}
    conflicts = dict(_conflicts(outputs, given))
    reports = [output for name, output in outputs.items() if name in REPORTS and name not in conflicts]
    try:
        for report in reports:
            report.remove()
        for output in outputs.values():
            output.check()
        if conflicts:
            raise InvalidOption(next(iter(conflicts.values())))
        yield outputs
    except BaseException:
        for report in reports:
            with contextlib.suppress(OSError):
                report.remove()
        raise


def _conflicts(outputs: Mapping[str, Output], given: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Each result whose path is also an input or another result, with the error message."""
    named = [(part, path) for part in PARTS[given.command] for path in getattr(given, part) or ()]
    inputs = [file for part, path in named for file in _files_read(part, path, getattr(given, "samples", None) or [])]
    recipe = [given.quantize_recipe] if isinstance(getattr(given, "quantize_recipe", None), Path) else []
    for name, output in outputs.items():
        # A recipe may be refined in place.
        if any(map(output.is_within, inputs if name == RECIPE else inputs + recipe)):
            yield name, f"{output.path} is one of the inputs. Name another file to write."
        for other_name, other in outputs.items():
            if other is not output and _overlap(output, other):
                both = f"{_FLAGS[name]} {output.path} and {_FLAGS[other_name]} {other.path}"
                yield name, f"{both} would overwrite each other. Give each a file of its own."


def _overlap(first: Output, second: Output) -> bool:
    if first.is_stream and second.is_stream:  # On a terminal, /dev/stdout and /dev/stderr are one device.
        return first.path == second.path != Path(os.devnull)
    return first.is_at(second.path) or any(
        inner.is_within(outer.path) and not outer.target.is_dir() for inner, outer in ((first, second), (second, first))
    )


def _files_read(part: str, path: Path, samples: list[Path]) -> list[Path]:
    """The files that an input may stand for, even if it is about to be refused. Results may go beside them."""
    try:
        files, kept = files_of(part, path, samples), {"weights"}  # an index too
    except Refusal:
        files, kept = [], {"weights", "ambiguous", "samples", "unsupported"}
    return files + ([x for x in path.iterdir() if role_of(x, list) in kept] if path.is_dir() else [path])
