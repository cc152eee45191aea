"""Chat templates, parsed and rendered as Hugging Face's `apply_chat_template` does."""

import datetime
import json
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

NOW = datetime.datetime(2025, 1, 15, 12, tzinfo=datetime.UTC)
"""The time that templates see here, so that a conversion does not depend on its date."""

Message = dict[str, str]


class _GenerationTags(Extension):
    """`{% generation %}` marks the text to train on, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTags]
)
JINJA.filters["tojson"] = _tojson
JINJA.globals.update(raise_exception=_raise_exception, strftime_now=NOW.strftime, tools=None, documents=None)


def conversation(*texts: str, system: str | None = None) -> list[Message]:
    """The texts are the user's and the assistant's in turn."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]
