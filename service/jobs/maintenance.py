"""Every worker's maintenance loop: it sends heartbeats, takes over from dead workers, and expires jobs."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import sqlalchemy as sa
import structlog
from dbos import DBOS

from jax2tflite.schemas.job import UNFINISHED
from jax2tflite.schemas.problem import NotFound
from jax2tflite.schemas.task import Protections
from jax2tflite.service.jobs.database import TRANSIENT_ERRORS, jobs, runs, workers
from jax2tflite.service.jobs.job_store import age_of, is_id
from jax2tflite.service.jobs.leases import status_of
from jax2tflite.service.node import Node

log = structlog.get_logger()

_HEARTBEATS_PER_TAKEOVER = 10
_BATCH = 500
# No upload takes this long to store, so older files without a run were left by a process that died.
_ORPHAN_SECONDS = 6 * 3600
# Finished workflows deduplicate registry events, so they are kept for as long as an event may be redelivered.
_WORKFLOW_SECONDS = 24 * 3600

PeriodicTasks = Mapping[Callable[[], None], float]
"""Each task with its interval in seconds. A task first runs at the start."""


class MaintenanceLoop:
    def __init__(self, node: Node, worker: str, protections: Protections) -> None:
        self._node, self._worker, self._protections = node, worker, protections
        self._engine = node.database.engine
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        # Each worker's last heartbeat, and for how many of our rounds it has not changed. Rounds and not seconds, since
        # a stall of this process or of the database says nothing about the others. Nor does clock skew matter then.
        self._seen: dict[str, tuple[float, int]] = {}

    def start(self, periodic_tasks: PeriodicTasks) -> None:
        settings = self._node.settings
        self._repeat(self._watch_workers, settings.takeover_seconds / _HEARTBEATS_PER_TAKEOVER)
        self._repeat(self._expire, min(60, settings.retention_seconds / 2))
        self._repeat(self._delete_orphans, 3600)
        self._repeat(self._abort_uploads, 3600)
        for task, seconds in periodic_tasks.items():
            self._repeat(task, seconds)

    def stop(self, deadline: float | None = None) -> None:
        """Deregister, so that others take over this worker's runs at once. Tasks get until the deadline to end."""
        self._stopping.set()
        for thread in self._threads:
            thread.join(deadline and deadline - time.monotonic())
        with contextlib.suppress(*TRANSIENT_ERRORS), self._engine.begin() as transaction:
            transaction.execute(workers.delete().filter_by(id=self._worker))

    def _repeat(self, task: Callable[[], None], seconds: float) -> None:
        def loop() -> None:
            while True:
                try:
                    task()
                except Exception as error:
                    log.warning("a periodic task failed", task=task.__name__, error=str(error).partition("\n")[0])
                if self._stopping.wait(seconds):
                    return

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

    def heartbeat(self) -> None:
        """Call it before DBOS starts, since a worker that holds a run and has no row is considered dead."""
        row = {"id": self._worker, "beat_at": time.time(), "protections": self._protections.model_dump()}
        with self._engine.begin() as transaction:
            if not transaction.execute(workers.update().filter_by(id=self._worker).values(row)).rowcount:
                transaction.execute(workers.insert().values(row))

    def _watch_workers(self) -> None:
        # If this round fails we start over, since no worker can send heartbeats while the database is unavailable.
        seen, self._seen = self._seen, {}
        self.heartbeat()
        # Read the owners before the workers, so that a worker that registers in between is not considered dead.
        owners = {
            workflow.executor_id
            for workflow in self._node.database.queues.list_workflows(
                status="PENDING", load_input=False, load_output=False
            )
        }
        with self._engine.begin() as transaction:
            for worker, beat in transaction.execute(sa.select(workers.c.id, workers.c.beat_at)).all():
                last, missed = seen.get(worker, (None, 0))
                missed = missed + 1 if beat == last else 0
                # The delete finds no row if a heartbeat has arrived since the read.
                removal = workers.delete().filter_by(id=worker, beat_at=beat)
                if missed < _HEARTBEATS_PER_TAKEOVER or not transaction.execute(removal).rowcount:
                    self._seen[worker] = beat, missed
        if dead := [owner for owner in owners if owner and owner not in self._seen]:
            log.warning("taking over", workers=dead, workflows=len(DBOS.recover_workflows(dead)))

    def _expire(self) -> None:
        old = jobs.c.finished_at + jobs.c.retention_seconds < time.time()
        while not self._stopping.is_set():
            with self._engine.connect() as connection:
                expired = connection.scalars(sa.select(jobs.c.id).where(old).limit(_BATCH)).all()
            if not expired:
                return
            for job in expired:
                with contextlib.suppress(NotFound):  # Another worker was quicker.
                    self._node.jobs.delete(job)

    def _delete_orphans(self) -> None:
        self._node.binding.verify()  # Again, since the database or the store may have been replaced meanwhile.
        stored = {run for run in self._node.files.runs() if _is_old(run)}
        with self._engine.connect() as connection:
            orphans = stored.difference(connection.scalars(sa.select(runs.c.id)))
        for run in orphans:
            self._node.files.delete(run)

        queues = self._node.database.queues
        long_ago = datetime.fromtimestamp(time.time() - _WORKFLOW_SECONDS, UTC).isoformat()
        while finished := queues.list_workflows(
            completed_before=long_ago, limit=_BATCH, load_input=False, load_output=False
        ):
            queues.delete_workflows([workflow.workflow_id for workflow in finished])

    def _abort_uploads(self) -> None:
        self._node.binding.verify()
        database = self._node.database
        self._node.files.abort_uploads(lambda run: _is_old(run) and status_of(database, run) not in UNFINISHED)


def _is_old(run: str) -> bool:
    return is_id(run) and age_of(run) > _ORPHAN_SECONDS
