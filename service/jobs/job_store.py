"""The job store: submits, lists, cancels and deletes jobs.

A transaction that changes a run's jobs, or ends the run, first locks the run's row. So a job never joins a run that is
being cancelled or deleted, and always ends when its run does.
"""

import contextlib
import hashlib
import json
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
import structlog

from jax2tflite.execution.fingerprint import fingerprint
from jax2tflite.execution.settings import PREFIX
from jax2tflite.reports.provenance import names_by_part, rename_in_problem, rename_in_report
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas import VERSION
from jax2tflite.schemas.job import UNFINISHED, Job, JobPage, Readiness, Status, StoredFile
from jax2tflite.schemas.problem import Busy, GateFailed, NoResult, NotFound, NotReady, ParityFailed
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import REPORT, Input, Kind, Outcome, Protections, Task
from jax2tflite.service import metrics
from jax2tflite.service.jobs import outbox
from jax2tflite.service.jobs.database import RUNS, Database, jobs, runs, store, workers
from jax2tflite.service.jobs.disk import reserve_released
from jax2tflite.service.jobs.files import Files
from jax2tflite.service.jobs.outbox import OutboxTask
from jax2tflite.service.settings import Settings

log = structlog.get_logger()
T = TypeVar("T")

_STATUS = sa.case((jobs.c.cancelled, "cancelled"), else_=runs.c.status)
_JOBS = sa.select(jobs, _STATUS.label("status"), runs.c.stage, runs.c.task, runs.c.outcome, runs.c.files).join(runs)


def new_id() -> str:
    """A timestamp and 96 random bits. The timestamp distinguishes orphaned files from an upload in progress."""
    return f"{int(time.time()):08x}{secrets.token_hex(12)}"


def age_of(identifier: str) -> float:
    return time.time() - int(identifier[:8], 16)


def is_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


