"""Finds the model versions whose events never arrived.

MLflow gives up on a delivery within seconds. And 3.18 caches one workspace's webhooks for all of them, so that for a
minute the events of the others are not sent, or are sent in the wrong workspace's name.
"""

import time

import httpx
import sqlalchemy as sa
import structlog

from jax2tflite.schemas.problem import Refusal
from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.hooks import mlflow_client
from jax2tflite.service.jobs import errands
from jax2tflite.service.jobs.database import Database, bookmarks, sightings
from jax2tflite.service.jobs.errands import Errand
from jax2tflite.service.node import Node

log = structlog.get_logger()

MISSED = "missed"
"""In an errand's details: the version was found by a search, and not delivered."""

# Where MLflow puts what a server without workspaces holds, once they are enabled.
_NO_WORKSPACE = "default"
# The bookmark that never moves, under a name that no workspace can have.
_BEGINNING = ""
# Each search goes over the end of the last, since MLflow's clock is not ours, and it commits out of order.
_OVERLAP_SECONDS = 600
# Longer than an errand is retried.
_SIGHTING_SECONDS = 2 * 24 * 3600


def is_first(database: Database, version: ModelVersion, created_at: float, *, missed: bool) -> bool:
    """A version may be both delivered and found. The way that came first goes on, its retries included."""
    key = {**version.model_dump(), "workspace": version.workspace or _NO_WORKSPACE, "created_at": created_at}
    with database.engine.begin() as transaction:
        database.insert_new(transaction, sightings, **key, missed=missed)
        return transaction.scalar(sa.select(sightings.c.missed).filter_by(**key)) == missed


def search(node: Node, handler: str) -> None:
    """Send the handler an errand for each version that is new since the last search of its workspace."""
    # What was registered before the first worker started is left alone.
    began = _bookmark(node.database, _BEGINNING, time.time())
    for workspace in mlflow_client.workspaces(node.settings):
        try:
            _search_workspace(node, handler, workspace, began)
        except (httpx.HTTPError, Refusal) as error:
            log.warning("registry search failed", workspace=workspace, error=repr(error))


def _search_workspace(node: Node, handler: str, workspace: str | None, began: float) -> None:
    database, name, started = node.database, workspace or _NO_WORKSPACE, time.time()
    since = _bookmark(database, name, began)
    for version, created_at in mlflow_client.versions_since(node.settings, workspace, since):
        errand = Errand(handler=handler, details={**version.model_dump(), MISSED: True})
        with database.engine.begin() as transaction:
            errands.send(database, transaction, f"mlflow/{name}/{version.name}/{version.version}/{created_at}", errand)
    with database.engine.begin() as transaction:
        moved = max(since, started - _OVERLAP_SECONDS)
        transaction.execute(bookmarks.update().filter_by(workspace=name).values(since=moved))
        forgotten = sightings.c.created_at < since - _SIGHTING_SECONDS
        transaction.execute(sightings.delete().filter_by(workspace=name).where(forgotten))


def _bookmark(database: Database, workspace: str, first: float) -> float:
    with database.engine.begin() as transaction:
        database.insert_new(transaction, bookmarks, workspace=workspace, since=first)
        return transaction.execute(sa.select(bookmarks.c.since).filter_by(workspace=workspace)).scalar_one()
