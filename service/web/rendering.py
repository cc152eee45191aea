"""Fills the templates. Every value is escaped, and a page may run no script or style but its own."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from jax2tflite.schemas.report import Report
from jax2tflite.service.web import plots

_STYLE, _SCRIPT = ((files(__package__) / "static" / name).read_text("utf-8") for name in ("style.css", "page.js"))


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


REPORT_POLICY = f"default-src 'none'; style-src {_digest(_STYLE)}; img-src data:; base-uri 'none'; form-action 'none'"
PAGE_POLICY = f"{REPORT_POLICY}; script-src {_digest(_SCRIPT)}; connect-src 'self'; frame-ancestors 'none'"


def _number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.3g}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["number"] = _number
_templates.globals.update(style=Markup(_STYLE), script=Markup(_SCRIPT), plots=plots)


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(**values)


def report_html(report: Report) -> str:
    """One file that needs no other, to keep or to send on."""
    return render("report.html", report=report, policy=REPORT_POLICY)
