"""Finds the model versions whose events never arrived.

MLflow gives up on a delivery within seconds. And 3.18 caches one workspace's webhooks for all of them, so that for a
minute the events of the others are not sent, or are sent in the wrong workspace's name.
"""

import time

import sqlalchemy as sa

from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.hooks import mlflow_client
from jax2tflite.service.jobs import outbox
from jax2tflite.service.jobs.database import Database, search_cursors, seen_versions
from jax2tflite.service.jobs.outbox import OutboxTask
from jax2tflite.service.node import Node

MISSED = "missed"
"""In an outbox task's details: the version was found by a search, and not delivered."""

# Where MLflow puts what a server without workspaces holds, once they are enabled.
_NO_WORKSPACE = "default"
# The cursor that records when the first worker started, under a name that no workspace can have.
_BEGINNING = ""
# Each search overlaps the last, since MLflow's clock may differ from ours, and it commits out of order.
_OVERLAP_SECONDS = 600
# How long a seen version is remembered: longer than an outbox task is retried.
_SEEN_SECONDS = 2 * 24 * 3600


def is_first(database: Database, version: ModelVersion, created_at: float, *, missed: bool) -> bool:
    """Whether this route saw the version first. A version may arrive both by an event and by a search."""
    key = {**version.model_dump(), "workspace": version.workspace or _NO_WORKSPACE, "created_at": created_at}
    with database.engine.begin() as transaction:
        database.insert_new(transaction, seen_versions, **key, missed=missed)
        return transaction.scalar(sa.select(seen_versions.c.missed).filter_by(**key)) == missed


def beginning(database: Database) -> float:
    """When the first worker started. Searches ignore the versions that were registered before that."""
    return _cursor(database, _BEGINNING, time.time())


def task_name(version: ModelVersion, created_at: float) -> str:
    return f"mlflow/{version.workspace or _NO_WORKSPACE}/{version.name}/{version.version}/{created_at}"


def search(node: Node, handler: str, workspace: str | None, began: float) -> None:
    """Enqueue a task for each version that is new since the last search of the workspace."""
    database, name, started = node.database, workspace or _NO_WORKSPACE, time.time()
    since = _cursor(database, name, began)
    for version, created_at in mlflow_client.versions_since(node.settings, workspace, since):
        task = OutboxTask(handler=handler, details={**version.model_dump(), MISSED: True})
        with database.engine.begin() as transaction:
            outbox.enqueue(database, transaction, task_name(version, created_at), task)
    with database.engine.begin() as transaction:
        moved = max(since, started - _OVERLAP_SECONDS)
        transaction.execute(search_cursors.update().filter_by(workspace=name).values(since=moved))
        forgotten = seen_versions.c.created_at < since - _SEEN_SECONDS
        transaction.execute(seen_versions.delete().filter_by(workspace=name).where(forgotten))


def _cursor(database: Database, workspace: str, first: float) -> float:
    with database.engine.begin() as transaction:
        database.insert_new(transaction, search_cursors, workspace=workspace, since=first)
        return transaction.execute(sa.select(search_cursors.c.since).filter_by(workspace=workspace)).scalar_one()
