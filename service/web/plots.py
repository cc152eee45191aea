"""Where the marks of the report's two plots go. The templates draw them, as SVG."""

import math
from typing import NamedTuple

from jax2tflite.schemas.report import Comparison, Report

LEAST, GREATEST = -9, 0
"""Errors are plotted between these powers of ten. One of 0 lies on the lower edge."""
MOST_ROWS = 16


class Dot(NamedTuple):
    at: float
    passed: bool
    label: str


class Row(NamedTuple):
    name: str
    tolerance: float
    dots: list[Dot]


def fraction(error: float) -> float:
    """How far along the logarithmic axis an error lies, from 0 to 1."""
    power = math.log10(error) if error > 0 else LEAST
    return round((min(max(power, LEAST), GREATEST) - LEAST) / (GREATEST - LEAST), 4)


def ticks() -> list[tuple[float, str]]:
    labels = {LEAST: "0", GREATEST: "1"}
    return [(fraction(10.0**power), labels.get(power, f"1e{power}")) for power in range(LEAST, GREATEST + 1)]


def output_rows(report: Report) -> list[Row]:
    """A row for each of the worst outputs, with a dot for each check that counts."""
    rows = []
    for worst_check, worst in report.worst_outputs()[:MOST_ROWS]:
        checks = (check for check in report.checks if check.decisive and check.signature == worst_check.signature)
        dots = [
            Dot(fraction(_error(output)), output.passed, f"{check.sample} on {check.runtime}: {_error(output):.3g}")
            for check in checks
            for output in check.outputs
            if output.name == worst.name
        ]
        rows.append(Row(report.label(worst_check, worst), fraction(worst.rtol), dots))
    return rows


def _error(output: Comparison) -> float:
    return float(not output.passed) if output.passing_rtol is None else output.passing_rtol
