"""A worker's lease on a run. The column `claim` holds the lease's token.

A worker that was considered dead may still be running, so two can execute the same task. The token fences the earlier
one: its writes match no row. A worker learns of a cancellation in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from jax2tflite.execution.fingerprint import fingerprint
from jax2tflite.schemas.job import UNFINISHED, StoredFile
from jax2tflite.schemas.task import Outcome
from jax2tflite.service.jobs.database import Database, jobs, runs
from jax2tflite.service.jobs.job_store import end_jobs, new_id


@dataclass(frozen=True)
class Lease:
    database: Database
    run: str
    token: str
    attempt: int
    task: dict[str, Any]
    fingerprint: str
    first_job: str | None

    @classmethod
    def acquire(cls, database: Database, run: str) -> Lease | None:
        """None if the run has ended."""
        token = new_id()
        update = runs.update().where(runs.c.id == run, runs.c.status.in_(UNFINISHED))
        update = update.values(status="running", stage=None, claim=token, attempts=runs.c.attempts + 1)
        with database.engine.begin() as transaction:
            row = transaction.execute(update.returning(runs.c.attempts, runs.c.task, runs.c.release)).first()
            job = transaction.scalar(sa.select(jobs.c.id).filter_by(run_id=run).order_by(jobs.c.number).limit(1))
        return cls(database, run, token, row.attempts, row.task, row.release, job) if row else None

    def is_held(self) -> bool:
        with self.database.engine.connect() as connection:
            return connection.scalar(sa.select(runs.c.claim).filter_by(id=self.run)) == self.token

    def set_stage(self, stage: str | None) -> bool:
        with self.database.engine.begin() as transaction:
            return self._update(transaction, stage=stage)

    def release(self) -> None:
        """Return the run to the queue, without counting this attempt."""
        with self.database.engine.begin() as transaction:
            self._update(transaction, status="queued", claim=None, attempts=runs.c.attempts - 1)

    def finish(self, outcome: Outcome, files: Mapping[str, StoredFile], report: bytes | None) -> None:
        """Publish the result files, which must be fully stored, and end the run's jobs."""
        # During an upgrade, one release's worker may be given a run that was keyed by another.
        is_cacheable = outcome.repeatable and self.fingerprint == fingerprint()
        with self.database.engine.begin() as transaction:
            if self._update(
                transaction,
                status="failed" if outcome.problem else "succeeded",
                outcome=outcome.model_dump(mode="json"),
                files={name: file.model_dump() for name, file in files.items()},
                report=report,
                key=runs.c.key if is_cacheable else None,
                claim=None,
            ):
                end_jobs(self.database, transaction, jobs.c.run_id == self.run)

    def _update(self, transaction: sa.Connection, **values: Any) -> bool:
        return transaction.execute(runs.update().filter_by(id=self.run, claim=self.token).values(values)).rowcount > 0


def status_of(database: Database, run: str) -> str | None:
    with database.engine.connect() as connection:
        return connection.scalar(sa.select(runs.c.status).filter_by(id=run))
