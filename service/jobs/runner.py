"""Executes one run, from its lease to its stored results, and retries after failures of the machine."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import structlog

from jax2tflite.execution import supervisor
from jax2tflite.execution.protocol import Killed, Launcher
from jax2tflite.schemas.job import UNFINISHED, StoredFile
from jax2tflite.schemas.problem import Internal, LimitExceeded, Unavailable
from jax2tflite.schemas.task import REPORT, RESULTS, Outcome, Task, Watcher
from jax2tflite.service import metrics
from jax2tflite.service.jobs import database
from jax2tflite.service.jobs.files import INPUTS
from jax2tflite.service.jobs.leases import Lease, status_of
from jax2tflite.service.node import Node

log = structlog.get_logger()
T = TypeVar("T")

# A run fails once its child or its worker has been killed this many times.
_ATTEMPTS = 3
# How long a run is retried while the disk is full or the store is unavailable, and the longest delay between retries.
_RETRY_SECONDS, _LONGEST_DELAY = 300, 30


class Results(NamedTuple):
    outcome: Outcome
    files: Mapping[str, StoredFile] = {}
    report: bytes | None = None


class Interrupted(BaseException):
    """The worker is stopping. Not an Exception, which DBOS would record as the end of the workflow."""


class _Superseded(Exception):
    """The run was cancelled, or another worker has it."""


class Runner:
    def __init__(self, node: Node, launchers: Mapping[str, Launcher]) -> None:
        self._node, self._launchers = node, launchers
        self._interrupted = threading.Event()
        self._leases: dict[str, Lease] = {}

    def interrupt(self) -> None:
        """Kill every child and release its lease."""
        self._interrupted.set()

    def release_all(self) -> None:
        """Release the leases of runs that missed the interruption because they are blocked on the file store."""
        for lease in list(self._leases.values()):
            with contextlib.suppress(*database.TRANSIENT_ERRORS):
                lease.release()

    def run(self, run: str) -> None:
        while lease := self._retry_db_write(lambda: Lease.acquire(self._node.database, run)):
            self._leases[lease.token] = lease
            with structlog.contextvars.bound_contextvars(job=lease.first_job, run=run, attempt=lease.attempt):
                try:
                    self._run_and_record(lease)
                    break
                except Killed:
                    log.warning("the child was killed")
                except _Superseded:
                    break
                except Interrupted:
                    with contextlib.suppress(*database.TRANSIENT_ERRORS):
                        lease.release()
                    raise
                finally:
                    del self._leases[lease.token]
        self._delete_unneeded_files(run)

    def _run_and_record(self, lease: Lease) -> None:
        log.info("run started")
        started = time.monotonic()
        outcome, files, report = self._results(lease)
        self._retry_db_write(lambda: lease.finish(outcome, files, report))
        result, seconds = outcome.problem.code if outcome.problem else "succeeded", time.monotonic() - started
        metrics.run_seconds.labels(lease.task["kind"], lease.task["options"]["backend"], result).observe(seconds)
        log.info("run finished", result=result, verdict=outcome.verdict, seconds=round(seconds, 3))

    def _results(self, lease: Lease) -> Results:
        if lease.attempt > _ATTEMPTS:
            cause = f"The job's process or its worker was killed {_ATTEMPTS} times, most likely for lack of memory."
            return Results(Outcome.refusing(LimitExceeded(f"{cause} Use smaller shapes, or workers with more memory.")))
        deadline, delay, watch = time.monotonic() + _RETRY_SECONDS, 1, self._watcher(lease)
        while True:
            try:
                with self._node.scratch.folder() as folder:
                    return self._execute(lease, folder, watch)
            except OSError as error:
                log.warning("storage failed", error=str(error))
                if isinstance(error, FileNotFoundError) or time.monotonic() > deadline:
                    refusal = Unavailable("The service's disk is full or its store failed. Submit the job again later.")
                    return Results(Outcome.refusing(refusal))
            except (Killed, _Superseded):
                raise
            except Exception:
                log.exception("the worker failed")
                bug = Internal("The worker failed. This is a bug; the service's log has more.")
                return Results(Outcome.refusing(bug))
            watch("waiting for storage")
            self._sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    def _execute(self, lease: Lease, folder: Path, watch: Watcher) -> Results:
        task = Task.model_validate(lease.task)
        for file in task.inputs:
            self._node.files.fetch(lease.run, str(file.path), folder / file.path)
        launcher = self._launchers[task.options.backend]
        outcome = supervisor.run(task, folder, self._node.settings, launcher.start, watch)
        if outcome.log_tail:
            log.error("the child failed", output=outcome.log_tail)
        # A refusal with no summary may have come halfway through writing the model.
        complete = outcome.summary or not outcome.problem
        names = [name for name in RESULTS if complete and (folder / name).is_file()]
        files = {name: self._store(lease, folder / name) for name in names}
        return Results(outcome, files, (folder / REPORT).read_bytes() if REPORT in files else None)

    def _store(self, lease: Lease, path: Path) -> StoredFile:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # Under its digest, so that a superseded attempt cannot replace what a later one published.
        self._node.files.put(lease.run, digest, path)
        return StoredFile(size=path.stat().st_size, sha256=digest)

    def _watcher(self, lease: Lease) -> Watcher:
        shown: str | None = None

        def watch(stage: str | None) -> None:
            nonlocal shown
            self._sleep(0)
            with contextlib.suppress(*database.TRANSIENT_ERRORS):  # The work goes on while the database is unavailable.
                if not (lease.is_held() if stage == shown else lease.set_stage(stage)):
                    raise _Superseded
                shown = stage

        return watch

    def _delete_unneeded_files(self, run: str) -> None:
        """Delete the files that nothing will read again. Any that remain are deleted when the run expires."""
        with contextlib.suppress(OSError, *database.TRANSIENT_ERRORS):
            status = status_of(self._node.database, run)
            if status not in UNFINISHED:
                self._node.files.delete(run, INPUTS if status in ("succeeded", "failed") else "")

    def _retry_db_write(self, write: Callable[[], T]) -> T:
        """Retry until the database is reachable, so that the job's status is never lost."""
        while True:
            try:
                return write()
            except database.TRANSIENT_ERRORS as error:
                log.warning("the database failed", error=str(error).partition("\n")[0])
                self._sleep(1)

    def _sleep(self, seconds: float) -> None:
        if self._interrupted.wait(seconds):
            raise Interrupted
