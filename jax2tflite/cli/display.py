"""The command's progress line and closing messages."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from jax2tflite.reports.text import printable
from jax2tflite.schemas.problem import ParityFailed, Problem
from jax2tflite.schemas.task import Outcome, Watcher


@contextlib.contextmanager
def progress(quiet: bool) -> Iterator[Watcher]:
    """Keep one line of a terminal up to date. It starts no thread, since the caller is about to fork."""
    started, width = time.monotonic(), 0

    def show(text: str) -> None:
        nonlocal width
        if not quiet and sys.stderr.isatty():
            # Erased with spaces, since a legacy Windows console prints escape sequences as they are.
            print(f"\r{' ' * width}\r{(line := printable(text))}", end="", file=sys.stderr, flush=True)
            width = len(line)

    try:
        yield lambda stage: show(f"{time.monotonic() - started:5.1f} s  {stage or 'starting'}")
    finally:
        show("")


def success(outcome: Outcome, output: Path | None) -> str:
    written = f"Wrote {output} ({output.stat().st_size:,} bytes).\n" if output and output.is_file() else ""
    return printable(f"{written}Parity: {outcome.verdict}. {outcome.summary}")


def refusal(problem: Problem, log_tail: str) -> str:
    lines = [*log_tail.splitlines(), f"jax2tflite: {problem.code}: {problem.detail}"]
    if problem.code == ParityFailed.code:
        lines.append("--report-html FILE gives the details; --parity report accepts the model as it is.")
    return printable("\n".join(lines))
