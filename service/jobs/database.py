"""Our tables. They share DBOS's database, so that a row and the workflow it needs are committed together."""

import contextlib
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy.dialects import postgresql, sqlite

from jax2tflite.execution.settings import PREFIX, Misconfigured
from jax2tflite.service.jobs.disk import make_private
from jax2tflite.service.settings import Settings

APPLICATION = "jax2tflite"
# The version of everything stored: these tables, the layout of the files and the workflows' arguments. It is not the
# product's version, so that a new release resumes the last one's jobs. Raising it needs a migration in `_migrate`.
# A new table or nullable column needs neither: it is made where it is missing, and earlier releases ignore it.
STORE_VERSION = 1

# Each is the stored name of a queue, and of the one workflow on it.
RUNS, OUTBOX = "runs", "errands"

# What a database that is down, full or overloaded raises.
TRANSIENT_ERRORS = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError)

_MIGRATION_LOCK = int.from_bytes(b"jax2tfl")

metadata = sa.MetaData()
store = sa.Table("jax2tflite_store", metadata, sa.Column("version", sa.Integer, primary_key=True))
identity = sa.Table(
    "jax2tflite_identity",
    metadata,
    sa.Column("row", sa.Integer, primary_key=True, comment="Always 1."),
    sa.Column("id", sa.String, nullable=False),
    sa.Column("bound", sa.Boolean, nullable=False, comment="Whether a store has been given a copy of the id."),
)
runs = sa.Table(
    "jax2tflite_runs",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("key", sa.String, unique=True, comment="The request's digest, while identical ones may share the run."),
    sa.Column("release", sa.String, nullable=False, comment="The fingerprint of the software that made the key."),
    sa.Column("task", sa.JSON, nullable=False),
    sa.Column("status", sa.String, nullable=False, index=True),
    sa.Column("stage", sa.String),
    sa.Column("claim", sa.String, comment="The token of the lease on this run."),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("outcome", sa.JSON),
    sa.Column("files", sa.JSON, nullable=False, default={}),
    sa.Column("report", sa.LargeBinary, comment="A copy of the stored report, so that showing a job needs no store."),
)
jobs = sa.Table(
    "jax2tflite_jobs",
    metadata,
    sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("run_id", sa.ForeignKey(runs.c.id), nullable=False, index=True),
    sa.Column("artifacts", sa.JSON, nullable=False),
    sa.Column("names_by_part", sa.JSON, comment="Of all the request's files. Null in jobs from earlier releases."),
    sa.Column("cached", sa.Boolean, nullable=False),
    sa.Column("cancelled", sa.Boolean, nullable=False, default=False),
    sa.Column("errand", sa.JSON, comment="The outbox task to enqueue when the job ends."),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("finished_at", sa.Double, index=True),
    sa.Column("retention_seconds", sa.Double, comment="Set by the node that accepted the job."),
)
workers = sa.Table(
    "jax2tflite_workers",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("beat_at", sa.Double, nullable=False),
    sa.Column("protections", sa.JSON, nullable=False),
)
search_cursors = sa.Table(
    "jax2tflite_bookmarks",
    metadata,
    sa.Column("workspace", sa.String, primary_key=True),
    sa.Column("since", sa.Double, nullable=False, comment="The next search of the registry starts at this time."),
)
seen_versions = sa.Table(
    "jax2tflite_sightings",
    metadata,
    sa.Column("workspace", sa.String, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("version", sa.String, primary_key=True),
    sa.Column("created_at", sa.Double, primary_key=True, comment="A re-created model restarts at version 1."),
    sa.Column("missed", sa.Boolean, nullable=False, comment="Whether a search found it before its event arrived."),
)


class Database:
    def __init__(self, settings: Settings) -> None:
        default = f"sqlite:///{settings.data_dir.absolute() / 'jobs.sqlite'}"
        self.url = settings.database_url.get_secret_value() if settings.database_url else default
        self.engine = _engine(self.url)
        self.is_new = self._migrate()
        self.queues = DBOSClient(
            system_database_engine=self.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def enqueue(self, transaction: sa.Connection, queue: str, name: str, *arguments: Any, delay: float = 0) -> None:
        """Start the queue's workflow when the transaction commits, unless one of that name has been started before."""
        options = EnqueueOptions(
            queue_name=queue, workflow_name=queue, workflow_id=name, app_version=str(STORE_VERSION)
        )
        if delay:
            options["delay_seconds"] = delay
        self.queues.enqueue_in_transaction(transaction, options, *arguments)

    def insert_new(self, transaction: sa.Connection, table: sa.Table, **row: Any) -> None:
        """Insert a row, unless its key is taken."""
        insert = sqlite.insert(table) if self.engine.name == "sqlite" else postgresql.insert(table)
        transaction.execute(insert.values(row).on_conflict_do_nothing())

    def _migrate(self) -> bool:
        """Returns whether the database was empty."""
        with self.engine.begin() as transaction:
            # The lock serializes nodes that start together.
            if self.engine.name == "sqlite":
                transaction.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                transaction.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            store.create(transaction, checkfirst=True)
            found = transaction.scalar(sa.select(store.c.version))
            if found is None:
                transaction.execute(store.insert().values(version=STORE_VERSION))
            elif found > STORE_VERSION:
                raise Misconfigured(
                    f"The store has version {found}, and this release reads up to {STORE_VERSION}. Upgrade jax2tflite."
                )
            metadata.create_all(transaction)
            _add_missing_columns(transaction)
        DBOS.migrate(self.url)
        return found is None


def _add_missing_columns(transaction: sa.Connection) -> None:
    for table in metadata.tables.values():
        present = {column["name"] for column in sa.inspect(transaction).get_columns(table.name)}
        for column in (column for column in table.columns if column.name not in present):
            definition = sa.schema.CreateColumn(column).compile(transaction)
            transaction.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")


def _engine(text: str) -> sa.Engine:
    if text.startswith("sqlite:///"):
        return _sqlite_engine(text)
    with contextlib.suppress(ValueError, sa.exc.ArgumentError):
        url = sa.make_url(text)
        # After a bare `@`, the rest of a password is taken for the host or the database, which errors quote.
        if url.drivername == "postgresql" and url.database and "@" not in f"{url.host}{url.database}":
            url = url.set(drivername="postgresql+psycopg")
            return sa.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 5})
    raise Misconfigured(
        f"{PREFIX}DATABASE_URL must look like postgresql://user:password@host/database. "
        "Percent-encode the password, with %40 for @, or give it as PGPASSWORD."
    )


def _sqlite_engine(text: str) -> sa.Engine:
    engine = sa.create_engine(text, connect_args={"timeout": 30})
    # SQLite gives a new log and its index the mode of the database, but leaves those that exist as they are.
    Path(str(engine.url.database)).touch(0o600)
    for suffix in ("", "-wal", "-shm"):
        make_private(Path(f"{engine.url.database}{suffix}"))
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
    return engine
