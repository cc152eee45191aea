"""Calls to other systems. A retry is a workflow of its own, enqueued with a delay, so nothing sleeps in a worker."""

from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
import structlog
from pydantic import BaseModel, Field

from jax2tflite.service import metrics
from jax2tflite.service.jobs.database import ERRANDS, Database

log = structlog.get_logger()

# The pauses between tries, in seconds: about a day in all.
_PAUSES = (1, 5, 30, 120, 600, 1800, 3600, 7200, 14400, 28800, 28800)


class Errand(BaseModel, frozen=True):
    handler: str
    details: dict[str, Any]
    job: str | None = None
    """The job whose end set this off."""
    last_try: bool = Field(False, exclude=True)


Handler = Callable[[Errand], None]
"""Raises to be tried again. It may run more than once."""


def send(database: Database, transaction: sa.Connection, name: str, errand: Errand, tries: int = 0) -> None:
    """Have a worker run the errand. A second one of the same name is ignored."""
    delay = _PAUSES[tries - 1] if tries else 0
    database.enqueue(transaction, ERRANDS, f"{name}/{tries}", name, errand.model_dump(), tries, delay=delay)


def attempt(database: Database, handlers: Mapping[str, Handler], name: str, errand: Errand, tries: int) -> None:
    last_try = tries >= len(_PAUSES)
    try:
        handlers[errand.handler](errand.model_copy(update={"last_try": last_try}))
        result = "done"
    except Exception as error:
        result = "abandoned" if last_try else "retried"
        log.warning(f"errand {result}", errand=name, job=errand.job, error=repr(error))
        if result == "retried":
            with database.engine.begin() as transaction:
                send(database, transaction, name, errand, tries + 1)
    metrics.errands.labels(errand.handler, result).inc()
