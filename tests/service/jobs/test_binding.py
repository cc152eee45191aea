"""A store and a database are used only with each other."""

import os
import re
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from obstore.store import from_url

from jax2tflite.execution.settings import Misconfigured
from jax2tflite.service.jobs.database import identity, jobs, runs
from jax2tflite.service.jobs.files import OWNER
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings
from tests.service.harness import cli, free_ports
from tests.service.jobs.nodes import STORE_V1, accept, copy_version_1, maintenance_of


@pytest.fixture
def new_store(s3):
    with mock.patch.dict(os.environ, s3):
        yield lambda: f"s3://models/{secrets.token_hex(4)}"


@pytest.fixture
def new_database(postgres):
    return lambda: postgres.new_database(f"binding_{secrets.token_hex(4)}")


@pytest.fixture
def start(tmp_path):
    return lambda database=None, store=None, data=tmp_path: Node(
        Settings(data_dir=data, database_url=database, storage_url=store)
    )


def bucket(url):
    return from_url(url, client_options={"allow_http": True})


def upload_version_1(url):
    for file in filter(os.path.isfile, (STORE_V1 / "files").rglob("*")):
        bucket(url).put(str(file.relative_to(STORE_V1 / "files")), file)
    return url


def test_a_bound_pair_refuses_another_store_or_database(start, new_database, new_store):
    database, store = new_database(), new_store()
    start(database, store)
    for other in None, new_database():
        with pytest.raises(Misconfigured, match="store belongs to another database"):
            start(other, store)
    for other in None, new_store():
        with pytest.raises(Misconfigured, match="database belongs to another store"):
            start(database, other)
    assert accept(start(database, store), b"a").status == "queued"


@pytest.mark.parametrize("shared", ["database", "store"])
def test_of_databases_that_start_together_one_wins(start, new_database, new_store, shared):
    database, store = new_database(), new_store()
    pairs = [(database, new_store()) if shared == "database" else (new_database(), store) for _ in range(3)]
    with ThreadPoolExecutor() as together:
        starts = [together.submit(start, *pair) for pair in pairs]
    assert sorted(type(each.exception() or each.result()).__name__ for each in starts) == [
        *["Misconfigured"] * 2,
        "Node",
    ]


def test_an_earlier_releases_bucket_opens_with_its_own_database_alone(start, new_store, s3, tmp_path):
    store, data = upload_version_1(new_store()), copy_version_1(tmp_path / "v1", with_files=False)
    refused = cli("worker", "--data-dir", tmp_path, storage_url=store, **s3)
    assert (refused.returncode, "JAX2TFLITE_DATABASE_URL" in refused.stderr) == (2, True), refused.stderr
    with pytest.raises(Misconfigured, match="another database's jobs"):
        start(None, store)
    with pytest.raises(Misconfigured, match="database belongs to another store"):
        start(None, new_store(), data)
    assert len(start(None, store, data).files.runs()) == 2


def test_a_data_folder_that_lost_its_database_keeps_its_files(start, tmp_path):
    shutil.copytree(STORE_V1 / "files", tmp_path / "files")
    for _ in range(2):
        with pytest.raises(Misconfigured, match="another database's jobs") as refused:
            start()
    (tmp_path / "files" / OWNER).write_text(re.findall(r"write (\w+) to", str(refused.value))[0] + "\n")
    assert len(start().files.runs()) == 2


def test_an_earlier_releases_data_folder_opens_with_nothing_but_orphans(start, tmp_path):
    node = start(data=copy_version_1(tmp_path))
    with node.database.engine.begin() as transaction:
        for table in jobs, runs, identity:
            transaction.execute(table.delete())
    (tmp_path / "files" / OWNER).unlink()
    assert start().files.owner()


def test_a_store_that_lost_its_id_is_known_by_its_runs(start, new_store):
    node = start(None, store := new_store())
    accept(node, b"a")
    owner = node.files.owner()
    bucket(store).delete(OWNER)
    assert start(None, store).files.owner() == owner


def test_a_running_worker_deletes_nothing_once_its_store_is_anothers(start, new_store):
    node = start(None, store := new_store())
    bucket(upload_version_1(store)).put(OWNER, b"another")
    with pytest.raises(Misconfigured):
        maintenance_of(node)._delete_orphans()
    assert len(node.files.runs()) == 2


def test_a_node_that_started_without_its_store_checks_it_before_use(start, new_store, tmp_path):
    ours, anothers = new_store(), new_store()
    start(None, anothers, tmp_path / "another")
    with mock.patch.dict(os.environ, AWS_ENDPOINT=f"http://127.0.0.1:{free_ports(1)[0]}"):
        nodes = [start(None, store, tmp_path / name) for name, store in (("right", ours), ("wrong", anothers))]
    for node, store in zip(nodes, (ours, anothers)):
        node.files._store = node.files._quick_store = bucket(store)  # The store is back.
    assert accept(nodes[0], b"a").status == "queued"
    with pytest.raises(OSError, match="another database"):
        accept(nodes[1], b"a")


@pytest.mark.parametrize("password", ["p@hunter2", "p@hunter2:x", "p@hunter2/x", "p@hunter2?x"])
def test_a_password_that_breaks_the_databases_url_is_not_quoted(start, password):
    with pytest.raises(Misconfigured, match="Percent-encode") as refused:
        start(f"postgresql://me:{password}@localhost/jobs")
    assert "hunter2" not in str(refused.value)
