"""The command's closing messages."""

from pathlib import Path

from jax2tflite.reports.text import failure, printable
from jax2tflite.schemas.problem import Problem
from jax2tflite.schemas.task import Outcome

_LOG_LINES = 12


def success(outcome: Outcome, output: Path | None) -> str:
    written = f"Wrote {output} ({output.stat().st_size:,} bytes).\n" if output and output.is_file() else ""
    return printable(f"{written}Parity: {outcome.verdict}. {outcome.summary}")


def refusal(problem: Problem, log_tail: str, label: str = "jax2tflite") -> str:
    return printable("\n".join([*log_tail.splitlines()[-_LOG_LINES:], f"{label}: {failure(problem)}"]))
