"""One node, and what a machine may do to it."""

import contextlib
import http.client
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jax2tflite.schemas.report import Report
from tests.service.artifacts import Scaler, X, run
from tests.service.harness import Process, Service, cli, gone, holding, needs, refusal, until
from tests.service.jobs.nodes import copy_version_1


@pytest.fixture(scope="module")
def node(tmp_path_factory, receiver):
    callbacks = {"callback_prefixes": receiver.url, "callback_secret": receiver.secret}
    with Service(
        tmp_path_factory.mktemp("node"), concurrency=1, takeover_seconds=2, drain_seconds=20, **callbacks
    ) as node:
        yield node


def test_nothing_is_lost_to_kill_9_of_the_whole_service(node, receiver, tmp_path):
    done, running, queued = Scaler(), Scaler(), Scaler()
    receiver.statuses["/owed"] = [500] * 2
    jobs = [node.finish(node.submit(done.artifact, parity="off", callback_url=f"{receiver.url}/owed"))]
    jobs.append(node.submit_and_hold(running.artifact)[0])
    jobs.append(node.submit(queued.artifact, parity="off"))
    assert len(receiver.requests["/owed"]) < 3
    [scratch] = (node.data / "scratch").iterdir()
    orphan, arriving = (node.data / "files/v1/runs" / f"{int(time.time() - age):08x}{24 * '0'}" for age in (86400, 0))
    for folder in orphan, arriving:
        folder.mkdir()
        (folder / "half#1").touch()

    descendants = node.kill()
    until(lambda: all(map(gone, descendants)))
    (artifact := tmp_path / "a.jaxexport").write_bytes(done.artifact)
    with ThreadPoolExecutor() as background:
        retrying = background.submit(cli, "convert", artifact, "-o", tmp_path / "a", "--parity=off", server=node.url)
        node.start()

    assert retrying.result().returncode == 0
    for scaler, job in zip((done, running, queued), jobs):
        scaler.check(node.model(job))
    until(lambda: len(receiver.requests["/owed"]) == 3)
    assert (scratch.exists(), orphan.exists(), arriving.exists()) == (False, False, True)


def test_a_client_that_hangs_up_is_not_counted_as_a_failure(node, scaler):
    def statuses():
        return [line["status"] for line in node.events("request") if line["path"] == "/v1/convert"]

    before = len(statuses())
    with holding(), contextlib.closing(http.client.HTTPConnection(node.url.removeprefix("http://"))) as client:
        client.request("POST", "/v1/convert?parity=off", scaler.artifact)
        child = node.held_child()
    assert until(lambda: statuses()[before:]) == [499]
    assert 'route="/v1/convert",status="499"} 1' in node.http.get("/metrics").text
    child.resume()
    job = node.submit(scaler.artifact, parity="off")
    assert job["cached"]
    scaler.check(node.model(job))


def test_sigterm_finishes_what_runs_and_keeps_what_does_not(node):
    quick, stuck = Scaler(), Scaler()
    with ThreadPoolExecutor() as clients:
        with holding():
            first = clients.submit(node.convert, quick.artifact, parity="off")
            child = node.held_child()
        second = clients.submit(node.convert, stuck.artifact, parity="off")
        until(lambda: node.http.get("/v1/jobs?status=queued").json()["jobs"])
        node.process.terminate()
        until(lambda: node.events("draining"))
        child.resume()
    quick.check(first.result().raise_for_status().content)
    refusal(second.result(), 503, "unavailable")
    assert node.process.wait() == 0

    node.start()
    stuck.check(node.model({"links": {"self": f"/v1/jobs/{second.result().headers['X-Job-Id']}"}}))


