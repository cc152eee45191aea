"""API nodes and workers that share nothing but a real PostgreSQL and a real S3."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import botocore.session
import pytest
from obstore.store import S3Store

from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import Busy
from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.schemas.task import Protections
from jax2tflite.service.hooks.catch_up import is_first
from jax2tflite.service.intake import Intake
from jax2tflite.service.jobs.keeper import Keeper
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings
from tests.service.artifacts import Scaler
from tests.service.harness import Process, Service, Worker, free_ports, gone, held_child, holding, refusal, tool, until

# PostgreSQL will not run as root. It keeps the right to read, since its programs may be under root's home.
KEEP_READING = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
AS_NOBODY = ["setpriv", "--reuid=nobody", *KEEP_READING] if os.geteuid() == 0 else []


class Postgres(Process):
    def __init__(self, folder):
        [self.port] = free_ports(1)
        self.url = f"postgresql://tester@127.0.0.1:{self.port}/postgres"
        if AS_NOBODY:
            shutil.chown(folder, "nobody")
        data = folder / "data"
        initdb = [
            *AS_NOBODY,
            tool("servers/bin/initdb"),
            "-D",
            data,
            "-U",
            "tester",
            "--auth=trust",
            "--no-sync",
            "-E",
            "UTF8",
        ]
        subprocess.run(initdb, check=True, capture_output=True)
        command = [*AS_NOBODY, tool("servers/bin/postgres"), "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        super().__init__(command, folder / "log")

    def start(self):
        return super().start().wait_for(lambda: "ready to accept connections" in self.log.read_text())

    def new_database(self, name):
        subprocess.run([tool("servers/bin/psql"), self.url, "-qc", f"CREATE DATABASE {name}"], check=True)
        return f"{self.url.rpartition('/')[0]}/{name}"

    def crash(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


@pytest.fixture(scope="module")
def postgres():
    with tempfile.TemporaryDirectory() as folder, Postgres(Path(folder)) as server:
        yield server
        server.crash()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    command = [tool("servers/bin/weed"), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    command += ["-master.raftHashicorp", "-master.electionTimeout=1s", *(f"-{name}={ports[name]}" for name in names)]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with Process(command, folder / "log", cwd=folder, env={**os.environ, **keys}) as server:
        signed = ["curl", "-sf", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", ":".join(keys.values())]
        signed += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        server.wait_for(lambda: subprocess.run([*signed, "-X", "PUT", f"{endpoint}/models"]).returncode == 0)
        yield {**keys, "AWS_ENDPOINT": endpoint, "AWS_REGION": "us-east-1"}


class Cluster:
    def __init__(self, api, other_api, *workers):
        self.api, self.other_api, self.workers = api, other_api, workers

    def live_workers(self):
        return [worker for worker in self.workers if worker.process.poll() is None]

    def held_child(self, besides=None):
        return held_child([worker for worker in self.live_workers() if worker is not besides])

    def submit_and_hold(self, artifact):
        with holding():
            return self.api.submit(artifact, parity="off"), *self.held_child()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3, postgres):
    """With the five workers that the tests use up, and one more."""
    folder = tmp_path_factory.mktemp("cluster")
    settings = {"database_url": postgres.url, "storage_url": "s3://models/test", **s3}
    settings |= {"takeover_seconds": 2, "drain_seconds": 0}
    nodes = [Service(folder / f"api{number}", "--no-worker", **settings) for number in range(2)]
    nodes += [Worker(folder / f"worker{number}", **settings) for number in range(6)]
    # All at once on an empty database, so that they race to create the tables.
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(nodes)) as together:
        yield Cluster(*together.map(stack.enter_context, nodes))


def test_any_node_serves_any_job(cluster, s3, scaler):
    with ThreadPoolExecutor() as clients:
        jobs = list(
            clients.map(lambda api: api.submit(scaler.artifact, parity="off"), [cluster.api, cluster.other_api] * 3)
        )
    assert [job["cached"] for job in jobs].count(False) == 1
    for job in jobs:
        scaler.check(cluster.other_api.model(job))
    assert cluster.api.http.get("/readyz").json()["workers"] == len(cluster.live_workers())
    assert cluster.api.http.get("/v1/jobs?kind=convert&status=succeeded").json()["jobs"]

    bucket = S3Store(
        "models",
        config=s3,
        client_options={"allow_http": True},
    )
    before = len(bucket.list("test").collect())
    for job in jobs:
        cluster.api.http.delete(job["links"]["self"])
    assert len(bucket.list("test").collect()) <= before - 2


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_requests_that_arrive_together_do_not_overfill_the_queue(database, postgres, tmp_path, monkeypatch):
    url = postgres.new_database("admission") if database == "postgresql" else None
    node = Node(Settings(data_dir=tmp_path, database_url=url, queue_length=5))
    together, put = threading.Barrier(12), node.files.put
    monkeypatch.setattr(node.files, "put", lambda *arguments: (put(*arguments), together.wait(60)))

    def submit(content):
        with node.scratch.folder() as folder, Intake(folder, 100) as intake, contextlib.suppress(Busy):
            intake.begin("artifact", "")
            intake.write(bytes([content]))
            return node.ledger.submit(intake.submission("convert", Options(), None))

    with ThreadPoolExecutor(together.parties) as clients:
        jobs = list(clients.map(submit, range(together.parties)))
    assert (len(list(filter(None, jobs))), node.ledger.backlog()["queued"], len(node.files.runs())) == (5, 5, 5)


def test_a_model_version_is_taken_up_in_one_way_only(postgres, tmp_path):
    database = Node(Settings(data_dir=tmp_path, database_url=postgres.new_database("sightings"))).database
    version, created_at = ModelVersion(name="a model", version="1"), 1_800_000_000.123
    firsts = [is_first(database, version, created_at, missed=missed) for missed in (True, False, True)]
    assert firsts == [True, False, True]
    assert is_first(database, version, created_at + 1, missed=False)


def test_a_worker_aborts_the_uploads_that_a_killed_process_left(s3, tmp_path, monkeypatch):
    keys = {name.lower(): s3[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    client = botocore.session.Session().create_client("s3", s3["AWS_REGION"], endpoint_url=s3["AWS_ENDPOINT"], **keys)
    abandoned, arriving, anothers = (
        f"{prefix}/v1/runs/{int(time.time() - age):08x}{24 * '0'}/inputs/artifact-1"
        for prefix, age in (("uploads", 86400), ("uploads", 0), ("uploads-of-others", 86400))
    )
    for key in anothers, arriving, abandoned:
        client.create_multipart_upload(Bucket="models", Key=key)

    def unfinished():
        return {upload["Key"] for upload in client.list_multipart_uploads(Bucket="models")["Uploads"]}

    assert abandoned in unfinished()
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    node = Node(Settings(data_dir=tmp_path, storage_url="s3://models/uploads"))
    keeper = Keeper(node, "a worker", Protections(files=False, network=False, signals=False))
    keeper.start({})
    keeper.stop()  # Each chore is done at least once.
    assert unfinished() == {arriving, anothers}


def test_a_job_outlives_a_crash_of_postgresql(cluster, postgres, scaler):
    job, worker, child = cluster.submit_and_hold(scaler.artifact)
    postgres.crash()
    refusal(cluster.api.http.get("/readyz"), 503, "unavailable")
    refusal(cluster.api.convert(Scaler().artifact), 503, "unavailable")
    child.resume()
    until(lambda: len(worker.events("the database failed")) >= 3)  # For longer than a takeover waits.
    postgres.start()
    scaler.check(cluster.api.model(job))
    assert not any(worker.events("taking over") for worker in cluster.workers)


def test_a_worker_that_was_only_paused_gives_way(cluster, scaler):
    job, worker, child = cluster.submit_and_hold(scaler.artifact)
    worker.process.suspend()
    scaler.check(cluster.api.model(job))
    worker.process.resume()
    until(lambda: gone(child))
    scaler.check(cluster.api.model(job))


def test_a_job_outlives_one_worker_that_stops_and_one_that_dies(cluster, scaler):
    job, stopping, _ = cluster.submit_and_hold(scaler.artifact)
    with holding():
        stopping.process.terminate()
        dying, _ = cluster.held_child(besides=stopping)
    assert stopping.process.wait() == 0
    dying.kill()
    scaler.check(cluster.api.model(job))
    [attempt] = [
        run["attempt"] for each in cluster.workers for run in each.events("run finished") if run["job"] == job["id"]
    ]
    assert attempt == 2


def test_a_job_that_keeps_killing_workers_fails_for_good(cluster, scaler):
    with holding():
        job = cluster.api.submit(scaler.artifact, parity="off")
        for _ in range(3):
            cluster.held_child()[0].kill()
    job = cluster.api.finish(job)
    assert (job["status"], job["problem"]["code"]) == ("failed", "limit_exceeded")
    scaler.check(cluster.api.convert(scaler.artifact, parity="off").content)
