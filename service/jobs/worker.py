"""The DBOS application. DBOS is a singleton, so a process has one worker."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer

from jax2tflite.execution import launchers
from jax2tflite.service.jobs import errands
from jax2tflite.service.jobs.database import APPLICATION, ERRANDS, RUNS, STORE_VERSION
from jax2tflite.service.jobs.errands import Errand, Handler
from jax2tflite.service.jobs.keeper import Chores, Keeper
from jax2tflite.service.jobs.ledger import new_id
from jax2tflite.service.jobs.runner import Runner
from jax2tflite.service.node import Node

_POLL_SECONDS = {RUNS: 0.05, ERRANDS: 0.25}
_ERRANDS_AT_ONCE = 8
# An errand whose worker dies this often is dropped. Runs count their own attempts, to fail with a reason.
_ERRAND_RECOVERIES = 10
# How long interrupted runs and the keeper's chores have to end. One that takes longer waits for a server that hangs.
_STOP_SECONDS = 2


class Worker:
    def __init__(self, node: Node, handlers: Mapping[str, Handler]) -> None:
        self._node, self._handlers = node, handlers
        self._launchers = launchers.by_backend()
        self._runner = Runner(node, self._launchers)
        self._busy: set[threading.Event] = set()
        self.id = new_id()
        self.protections = self._launchers[node.settings.backend].protections()
        self._keeper = Keeper(node, self.id, self.protections)

    def start(self, chores: Chores) -> None:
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
        for queue, at_once in ((RUNS, concurrency), (ERRANDS, _ERRANDS_AT_ONCE)):
            database.queues.register_queue(
                queue,
                worker_concurrency=at_once,
                polling_interval_sec=_POLL_SECONDS[queue],
                on_conflict="always_update",
            )
        self._keeper.beat()
        DBOS.launch()
        self._keeper.start(chores)

    def wake(self) -> None:
        """Look at the queue now, and not at the next poll."""
        with contextlib.suppress(Exception):  # Only a hint, and DBOS refuses it while the worker stops.
            DBOS.wake_queue(RUNS)

    def drain(self) -> None:
        """Take no more work, let what runs finish for a while, and give the rest back to the queue."""
        DBOS.destroy(workflow_completion_timeout_sec=math.ceil(self._node.settings.drain_seconds))
        self._runner.interrupt()
        deadline = time.monotonic() + _STOP_SECONDS
        for done in list(self._busy):
            done.wait(deadline - time.monotonic())
        self._runner.abandon()
        self._keeper.stop(deadline)
        for launcher in self._launchers.values():
            launcher.close()

    def _define_workflows(self) -> None:
        """Each is a single step that is safe to repeat: our tables hold the state, and DBOS sees to the repeating."""

        @DBOS.step(name="run")
        def run_step(run: str) -> None:
            self._busy.add(done := threading.Event())
            try:
                self._runner.run(run)
            finally:
                done.set()
                self._busy.remove(done)

        @DBOS.step(name="errand", retries_allowed=True, max_attempts=12)  # Raises only while the database is away.
        def errand_step(name: str, errand: dict[str, Any], tries: int) -> None:
            errands.attempt(self._node.database, self._handlers, name, Errand.model_validate(errand), tries)

        @DBOS.workflow(name=RUNS, max_recovery_attempts=None)
        def run_workflow(run: str) -> None:
            run_step(run)

        @DBOS.workflow(name=ERRANDS, max_recovery_attempts=_ERRAND_RECOVERIES)
        def errand_workflow(name: str, errand: dict[str, Any], tries: int) -> None:
            errand_step(name, errand, tries)