@dataclass(frozen=True)
class Submission:
    task: Task
    folder: Path
    """Holds the task's inputs."""
    digests: list[str]
    """One per input."""
    on_finish: OutboxTask | None = None

    @property
    def key(self) -> str:
        """The cache key. File names count only where they affect the result: signatures and tokenizer files."""
        signatures = list(self.task.signatures)
        inputs = sorted(zip((file.part for file in self.task.inputs), self.digests), key=lambda pair: pair[0])
        facts: list[object] = [fingerprint(), self.task.kind, self.task.options.model_dump(), inputs]
        facts += [len(signatures) > 1 and signatures, *self.task.tokenizer]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class JobStore:
    """Listing and cancelling jobs needs only the database, so it works while the file store is unavailable."""

    def __init__(self, settings: Settings, database: Database, files: Files) -> None:
        self._settings, self._database, self._files = settings, database, files
        self._engine = database.engine
        self._release = fingerprint()  # Computed now, before an upgrade can change the files on disk.

    def submit(self, submission: Submission) -> Job:
        """Once this returns, the job and its files are durable."""
        self._evict_if_damaged(submission.key)
        while not (job := self._join_run(submission) or self._start_run(submission)):
            pass  # An identical request started a run in between.
        metrics.jobs.labels(job.kind, str(job.cached).lower()).inc()
        return job

    def get(self, job_id: str) -> Job:
        with self._engine.connect() as connection:
            return self._to_job(connection, _row(connection, job_id))

    def page(self, limit: int, before: int | None, status: Status | None, kinds: Collection[Kind]) -> JobPage:
        query = _JOBS.order_by(jobs.c.number.desc()).limit(limit + 1)
        if before is not None:
            query = query.where(jobs.c.number < before)
        if status:
            query = query.where(_STATUS.in_([status]))
        if kinds:
            query = query.where(runs.c.task["kind"].as_string().in_(kinds))
        with self._engine.connect() as connection:
            rows = connection.execute(query).all()
            shown = [self._to_job(connection, row) for row in rows[:limit]]
        return JobPage(jobs=shown, next=rows[limit - 1].number if len(rows) > limit else None)

    def read(self, job_id: str, name: str) -> tuple[Job, Iterator[memoryview]]:
        """A job and the content of one of its results."""
        with self._engine.connect() as connection:
            row = _row(connection, job_id)
            job, link = self._to_job(connection, row), Path(name).stem
            renamed = _renamed_report(connection, row) if name == REPORT else None
        if not job.finished:
            raise NotReady(f"The job is {job.status}. Wait for it with GET {job.links['self']}?wait=60.")
        if link not in job.files:
            raise NoResult(f"The job ended as {job.status}, with no {link}. GET {job.links['self']} says more.")
        if renamed:
            return job, iter([memoryview(renamed)])
        if not self._is_intact(row.run_id, job.files[link]):
            raise NoResult(f"The job's {link} is missing from the service's store. Submit the request again.")
        return job, self._files.read(row.run_id, job.files[link].sha256)

    def cancel(self, job_id: str) -> Job | None:
        """None if the job has ended already. Its run stops unless another job shares it."""
        return self._commit_on_a_full_disk(self._cancel, job_id)

    def delete(self, job_id: str) -> None:
        """Delete a job that has ended. Deleting a run's last job also deletes the run and its files."""
        if unused := self._commit_on_a_full_disk(_delete, job_id):
            with contextlib.suppress(OSError):  # The maintenance loop removes files that have no run.
                self._files.delete(unused)
        log.info("job deleted", job=job_id)

    def backfill_old_jobs(self) -> None:
        """Fill the columns that jobs from earlier releases lack: the retention, and the copy of the report."""
        unrecorded = jobs.c.retention_seconds.is_(None)
        with self._engine.connect() as connection:
            rows = connection.execute(_JOBS.where(runs.c.report.is_(None))).all()
        reports = {row.run_id: row.files[REPORT]["sha256"] for row in rows if REPORT in row.files and _is_renamed(row)}
        with self._engine.begin() as transaction:
            transaction.execute(
                jobs.update().where(unrecorded).values(retention_seconds=self._settings.retention_seconds)
            )
        with contextlib.suppress(OSError):  # The store is unavailable, so the rest wait for the next start.
            for run, name in reports.items():
                with contextlib.suppress(FileNotFoundError):
                    report = b"".join(self._files.read(run, name))
                    with self._engine.begin() as transaction:
                        transaction.execute(runs.update().filter_by(id=run).values(report=report))

    def backlog(self) -> dict[str, int]:
        query = sa.select(runs.c.status, sa.func.count()).where(runs.c.status.in_(UNFINISHED)).group_by(runs.c.status)
        with self._engine.connect() as connection:
            return dict.fromkeys(UNFINISHED, 0) | dict(connection.execute(query).all())

    def live_workers(self) -> list[dict[str, bool]]:
        """The protections of each worker with a recent heartbeat."""
        is_recent = workers.c.beat_at > time.time() - self._settings.takeover_seconds
        with self._engine.connect() as connection:
            return list(connection.scalars(sa.select(workers.c.protections).where(is_recent)))

    def readiness(self) -> Readiness:
        """Raises if the database or the store does not answer."""
        self._files.check()
        live = self.live_workers()
        common = {name: all(worker.get(name) for worker in live) for name in Protections.model_fields}
        protections = Protections(**common) if live else None
        release = f"{self._release[:32]}-{self._settings.backend}"
        return Readiness(version=VERSION, release=release, workers=len(live), protections=protections)

    def _commit_on_a_full_disk(self, write: Callable[[sa.Connection, str], T], job_id: str) -> T:
        """Retry a write with the disk reserve released, since SQLite needs space even to delete a row."""
        with contextlib.suppress(sa.exc.OperationalError), self._engine.begin() as transaction:
            return write(transaction, job_id)
        with reserve_released(self._settings.data_dir), self._engine.begin() as transaction:
            return write(transaction, job_id)

    def _cancel(self, transaction: sa.Connection, job_id: str) -> Job | None:
        run = _row(transaction, job_id).run_id
        _lock(transaction, runs.c.id == run)
        if not end_jobs(self._database, transaction, jobs.c.id == job_id, cancelled=True):
            return None
        if not transaction.scalar(sa.select(sa.exists().where(jobs.c.run_id == run, ~jobs.c.cancelled))):
            transaction.execute(runs.update().filter_by(id=run).values(status="cancelled", key=None, claim=None))
        return self._to_job(transaction, _row(transaction, job_id))

    def _is_intact(self, run: str, file: StoredFile) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if self._files.size(run, file.sha256) == file.size:
                return True
        log.warning("a result is lost", run=run, file=file.sha256)
        return False

    def _evict_if_damaged(self, key: str) -> None:
        """Remove a run from the cache if one of its result files is lost, so that the request runs again."""
        with self._engine.connect() as connection:
            run = connection.execute(sa.select(runs.c.id, runs.c.files).filter_by(key=key)).first()
        if run and not all(self._is_intact(run.id, StoredFile(**file)) for file in run.files.values()):
            with self._engine.begin() as transaction:
                transaction.execute(runs.update().filter_by(id=run.id).values(key=None))

    def _join_run(self, submission: Submission) -> Job | None:
        with self._engine.begin() as transaction:
            run = _lock(transaction, runs.c.key == submission.key)
            return self._add_job(transaction, submission, run, cached=True) if run else None

    def _start_run(self, submission: Submission) -> Job | None:
        with self._engine.connect() as connection:
            self._check_queue_length(connection, submission)  # Checked early too, to avoid a useless upload.
        self._files.check()  # An upload would wait minutes for a store that hangs.
        run, task = new_id(), submission.task
        try:
            for file in task.inputs:
                self._files.put(run, str(file.path), submission.folder / file.path)
            with self._engine.begin() as transaction:
                # This row lock serializes new runs, so that two cannot both take the queue's last slot.
                transaction.execute(store.update().values(version=store.c.version))
                self._check_queue_length(transaction, submission)
                row = {"id": run, "key": submission.key, "release": self._release, "task": task.model_dump(mode="json")}
                transaction.execute(runs.insert().values(**row, status="queued"))
                self._database.enqueue(transaction, RUNS, run, run)
                return self._add_job(transaction, submission, run, cached=False)
        # Not after a database's other errors: the commit may have gone through, and its answer been lost.
        except sa.exc.IntegrityError:
            self._files.delete(run)
            return None
        except (Busy, OSError):
            self._files.delete(run)
            raise

    def _check_queue_length(self, connection: sa.Connection, submission: Submission) -> None:
        """Refuse a request if the queue is full, unless an identical request has started a run in the meantime."""
        waiting = connection.execute(sa.select(sa.func.count()).where(runs.c.status == "queued")).scalar_one()
        shared = sa.select(sa.exists().where(runs.c.key == submission.key))
        if waiting >= self._settings.queue_length and not connection.scalar(shared):
            raise Busy(f"{waiting} jobs are waiting, which is {PREFIX}QUEUE_LENGTH. Try again later, or add workers.")

    def _add_job(self, transaction: sa.Connection, submission: Submission, run: str, *, cached: bool) -> Job:
        job_id, task = new_id(), submission.on_finish and submission.on_finish.model_dump()
        row: dict[str, Any] = {"id": job_id, "run_id": run, "artifacts": submission.task.filenames, "errand": task}
        row["names_by_part"] = names_by_part(submission.task.inputs)
        times = {"created_at": time.time(), "retention_seconds": self._settings.retention_seconds}
        transaction.execute(jobs.insert().values(**row, **times, cached=cached))
        log.info("job accepted", job=job_id, run=run, kind=submission.task.kind, cached=cached)
        if transaction.scalar(sa.select(runs.c.status).filter_by(id=run)) not in UNFINISHED:
            end_jobs(self._database, transaction, jobs.c.id == job_id)
        return self._to_job(transaction, _row(transaction, job_id))

    def _to_job(self, connection: sa.Connection, row: sa.Row[Any]) -> Job:
        outcome = Outcome.model_validate(row.outcome) if row.outcome and not row.cancelled else Outcome()
        files = {} if row.cancelled else row.files
        if REPORT in files and (renamed := _renamed_report(connection, row)):
            files = {**files, REPORT: StoredFile(size=len(renamed), sha256=hashlib.sha256(renamed).hexdigest())}
        retention = row.retention_seconds or self._settings.retention_seconds
        place = f"/v1/jobs/{row.id}"
        results = {Path(name).stem: f"{place}/{name.removesuffix('.json')}" for name in files}
        if outcome.problem and outcome.problem.code in (ParityFailed.code, GateFailed.code):
            outcome.problem.links = results
        if outcome.problem and row.names_by_part and _is_renamed(row):
            rename_in_problem(outcome.problem, _names_in_run(row), row.names_by_part)
        return Job(
            id=row.id,
            kind=row.task["kind"],
            status=row.status,
            stage=row.stage if row.status == "running" else None,
            artifacts=row.artifacts,
            options=row.task["options"],
            cached=row.cached,
            created_at=datetime.fromtimestamp(row.created_at, UTC),
            finished_at=row.finished_at and datetime.fromtimestamp(row.finished_at, UTC),
            expires_at=row.finished_at and datetime.fromtimestamp(row.finished_at + retention, UTC),
            verdict=outcome.verdict,
            summary=outcome.summary,
            problem=outcome.problem,
            files={Path(name).stem: file for name, file in files.items()},
            links={"self": place, **results},
        )


