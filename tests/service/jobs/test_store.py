"""Who can read the store, how long a job stays in it, and which results it gives out again."""

import hashlib
import os
import shutil
import sqlite3
import time
from datetime import timedelta
from unittest import mock

import pytest
import sqlalchemy as sa

from jax2tflite.execution import fingerprint
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import REPORT, Outcome
from jax2tflite.service.jobs.database import jobs, runs, workers
from jax2tflite.service.jobs.leases import Lease
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings
from tests.service.jobs.nodes import accept, copy_version_1, maintenance_of


def finish_queued(node):
    with node.database.engine.connect() as connection:
        run = connection.execute(sa.select(runs.c.id).filter_by(status="queued")).scalar_one()
    Lease.acquire(node.database, run).finish(Outcome(repeatable=True), {}, None)


@pytest.mark.parametrize("earlier", [False, True], ids=["empty", "from an earlier release"])
def test_other_accounts_can_open_nothing_in_a_data_folder_that_exists(tmp_path, earlier, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    (data := tmp_path / "data").mkdir()
    if earlier:
        (copy_version_1(data) / "scratch").mkdir()
        database = sqlite3.connect(data / "jobs.sqlite")  # While it is open, so are its log and its index.
        request.addfinalizer(database.close)
        database.executescript("PRAGMA journal_mode=WAL; DELETE FROM jax2tflite_workers")
    accept(Node(Settings(data_dir=data)), b"a")
    modes = {path.name: path.stat().st_mode & 0o077 for path in data.iterdir()}
    assert modes == dict.fromkeys(["files", "scratch", "jobs.sqlite", "jobs.sqlite-wal", "jobs.sqlite-shm"], 0)
    assert data.stat().st_mode & 0o777 == 0o755


def test_a_job_keeps_the_retention_of_the_node_that_accepted_it(tmp_path, postgres):
    place = {"data_dir": tmp_path, "database_url": postgres.new_database("retention")}
    long, short = (Node(Settings(**place, retention_seconds=seconds)) for seconds in (3600, 1))
    kept, expired = accept(long, b"a"), accept(short, b"a")
    finish_queued(short)
    shown = short.jobs.get(kept.id)
    assert round((shown.expires_at - shown.finished_at) / timedelta(seconds=1)) == 3600
    assert long.jobs.get(expired.id).expires_at < shown.expires_at
    with mock.patch("time.time", return_value=time.time() + 60):
        maintenance_of(short)._expire()
    assert [job.id for job in long.jobs.page(9, None, None, []).jobs] == [kept.id]


def test_postgresql_tables_of_an_earlier_release_get_the_new_columns(tmp_path, postgres):
    settings = Settings(data_dir=tmp_path, database_url=postgres.new_database("earlier"))
    job = accept(node := Node(settings), b"a")
    with node.database.engine.begin() as transaction:
        transaction.exec_driver_sql("ALTER TABLE jax2tflite_jobs DROP retention_seconds")
        transaction.exec_driver_sql("ALTER TABLE jax2tflite_runs DROP report; DROP TABLE jax2tflite_identity")
    (tmp_path / "files/database-id").unlink()
    (node := Node(settings)).jobs.backfill_old_jobs()
    finish_queued(node)
    assert node.jobs.get(job.id).status == "succeeded"


def test_an_earlier_releases_jobs_keep_the_expiry_and_the_names_that_the_api_showed(tmp_path):
    worker = Node(Settings(data_dir=copy_version_1(tmp_path), retention_seconds=1))
    maintenance_of(worker)._expire()
    [done] = worker.jobs.page(9, None, "succeeded", []).jobs
    # As if the job had joined a run of other files, whose report names them.
    [stored] = tmp_path.rglob(done.files["report"].sha256)
    report = Report.model_validate_json(stored.read_bytes())
    name_files(report, [])
    stored.write_text(report.model_dump_json())
    with worker.database.engine.begin() as transaction:
        transaction.execute(jobs.update().values(artifacts=["mine.jaxexport"]))

    Node(Settings(data_dir=tmp_path, retention_seconds=10**10)).jobs.backfill_old_jobs()
    maintenance_of(worker)._expire()
    job, content = worker.jobs.read(done.id, REPORT)
    content = b"".join(content)
    assert Report.model_validate_json(content).artifacts == ["mine.jaxexport"]
    assert hashlib.sha256(content).hexdigest() == job.files["report"].sha256


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """Makes this process see a changed source file or library, as one that is started after an upgrade does."""
    package = tmp_path / "package"
    shutil.copytree(fingerprint._PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    version = fingerprint.metadata.version

    def upgrade(what):
        monkeypatch.setattr(fingerprint, "_PACKAGE", package)
        if "/" in what:
            with (package / what).open("a") as file:
                file.write("\n")
        monkeypatch.setattr(fingerprint.metadata, "version", lambda name: version(name) + "+1" * (name == what))
        fingerprint.fingerprint.cache_clear()

    yield upgrade
    fingerprint.fingerprint.cache_clear()


@pytest.mark.parametrize(
    ("what", "cached"),
    [("pytest", True), ("emitter/compiler.py", False), ("jaxlib", False), ("ai-edge-litert", False)],
)
def test_a_result_is_reused_only_by_the_same_code_and_libraries(tmp_path, upgrade, what, cached):
    accept(node := Node(settings := Settings(data_dir=tmp_path / "data")), b"a")
    finish_queued(node)
    upgrade(what)
    assert accept(Node(settings), b"a").cached == cached


def test_a_result_of_a_worker_with_other_code_is_not_reused(tmp_path, upgrade):
    accept(node := Node(Settings(data_dir=tmp_path / "data")), b"a")
    upgrade("emitter/compiler.py")
    finish_queued(node)
    with node.database.engine.connect() as connection:
        assert connection.scalars(sa.select(runs.c.key)).all() == [None]


def test_only_a_worker_that_misses_our_own_rounds_is_taken_for_dead(tmp_path):
    """A round may take any time, as when this process or the database stalls, so time alone proves nothing."""
    node = Node(Settings(data_dir=tmp_path, takeover_seconds=1e-9))
    maintenance_of(node, "silent").heartbeat()
    observer = maintenance_of(node)

    def is_registered_after(rounds):
        for _ in range(rounds):
            observer._watch_workers()
        with node.database.engine.connect() as connection:
            return "silent" in connection.scalars(sa.select(workers.c.id)).all()

    assert is_registered_after(10) and not is_registered_after(1)
