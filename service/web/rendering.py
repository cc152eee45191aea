"""Fills the page's templates, which may include those of the report."""

from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from jax2tflite.reports import html

_STYLE = html.STYLE + (files(__package__) / "static" / "page.css").read_text("utf-8")
PAGE_POLICY = f"{html.content_security_policy(_STYLE)}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"

_templates = html.templates.overlay(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(__package__), jinja2.PackageLoader(html.__package__)])
)


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(page_style=Markup(_STYLE), **values)
