"""A report as a script prints it and a notebook shows it."""

import html
from typing import Any

from jax2tflite.reports.html import report_html
from jax2tflite.reports.text import comparison, evidence
from jax2tflite.schemas import report
from jax2tflite.schemas.problem import GateFailed, ParityFailed
from jax2tflite.schemas.release import ModelComparison


class Report(report.Report):
    def __str__(self) -> str:
        return f"{evidence(self)}Parity: {self.verdict}. {self.summary}"

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {self.summary}>"

    def to_html(self) -> str:
        """One page that needs no other file."""
        return report_html(self)

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's style from the notebook's, and the notebook's from it."""
        style = "width: 100%; height: 36rem; border: 0; resize: vertical"
        return f'<iframe title="Parity report" sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


class Comparison(ModelComparison):
    def __str__(self) -> str:
        return comparison(self)

    def __repr__(self) -> str:
        return f"<Comparison: {self.summary}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


class GateError(GateFailed):
    """A budget is broken, or the signature differs from the baseline's."""

    def __init__(self, report: Report | Comparison) -> None:
        super().__init__(report)
        self.report = report
        """Its `gate` has each budget."""

    def __str__(self) -> str:
        return "\n".join(check.message for check in self.report.gate if not check.passed)


class ParityError(ParityFailed):
    """Parity is enforced, and the verdict is not `pass`."""

    def __init__(self, report: Report, failing_inputs: dict[str, Any] | None) -> None:
        super().__init__(report, failing_inputs)
        self.report = report
        self.failing_inputs = failing_inputs
        """By name, fit to be given as `samples`."""

    def __str__(self) -> str:
        remedy = 'This error\'s `report` has the details; parity="report" accepts the model as it is.'
        return f"{self.report.summary}\n{evidence(self.report)}{remedy}"
