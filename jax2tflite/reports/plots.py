"""Where the marks of the report's plots go. The templates draw them, as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax2tflite.schemas.devices import Candidate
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


def percent(error: float) -> float:
    """How far along the logarithmic axis an error lies."""
    power = math.log10(error) if error > 0 else LEAST
    return round(100 * (min(max(power, LEAST), GREATEST) - LEAST) / (GREATEST - LEAST), 2)


def ticks() -> list[tuple[float, str]]:
    """Every third has a label, so that they fit a phone."""
    labels = {LEAST: "0", GREATEST: "1", **{power: f"1e{power}" for power in range(LEAST + 3, GREATEST, 3)}}
    return [(percent(10.0**power), labels.get(power, "")) for power in range(LEAST, GREATEST + 1)]


def output_rows(report: Report) -> list[Row]:
    """A row for each of the worst outputs, with a dot for each check that counts."""
    rows = []
    for worst_check, worst in report.worst_outputs()[:MOST_ROWS]:
        row = worst_check.signature, worst_check.origin == "probe"
        checks = (x for x in report.checks if x.is_measured and (x.signature, x.origin == "probe") == row)
        dots = [
            Dot(percent(error := _error(output)), output.passed, f"{check.sample} on {check.runtime}: {error:.3g}")
            for check in checks
            for output in check.outputs
            if output.name == worst.name
        ]
        rows.append(Row(report.label(worst_check, worst), percent(_allowed(worst)), dots))
    return rows


class Spot(NamedTuple):
    across: float
    up: float
    candidate: Candidate


class Tradeoff(NamedTuple):
    measure: str
    spots: list[Spot]
    sizes: tuple[int, int]
    losses: tuple[float, float]
    """Each pair is the ends of an axis."""


def tradeoff(tried: Sequence[Candidate], by_divergence: bool) -> Tradeoff:
    """The models that `quantize=auto` tried: size across, and loss up a logarithmic axis."""
    if by_divergence and all(each.kl is not None for each in tried):
        measure, losses = "KL divergence", [each.kl or 0 for each in tried]
    elif all(each.snr is not None for each in tried):
        measure, losses = "noise as a share of the signal", [_noise(each.snr or 0) for each in tried]
    else:
        measure, losses = "share of results that differ", [1 - (each.top1 or 0) for each in tried]
    sizes, heights = [each.size for each in tried], [math.log(max(loss, 1e-6)) for loss in losses]

    def along(x: float, every: Sequence[float]) -> float:
        return round(100 * (x - min(every)) / (max(every) - min(every) or 1), 2)

    spots = [Spot(along(each.size, sizes), along(height, heights), each) for each, height in zip(tried, heights)]
    return Tradeoff(measure, spots, (min(sizes), max(sizes)), (min(losses), max(losses)))


def _error(output: Comparison) -> float:
    """Relative to the output's size, in the measure that it is judged by."""
    if output.snr is not None:
        return _noise(output.snr)
    if output.top1 is not None:
        return 1 - output.top1
    if output.passing_rtol is not None:
        return output.passing_rtol
    return float(not output.passed or output.max_abs_error not in (0, None))


def _allowed(output: Comparison) -> float:
    if output.min_snr is not None:
        return _noise(output.min_snr)
    return output.rtol if output.min_top1 is None else 1 - output.min_top1


def _noise(snr: float) -> float:
    return 10 ** (-snr / 20)
