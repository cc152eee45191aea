"""Binds a store to its database.

A worker deletes the stored files that its database does not know, and a job is useless without its files. So the
database has a random id, the store has a copy of it, and a node uses the two together only if they agree.
"""

import secrets

import sqlalchemy as sa

from jax2tflite.execution.settings import PREFIX, Misconfigured
from jax2tflite.schemas.job import UNFINISHED
from jax2tflite.service.jobs.database import Database, identity, runs
from jax2tflite.service.jobs.files import OWNER, Files
from jax2tflite.service.settings import Settings


class Binding:
    def __init__(self, settings: Settings, database: Database, files: Files) -> None:
        self._engine, self._files = database.engine, files
        self._verified = False
        # Committed before the store gets its copy, so that a start that is cut short can be repeated.
        with self._engine.begin() as transaction:
            had_id = transaction.scalar(sa.select(identity.c.id))
            if not had_id:
                database.insert_new(transaction, identity, row=1, id=secrets.token_hex(16), bound=False)
        in_one_folder = not (settings.database_url or settings.storage_url)
        self._is_earlier_releases_folder = in_one_folder and not (had_id or database.is_new)

    def verify(self) -> None:
        """Bind the store and the database. Raises Misconfigured if either is bound to another."""
        with self._engine.connect() as connection:
            database = connection.execute(sa.select(identity)).one()
        owner = self._files.owner()
        if not (owner and database.bound):
            owner = self._bind(owner)
        if owner != database.id:
            raise _mismatch("The store belongs to another database", database.id)
        self._verified, self._is_earlier_releases_folder = True, False

    def require(self) -> None:
        """Verify late, if the store was unavailable at the start. A mismatch is then raised as a storage error."""
        try:
            if not self._verified:
                self.verify()
        except Misconfigured as error:
            raise OSError(str(error)) from None

    def _bind(self, owner: str | None) -> str:
        """The store's owner, which is this database if the store had none."""
        stored = set() if owner else set(self._files.runs())
        with self._engine.begin() as transaction:
            # This write locks the row, which serializes nodes that start together.
            database = transaction.execute(identity.update().values(row=1).returning(identity)).one()
            if not (owner := owner or self._files.owner()):
                self._check_contents(transaction, database, stored)
                owner = self._files.set_owner(database.id)
            if owner == database.id:
                transaction.execute(identity.update().values(bound=True))
        return owner

    def _check_contents(self, transaction: sa.Connection, database: sa.Row, stored: set[str]) -> None:
        """A store without an id is new, is from an earlier release, or has lost it. Its run ids identify its owner."""
        known = transaction.execute(sa.select(runs.c.id, runs.c.status, runs.c.files)).all()
        if self._is_earlier_releases_folder or any(run.id in stored for run in known):
            return
        if database.bound or any(run.files or run.status in UNFINISHED for run in known):
            raise _mismatch("The database belongs to another store", database.id)
        if stored:
            raise _mismatch("The store holds the files of another database's jobs", database.id)


def _mismatch(cause: str, database_id: str) -> Misconfigured:
    return Misconfigured(
        f"{cause}. Give every node the same {PREFIX}DATABASE_URL and {PREFIX}STORAGE_URL, or give a new database an "
        f"empty store. To join these two all the same, and have the files that the database does not know deleted, "
        f"write {database_id} to the file {OWNER} at the top of the store."
    )
