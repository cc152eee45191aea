"""The parts of a report that do not depend on the parity check."""

import importlib
import time
from collections.abc import Callable, Sequence

from jax2tflite.emitter.frontend.artifact.without_jax import JAX_VERSION
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.loading import bound_arguments
from jax2tflite.schemas import VERSION, Options, Report

Progress = Callable[[str], None]


class Stopwatch:
    """A `Progress` that forwards each stage, and times it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._starts: list[tuple[str, float]] = []

    def __call__(self, stage: str) -> None:
        """A stage's name may be followed by a colon and its progress."""
        self._starts.append((stage.partition(":")[0], time.perf_counter()))
        self._progress(stage)

    def seconds(self) -> dict[str, float]:
        ends = [start for _, start in self._starts[1:]] + [time.perf_counter()]
        totals: dict[str, float] = {}
        for (stage, start), end in zip(self._starts, ends):
            totals[stage] = round(totals.get(stage, 0) + end - start, 4)
        return totals


def unchecked(entries: Sequence[Entry], options: Options, *, converted: bool) -> Report:
    versions = {"jax2tflite": VERSION, "jax": JAX_VERSION}
    if converted and options.backend == "tf":
        versions["tensorflow"] = importlib.import_module("tensorflow").__version__
    if exporters := sorted({entry.artifact.jax_version for entry in entries if entry.artifact.jax_version}):
        versions["jax, of the export"] = ", ".join(exporters)
    return Report(
        verdict="off",
        summary="Parity was not checked.",
        backend=options.backend if converted else None,
        functions={entry.name: entry.artifact.function for entry in entries},
        bound={entry.name: bound_arguments(entry) for entry in entries if entry.bound},
        options=options.model_dump(exclude_none=True, exclude=None if converted else {"backend"}),
        versions=versions,
    )
