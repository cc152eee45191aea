"""Logging, for this package and its libraries: a JSON object per line, or columns on a terminal."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

from jax2tflite.schemas.redaction import redact


def configure() -> None:
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        _redact_urls,
    ]
    renderer = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=common))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("jax2tflite").setLevel(logging.INFO)
    logging.getLogger("dbos").addHandler(logging.NullHandler())  # With no handler, it would add one of its own.
    structlog.configure(
        processors=[*common, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )


def _redact_urls(_logger: object, _level: str, event: EventDict) -> EventDict:
    """Libraries quote whole URLs in their errors."""
    return {name: redact(value) if isinstance(value, str) else value for name, value in event.items()}
