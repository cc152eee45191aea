"""The DBOS application. DBOS is a singleton, so a process has one worker."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer

from jax2tflite.execution import launchers
from jax2tflite.service.jobs import outbox
from jax2tflite.service.jobs.database import APPLICATION, OUTBOX, RUNS, STORE_VERSION
from jax2tflite.service.jobs.job_store import new_id
from jax2tflite.service.jobs.maintenance import MaintenanceLoop, PeriodicTasks
from jax2tflite.service.jobs.outbox import Handler, OutboxTask
from jax2tflite.service.jobs.runner import Runner
from jax2tflite.service.node import Node

_POLL_SECONDS = {RUNS: 0.05, OUTBOX: 0.25}
_OUTBOX_CONCURRENCY = 8
# An outbox task whose worker dies this often is dropped. Runs count their own attempts, to fail with a reason.
_OUTBOX_RECOVERIES = 10
# How long interrupted runs and periodic tasks get to end. One that takes longer is blocked on a hung server.
_STOP_SECONDS = 2


class Worker:
    def __init__(self, node: Node, handlers: Mapping[str, Handler]) -> None:
        self._node, self._handlers = node, handlers
        self._launchers = launchers.by_backend()
        self._runner = Runner(node, self._launchers)
        self._busy: set[threading.Event] = set()
        self.id = new_id()
        self.protections = self._launchers[node.settings.backend].protections()
        self._maintenance = MaintenanceLoop(node, self.id, self.protections)

    def start(self, periodic_tasks: PeriodicTasks) -> None:
        database, concurrency = self._node.database, self._node.settings.concurrency
        DBOS(
            config=DBOSConfig(
                name=APPLICATION,
                system_database_url=database.url,
                application_version=str(STORE_VERSION),
                executor_id=self.id,
                serializer=DBOSPortableJSONSerializer(),
                log_level="WARNING",
            )
        )
        self._define_workflows()
        for queue, limit in ((RUNS, concurrency), (OUTBOX, _OUTBOX_CONCURRENCY)):
            database.queues.register_queue(
                queue,
                worker_concurrency=limit,
                polling_interval_sec=_POLL_SECONDS[queue],
                on_conflict="always_update",
            )
        self._maintenance.heartbeat()
        DBOS.launch()
        self._maintenance.start(periodic_tasks)

    def wake(self) -> None:
        """Poll the queue now."""
        with contextlib.suppress(Exception):  # Only a hint, and DBOS refuses it while the worker stops.
            DBOS.wake_queue(RUNS)

    def drain(self) -> None:
        """Stop taking work, give running jobs the drain time to finish, and return the rest to the queue."""
        DBOS.destroy(workflow_completion_timeout_sec=math.ceil(self._node.settings.drain_seconds))
        self._runner.interrupt()
        deadline = time.monotonic() + _STOP_SECONDS
        for done in list(self._busy):
            done.wait(deadline - time.monotonic())
        self._runner.release_all()
        self._maintenance.stop(deadline)
        for launcher in self._launchers.values():
            launcher.close()

    def _define_workflows(self) -> None:
        """Each workflow is one idempotent step: our tables hold the state, and DBOS retries. The names are stored."""

        @DBOS.step(name="run")
        def run_step(run: str) -> None:
            self._busy.add(done := threading.Event())
            try:
                self._runner.run(run)
            finally:
                done.set()
                self._busy.remove(done)

        @DBOS.step(name="errand", retries_allowed=True, max_attempts=12)  # It raises only on database errors.
        def outbox_step(name: str, task: dict[str, Any], tries: int) -> None:
            outbox.attempt(self._node.database, self._handlers, name, OutboxTask.model_validate(task), tries)

        @DBOS.workflow(name=RUNS, max_recovery_attempts=None)
        def run_workflow(run: str) -> None:
            run_step(run)

        @DBOS.workflow(name=OUTBOX, max_recovery_attempts=_OUTBOX_RECOVERIES)
        def outbox_workflow(name: str, task: dict[str, Any], tries: int) -> None:
            outbox_step(name, task, tries)
