"""A report as HTML. Every value is escaped, and a page may run no script or style but its own."""

import base64
import hashlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from jax2tflite.reports import changes, plots
from jax2tflite.reports.snippets import LANGUAGES
from jax2tflite.schemas.formats import FORMATS, download_name
from jax2tflite.schemas.report import Check, Report

STYLE = (files(__package__) / "templates" / "style.css").read_text("utf-8")


def content_security_policy(style: str) -> str:
    """Allows this one inline style sheet and `data:` images, and nothing else."""
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return f"default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; style-src 'sha256-{digest}'"


REPORT_POLICY = content_security_policy(STYLE)


def _number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.3g}"


def _moment(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%d at %H:%M UTC")


def _prose(text: str) -> Markup:
    """What is between backticks becomes code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def _by_sample(checks: Iterable[Check]) -> list[list[Check]]:
    """Group the checks by sample. Samples that fail the verdict come first, since there may be a thousand."""
    rows: dict[object, list[Check]] = {}
    for check in checks:
        rows.setdefault(check.key, []).append(check)
    return sorted(rows.values(), key=lambda row: not any(check.failed and check.decisive for check in row))


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(number=_number, moment=_moment, prose=_prose, by_sample=_by_sample)
templates.globals.update(
    style=Markup(STYLE),
    plots=plots,
    comparison_rows=changes.rows,
    languages=LANGUAGES,
    formats=FORMATS,
    download_name=download_name,
)


def report_html(report: Report) -> str:
    """One file that needs no other, to keep or to send on."""
    return templates.get_template("report.html").render(report=report, policy=REPORT_POLICY)