def end_jobs(
    database: Database, transaction: sa.Connection, which: sa.ColumnElement[bool], *, cancelled: bool = False
) -> list[str]:
    """End the matching unfinished jobs, and enqueue their outbox tasks. Returns their ids."""
    ending = jobs.update().where(which, jobs.c.finished_at.is_(None))
    ended = transaction.execute(
        ending.values(finished_at=time.time(), cancelled=cancelled).returning(jobs.c.id, jobs.c.errand)
    ).all()
    for job in ended:
        log.info("job cancelled" if cancelled else "job finished", job=job.id)
        if job.errand:
            outbox.enqueue(
                database, transaction, f"job/{job.id}", OutboxTask.model_validate({**job.errand, "job": job.id})
            )
    return [job.id for job in ended]


def _row(connection: sa.Connection, job_id: str) -> sa.Row[Any]:
    if is_id(job_id) and (row := connection.execute(_JOBS.where(jobs.c.id == job_id)).first()):
        return row
    raise NotFound(f"There is no job {job_id!r}. It may have been deleted, or have expired.")


def _delete(transaction: sa.Connection, job_id: str) -> str | None:
    """Returns the run's id if the run was deleted too."""
    run = _row(transaction, job_id).run_id
    _lock(transaction, runs.c.id == run)
    transaction.execute(jobs.delete().filter_by(id=job_id))
    unused = runs.delete().where(runs.c.id == run, ~sa.exists().where(jobs.c.run_id == run))
    return transaction.scalar(unused.returning(runs.c.id))