@pytest.fixture
def small_disk(tmp_path):
    """A service whose disk outlives it, a function that fills the disk, and the file that it fills it with."""
    namespace = ["unshare", "--map-root-user", "--mount"]
    needs(subprocess.run([*namespace, "true"]).returncode == 0, "user namespaces, to mount a small disk")
    data = tmp_path / "node/data"
    script = 'mount -t tmpfs -o size=32m tmpfs "$0" && echo mounted && exec sleep infinity'
    node = Service(data.parent)
    with Process([*namespace, "sh", "-c", script, data], tmp_path / "log") as holder:
        holder.wait_for(holder.log.read_text)
        node.command[:0] = ["nsenter", f"--target={holder.process.pid}", "--user", "--mount", "--preserve-credentials"]
        ballast = Path(f"/proc/{holder.process.pid}/root{data}/ballast")

        def fill():
            with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 16))

        yield node, fill, ballast


def test_a_full_disk_delays_a_job_and_refuses_new_ones(small_disk):
    node, fill, ballast = small_disk
    accepted, refused = Scaler(), Scaler()
    with node:
        job, child = node.submit_and_hold(accepted.artifact)
        fill()
        assert "disk is full" in refusal(node.convert(refused.artifact), 503, "unavailable")
        child.resume()
        until(lambda: fill() or node.events("storage failed")[1:])
        refusal(node.http.get(f"{job['links']['self']}/model"), 409, "not_ready")

        ballast.unlink()
        accepted.check(node.model(job))
        refused.check(node.convert(refused.artifact, parity="off").content)


def test_a_node_starts_on_a_full_disk_and_deletes_jobs_or_says_why_not(small_disk, scaler):
    node, fill, ballast = small_disk
    fill()
    assert Process.start(node).process.wait() == 2
    [message] = node.log.read_text().splitlines()
    assert "disk is full" in message
    ballast.unlink()

    with node:
        jobs = [node.finish(node.submit(scaler.artifact, parity="off")) for _ in range(4)]
        for job in jobs[:2]:
            fill()
            assert node.http.delete(job["links"]["self"]).status_code == 204
    fill()
    with node:
        scaler.check(node.model(jobs[2]))
        for job in jobs[2:]:
            fill()
            assert node.http.delete(job["links"]["self"]).status_code == 204
        assert node.http.get("/v1/jobs").json()["jobs"] == []


@pytest.mark.parametrize(
    ("link", "damage"), [("report", Path.unlink), ("model", lambda path: path.write_bytes(b"cut"))]
)
def test_a_lost_result_harms_only_its_download_and_is_made_anew(node, link, damage):
    scaler = Scaler()
    jobs = [node.finish(node.submit(scaler.artifact, parity="off", filename=name)) for name in ("first", "second")]
    [stored] = (node.data / "files").rglob(jobs[0]["files"][link]["sha256"])
    damage(stored)
    assert node.http.get("/v1/jobs?limit=2").json()["jobs"] == jobs[::-1]
    assert node.http.get("/page/jobs").status_code == 200
    assert "Submit the request again" in refusal(node.http.get(jobs[0]["links"][link]), 409, "no_result")
    again = node.submit(scaler.artifact, parity="off", filename="first")
    assert not again["cached"]
    scaler.check(node.model(again))


def test_a_newer_releases_store_is_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript("CREATE TABLE jax2tflite_store (version); INSERT INTO jax2tflite_store VALUES (99)")
        result = cli("worker", "--data-dir", tmp_path)
        assert (result.returncode, "version 99" in result.stderr) == (2, True)
        assert database.execute("SELECT name FROM sqlite_master").fetchall() == [("jax2tflite_store",)]


def test_a_store_of_version_1_still_opens(tmp_path):
    node = Service(tmp_path, retention_seconds=10**10, takeover_seconds=1)
    copy_version_1(node.data)
    with node:
        assert (node.data / "files/database-id").exists()
        running, done = node.http.get("/v1/jobs").json()["jobs"]
        assert Report.model_validate_json(node.http.get(done["links"]["report"]).content).verdict == "pass"
        for factor, job in (2, done), (3, running):
            np.testing.assert_array_equal(run(node.model(job), x=X)["y"], factor * X)
