"""A worker's hold on a run.

A worker that was taken for dead may still be at work, so two can run the same task. Only the later claim counts: the
earlier one's writes match no row, which is also how it learns of a cancellation.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from jax2tflite.schemas.job import UNFINISHED, StoredFile
from jax2tflite.schemas.task import Outcome
from jax2tflite.service.jobs.database import Database, jobs, runs
from jax2tflite.service.jobs.fingerprint import fingerprint
from jax2tflite.service.jobs.ledger import end_jobs, new_id


@dataclass(frozen=True)
class Claim:
    database: Database
    run: str
    token: str
    attempt: int
    task: dict[str, Any]
    release: str
    first_job: str | None

    @classmethod
    def take(cls, database: Database, run: str) -> Claim | None:
        """None if the run has ended."""
        token = new_id()
        claim = runs.update().where(runs.c.id == run, runs.c.status.in_(UNFINISHED))
        claim = claim.values(status="running", stage=None, claim=token, attempts=runs.c.attempts + 1)
        with database.engine.begin() as transaction:
            row = transaction.execute(claim.returning(runs.c.attempts, runs.c.task, runs.c.release)).first()
            job = transaction.scalar(sa.select(jobs.c.id).filter_by(run_id=run).order_by(jobs.c.number).limit(1))
        return cls(database, run, token, row.attempts, row.task, row.release, job) if row else None

    def holds(self) -> bool:
        with self.database.engine.connect() as connection:
            return connection.scalar(sa.select(runs.c.claim).filter_by(id=self.run)) == self.token

    def enter(self, stage: str | None) -> bool:
        with self.database.engine.begin() as transaction:
            return self._update(transaction, stage=stage)

    def give_back(self) -> None:
        """Leave the run to another worker, with this attempt not counted against it."""
        with self.database.engine.begin() as transaction:
            self._update(transaction, status="queued", claim=None, attempts=runs.c.attempts - 1)

    def finish(self, outcome: Outcome, files: Mapping[str, StoredFile], report: bytes | None) -> None:
        """Publish files that are wholly stored, and end the run's jobs."""
        # During an upgrade, one release's worker may be given a run that was keyed by another.
        shareable = outcome.repeatable and self.release == fingerprint()
        with self.database.engine.begin() as transaction:
            if self._update(
                transaction,
                status="failed" if outcome.problem else "succeeded",
                outcome=outcome.model_dump(mode="json"),
                files={name: file.model_dump() for name, file in files.items()},
                report=report,
                key=runs.c.key if shareable else None,
                claim=None,
            ):
                end_jobs(self.database, transaction, jobs.c.run_id == self.run)

    def _update(self, transaction: sa.Connection, **values: Any) -> bool:
        return transaction.execute(runs.update().filter_by(id=self.run, claim=self.token).values(values)).rowcount > 0


def status_of(database: Database, run: str) -> str | None:
    with database.engine.connect() as connection:
        return connection.scalar(sa.select(runs.c.status).filter_by(id=run))