def _names_in_run(row: sa.Row[Any]) -> dict[str, list[str]]:
    return names_by_part([Input(**file) for file in row.task["inputs"]])


def _is_renamed(row: sa.Row[Any]) -> bool:
    """Whether the job shares a run whose files had other names."""
    if row.names_by_part:
        return bool(row.names_by_part != _names_in_run(row))
    return row.artifacts != [x["filename"] for x in row.task["inputs"] if x["part"] == "artifact" and x["filename"]]


def _renamed_report(connection: sa.Connection, row: sa.Row[Any]) -> bytes | None:
    """The run's report with the job's own file names. None if the stored report has them already."""
    if not (_is_renamed(row) and (stored := connection.scalar(sa.select(runs.c.report).filter_by(id=row.run_id)))):
        return None
    report = Report.model_validate_json(stored)
    if "artifacts" not in report.model_fields_set:
        return None
    rename_in_report(report, row.names_by_part or {"artifact": row.artifacts})
    name_files(report, row.artifacts)
    return report.model_dump_json(indent=2).encode()


def _lock(transaction: sa.Connection, which: sa.ColumnElement[bool]) -> str | None:
    """Lock a run and return its id. It uses a write, since SQLite has no FOR UPDATE."""
    return transaction.scalar(runs.update().where(which).values(status=runs.c.status).returning(runs.c.id))
