"""One run, from its claim to its stored results, through whatever the machine does meanwhile."""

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
from jax2tflite.service.jobs.runs import Claim, status_of
from jax2tflite.service.node import Node

log = structlog.get_logger()
T = TypeVar("T")

# How often a run may see its child or its worker die.
_ATTEMPTS = 3
# How long a run waits for a full disk or an absent store, and the longest pause between its tries.
_PATIENCE_SECONDS, _LONGEST_PAUSE = 300, 30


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
        self._claims: dict[str, Claim] = {}

    def interrupt(self) -> None:
        """Kill every child and give its run back."""
        self._interrupted.set()

    def abandon(self) -> None:
        """Give back the runs that have not noticed the interruption, because they wait for a store that hangs."""
        for claim in list(self._claims.values()):
            with contextlib.suppress(*database.FAULTS):
                claim.give_back()

    def run(self, run: str) -> None:
        while claim := self._insist(lambda: Claim.take(self._node.database, run)):
            self._claims[claim.token] = claim
            with structlog.contextvars.bound_contextvars(job=claim.first_job, run=run, attempt=claim.attempt):
                try:
                    self._see_through(claim)
                    break
                except Killed:
                    log.warning("the child was killed")
                except _Superseded:
                    break
                except Interrupted:
                    with contextlib.suppress(*database.FAULTS):
                        claim.give_back()
                    raise
                finally:
                    del self._claims[claim.token]
        self._tidy(run)

    def _see_through(self, claim: Claim) -> None:
        log.info("run started")
        started = time.monotonic()
        outcome, files, report = self._results(claim)
        self._insist(lambda: claim.finish(outcome, files, report))
        result, seconds = outcome.problem.code if outcome.problem else "succeeded", time.monotonic() - started
        metrics.run_seconds.labels(claim.task["kind"], claim.task["options"]["backend"], result).observe(seconds)
        log.info("run finished", result=result, verdict=outcome.verdict, seconds=round(seconds, 3))

    def _results(self, claim: Claim) -> Results:
        if claim.attempt > _ATTEMPTS:
            cause = f"The job's process or its worker was killed {_ATTEMPTS} times, most likely for want of memory."
            return Results(Outcome.refusing(LimitExceeded(f"{cause} Use smaller shapes, or workers with more memory.")))
        deadline, pause, watch = time.monotonic() + _PATIENCE_SECONDS, 1, self._watcher(claim)
        while True:
            try:
                with self._node.scratch.folder() as folder:
                    return self._perform(claim, folder, watch)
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
            self._pause(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _perform(self, claim: Claim, folder: Path, watch: Watcher) -> Results:
        task = Task.model_validate(claim.task)
        for file in task.inputs:
            self._node.files.fetch(claim.run, str(file.path), folder / file.path)
        launcher = self._launchers[task.options.backend]
        outcome = supervisor.run(task, folder, self._node.settings, launcher.start, watch)
        if outcome.log_tail:
            log.error("the child failed", output=outcome.log_tail)
        # A refusal with no verdict may have come halfway through writing the model.
        complete = outcome.verdict or not outcome.problem
        names = [name for name in RESULTS if complete and (folder / name).is_file()]
        files = {name: self._store(claim, folder / name) for name in names}
        return Results(outcome, files, (folder / REPORT).read_bytes() if REPORT in files else None)

    def _store(self, claim: Claim, path: Path) -> StoredFile:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # Under its digest, so that a superseded attempt cannot replace what a later one published.
        self._node.files.put(claim.run, digest, path)
        return StoredFile(size=path.stat().st_size, sha256=digest)

    def _watcher(self, claim: Claim) -> Watcher:
        shown: str | None = None

        def watch(stage: str | None) -> None:
            nonlocal shown
            self._pause(0)
            with contextlib.suppress(*database.FAULTS):  # The work goes on while the database is away.
                if not (claim.holds() if stage == shown else claim.enter(stage)):
                    raise _Superseded
                shown = stage

        return watch

    def _tidy(self, run: str) -> None:
        """Drop the files that nothing will read again. What this misses goes when the run expires."""
        with contextlib.suppress(OSError, *database.FAULTS):
            status = status_of(self._node.database, run)
            if status not in UNFINISHED:
                self._node.files.delete(run, INPUTS if status in ("succeeded", "failed") else "")

    def _insist(self, write: Callable[[], T]) -> T:
        """Wait for the database for as long as it takes: nothing else could record the job's fate."""
        while True:
            try:
                return write()
            except database.FAULTS as error:
                log.warning("the database failed", error=str(error).partition("\n")[0])
                self._pause(1)

    def _pause(self, seconds: float) -> None:
        if self._interrupted.wait(seconds):
            raise Interrupted
