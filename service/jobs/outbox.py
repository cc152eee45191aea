"""The transactional outbox, for calls to other systems. Stored names, logs and metrics call a task an "errand".

A retry is a workflow of its own, enqueued with a delay, so no worker sleeps.
"""

from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
import structlog
from pydantic import BaseModel, Field

from jax2tflite.service import metrics
from jax2tflite.service.jobs.database import OUTBOX, Database

log = structlog.get_logger()

# The delays between attempts, in seconds: about a day in all.
_RETRY_DELAYS = (1, 5, 30, 120, 600, 1800, 3600, 7200, 14400, 28800, 28800)


class OutboxTask(BaseModel, frozen=True):
    handler: str
    details: dict[str, Any]
    job: str | None = None
    """The job whose end enqueued this task."""
    last_try: bool = Field(False, exclude=True)


Handler = Callable[[OutboxTask], None]
"""A handler that raises is retried, so it must be idempotent."""


def enqueue(database: Database, transaction: sa.Connection, name: str, task: OutboxTask, tries: int = 0) -> None:
    """Enqueue a task when the transaction commits. A second task of the same name is ignored."""
    delay = _RETRY_DELAYS[tries - 1] if tries else 0
    database.enqueue(transaction, OUTBOX, f"{name}/{tries}", name, task.model_dump(), tries, delay=delay)


def attempt(database: Database, handlers: Mapping[str, Handler], name: str, task: OutboxTask, tries: int) -> None:
    last_try = tries >= len(_RETRY_DELAYS)
    try:
        handlers[task.handler](task.model_copy(update={"last_try": last_try}))
        result = "done"
    except Exception as error:
        result = "abandoned" if last_try else "retried"
        log.warning(f"errand {result}", errand=name, job=task.job, error=repr(error))
        if result == "retried":
            with database.engine.begin() as transaction:
                enqueue(database, transaction, name, task, tries + 1)
    metrics.outbox_attempts.labels(task.handler, result).inc()
