"""Fills the templates. Every value is escaped, and a page may run no script or style but its own."""

import base64
import hashlib
import re
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from jax2tflite.schemas.calls import LANGUAGES
from jax2tflite.schemas.formats import FORMATS, download_name
from jax2tflite.schemas.report import Check, Report
from jax2tflite.service.web import plots

_STYLE, _PAGE_STYLE = ((files(__package__) / "static" / name).read_text("utf-8") for name in ("style.css", "page.css"))
_PAGE_STYLE = _STYLE + _PAGE_STYLE


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_POLICY = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'"
REPORT_POLICY = f"{_POLICY}; style-src {_digest(_STYLE)}"
PAGE_POLICY = (
    f"{_POLICY}; style-src {_digest(_PAGE_STYLE)}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
)


def _number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.3g}"


def _prose(text: str) -> Markup:
    """What is between backticks becomes code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def _by_sample(checks: Iterable[Check]) -> list[list[Check]]:
    """Those that fail the verdict come first, as there may be a thousand."""
    rows: dict[object, list[Check]] = {}
    for check in checks:
        rows.setdefault(check.key, []).append(check)
    return sorted(rows.values(), key=lambda row: not any(check.failed and check.decisive for check in row))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=_number, prose=_prose, by_sample=_by_sample)
_templates.globals.update(
    style=Markup(_STYLE),
    page_style=Markup(_PAGE_STYLE),
    plots=plots,
    languages=LANGUAGES,
    formats=FORMATS,
    download_name=download_name,
)


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(**values)


def report_html(report: Report) -> str:
    """One file that needs no other, to keep or to send on."""
    return render("report.html", report=report, policy=REPORT_POLICY)
