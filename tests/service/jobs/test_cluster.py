"""API nodes and workers that share nothing but a real PostgreSQL and a real S3."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import botocore.session
import httpx
import pytest
from obstore.store import S3Store

from jax2tflite.schemas.problem import Busy
from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.hooks.catch_up import is_first
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings
from tests.service.artifacts import Scaler
from tests.service.harness import (
    TIMEOUT,
    Service,
    Worker,
    free_ports,
    gone,
    held_child,
    holding,
    refusal,
    suspended,
    until,
)
from tests.service.jobs.nodes import accept, maintenance_of


class Cluster:
    def __init__(self, worker_url, api, other_api, *workers):
        self.worker_url = worker_url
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
    nodes += [Worker(folder / f"worker{number}", **settings) for number in range(5)]
    [port] = free_ports(1)
    nodes.append(Worker(folder / "watched", arguments=("worker", "--metrics-port", port), **settings))
    # All at once on an empty database, so that they race to create the tables.
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(nodes)) as together:
        yield Cluster(f"http://127.0.0.1:{port}", *together.map(stack.enter_context, nodes))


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
        with contextlib.suppress(Busy):
            return accept(node, bytes([content]))

    with ThreadPoolExecutor(together.parties) as clients:
        jobs = list(clients.map(submit, range(together.parties)))
    assert (len(list(filter(None, jobs))), node.jobs.backlog()["queued"], len(node.files.runs())) == (5, 5, 5)


def test_a_model_version_is_converted_once_if_both_delivered_and_found(postgres, tmp_path):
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
    maintenance = maintenance_of(node)
    maintenance.start({})
    maintenance.stop()  # Each periodic task runs at least once.
    assert unfinished() == {arriving, anothers}


def test_a_job_outlives_a_crash_of_postgresql(cluster, postgres, scaler):
    job, worker, child = cluster.submit_and_hold(scaler.artifact)
    assert httpx.get(f"{cluster.worker_url}/readyz", timeout=TIMEOUT).status_code == 200
    postgres.crash()
    refusal(httpx.get(f"{cluster.worker_url}/readyz", timeout=TIMEOUT), 503, "unavailable")
    assert "jax2tflite_run_seconds" in httpx.get(f"{cluster.worker_url}/metrics", timeout=TIMEOUT).text
    refusal(cluster.api.http.get("/readyz"), 503, "unavailable")
    refusal(cluster.api.convert(Scaler().artifact), 503, "unavailable")
    child.resume()
    until(lambda: len(worker.events("the database failed")) >= 3)  # For longer than a takeover waits.
    postgres.start()
    scaler.check(cluster.api.model(job))
    assert not any(worker.events("taking over") for worker in cluster.workers)


def test_a_worker_that_was_only_paused_loses_its_lease(cluster, scaler):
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


def test_a_hung_s3_blocks_neither_probes_nor_status_nor_shutdown(tmp_path, s3, seaweedfs, scaler):
    with Service(tmp_path, storage_url="s3://models/hung", drain_seconds=0, **s3) as node:
        done = node.finish(node.submit(scaler.artifact, parity="off", filename="first"))
        renamed = node.submit(scaler.artifact, parity="off", filename="second")
        stuck, child = node.submit_and_hold(Scaler().artifact)
        with suspended(seaweedfs.process), contextlib.ExitStack() as opened:
            child.resume()
            refusal(node.http.get("/readyz"), 503, "unavailable")

            def send(*request):
                client = opened.enter_context(contextlib.closing(HTTPConnection(node.url.removeprefix("http://"))))
                client.request(*request)
                return client

            # More than the server has threads for.
            clients = [send("POST", "/v1/convert", b"a"), *(send("GET", done["links"]["model"]) for _ in range(49))]
            # On a new connection, which the server accepts after all of those.
            assert json.load(send("GET", renamed["links"]["self"]).getresponse()) == renamed
            assert len(node.http.get("/v1/jobs").json()["jobs"]) == 3
            # So neither answer had to wait for a download to give up its thread.
            assert not [line for line in node.events("request") if line["path"] == done["links"]["model"]]
            node.process.terminate()
            assert node.process.wait(TIMEOUT) == 0
            assert {client.getresponse().status for client in clients} == {503}
        node.start()
        assert node.finish(stuck)["status"] == "succeeded"
        assert [run["attempt"] for run in node.events("run started")] == [1]
