import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.artifacts import X, endless, npz
from tests.service.harness import gone, holding, job_processes, refusal, until


def runs_started(service):
    return len(service.events("run started"))


def test_a_job_is_submitted_awaited_and_deleted(service, scaler):
    response = service.http.post("/v1/jobs?parity=off", content=scaler.artifact)
    job = response.json()
    assert (response.status_code, response.headers["Location"]) == (202, f"/v1/jobs/{job['id']}")
    scaler.check(service.model(job))
    [run] = [event["run"] for event in service.events("job accepted") if event["job"] == job["id"]]
    folder = service.data / "files/v1/runs" / run
    until(lambda: not (folder / "inputs").exists())
    assert any(folder.iterdir())

    assert service.http.delete(job["links"]["self"]).status_code == 204
    refusal(service.http.get(job["links"]["self"]), 404, "not_found")
    assert not folder.exists()


def test_a_running_job_shows_its_stage_and_dies_when_cancelled(service):
    job = service.submit(endless())
    assert until(lambda: service.job(job, wait=0.1)["stage"])
    processes = [
        process for _, child in job_processes([service]) for process in (child, *child.children(recursive=True))
    ]
    assert processes
    refusal(service.http.get(f"{job['links']['self']}/model"), 409, "not_ready")

    assert service.http.delete(job["links"]["self"]).json()["status"] == "cancelled"
    until(lambda: all(map(gone, processes)))
    assert service.job(job)["status"] == "cancelled"
    refusal(service.http.get(f"{job['links']['self']}/model"), 409, "no_result")


def test_cancelling_never_deletes(service, scaler):
    def cancel(job):
        return service.http.post(f"{job['links']['self']}/cancel").raise_for_status().json()["status"]

    running, _ = service.submit_and_hold(scaler.artifact)
    assert [cancel(running), cancel(running)] == ["cancelled", "cancelled"]
    finished = service.finish(service.submit(scaler.artifact, parity="off"))
    assert cancel(finished) == "succeeded"
    scaler.check(service.model(finished))


def test_jobs_that_share_a_run_keep_their_own_names(service, scaler):
    for name in ("first", "second"):
        job = service.finish(service.submit(scaler.artifact, parity="off", filename=f"{name}.jaxexport"))
        report = service.http.get(job["links"]["report"])
        assert job["artifacts"] == report.json()["artifacts"] == [f"{name}.jaxexport"]
        assert job["files"]["report"]["sha256"] == hashlib.sha256(report.content).hexdigest()
        assert f'"{name}.tflite"' in service.http.get(job["links"]["model"]).headers["Content-Disposition"]
    assert job["cached"]
    assert "first" not in report.text


def test_an_identical_request_gets_the_stored_result(service, scaler):
    def submit(name="a.jaxexport", sample=X, **options):
        files = {"artifact": (name, scaler.artifact), "samples": npz(x=sample)}
        return service.http.post("/v1/jobs", files=files, data={"parity": "off", **options}).json()

    first = submit()
    model = service.model(first)
    again = submit(name="b.jaxexport", numerics="fast")
    assert (first["cached"], again["cached"], again["status"]) == (False, True, "succeeded")
    for other in submit(sample=X + 1), submit(numerics="strict"):
        assert not service.finish(other)["cached"]

    service.http.delete(first["links"]["self"])
    assert service.model(again) == model


def test_identical_concurrent_requests_share_one_run(service, scaler):
    before = runs_started(service)
    with ThreadPoolExecutor(8) as clients:
        responses = list(clients.map(lambda _: service.convert(scaler.artifact, parity="off"), range(8)))
    assert len({response.headers["X-Job-Id"] for response in responses}) == 8
    [model] = {response.content for response in responses}
    scaler.check(model)
    assert runs_started(service) == before + 1


def test_cancelling_one_job_leaves_the_run_to_the_other(service, scaler):
    first, child = service.submit_and_hold(scaler.artifact)
    second = service.submit(scaler.artifact, parity="off")
    service.http.delete(first["links"]["self"])
    child.resume()
    scaler.check(service.model(second))
    assert (service.job(first)["status"], service.job(first)["files"]) == ("cancelled", {})


def test_pages_hold_each_job_once_newest_first(service, scaler):
    made = [service.finish(service.submit(scaler.artifact, kind="inspect"))["id"] for _ in range(5)]
    query, seen = {"limit": 2, "kind": "inspect", "status": "succeeded"}, []
    while True:
        page = service.http.get("/v1/jobs", params=query).json()
        assert {(job["kind"], job["status"]) for job in page["jobs"]} == {("inspect", "succeeded")}
        seen += [job["id"] for job in page["jobs"]]
        if not page["next"]:
            break
        query["before"] = page["next"]
    assert seen[:5] == made[::-1]
    assert len(seen) == len(set(seen))


def send_and_hang_up(service, length, body, after):
    with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as client:
        client.sendall(b"POST /v1/convert HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (length, body))
        return after()


def test_a_job_outlives_its_client(service, scaler):
    with holding():
        child = send_and_hang_up(service, len(scaler.artifact), scaler.artifact, service.held_child)
    [job] = service.http.get("/v1/jobs?limit=1").json()["jobs"]
    try:
        until(lambda: any(event["job"] == job["id"] for event in service.events("request")))
    finally:
        child.resume()  # or the tests after this one would wait for the only worker
    scaler.check(service.model(job))


def test_half_an_upload_leaves_nothing(service):
    def spooled():
        return list(service.data.glob("scratch/*/*/inputs/*"))

    until(lambda: not spooled())
    before = len(service.events("job accepted"))
    send_and_hang_up(service, 1 << 20, b"half", lambda: until(spooled))
    until(lambda: not spooled())
    assert len(service.events("job accepted")) == before


@pytest.mark.parametrize("victim", ["child", "forkserver"])
def test_a_job_outlives_kill_9_of_its_process(service, scaler, victim):
    job, child = service.submit_and_hold(scaler.artifact)
    (child if victim == "child" else child.parent()).kill()
    scaler.check(service.model(job))
    assert gone(child)


def test_a_job_that_is_always_killed_fails_and_is_not_cached(service, scaler):
    with holding():
        job = service.submit(scaler.artifact, parity="off")
        for _ in range(3):
            (child := service.held_child()).kill()
            until(lambda child=child: gone(child))
    problem = service.finish(job)["problem"]
    assert (problem["code"], "killed 3 times" in problem["detail"]) == ("limit_exceeded", True)
    scaler.check(service.model(service.submit(scaler.artifact, parity="off")))


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/v1/jobs/%00", 404, "not_found"),
        ("DELETE", f"/v1/jobs/{32 * '0'}", 404, "not_found"),
        ("POST", f"/v1/jobs/{32 * '0'}/cancel", 404, "not_found"),
        ("GET", "/v1/jobs?limit=0", 400, "invalid_option"),
        ("GET", "/v2/jobs", 404, "not_found"),
        ("GET", "/v1/convert", 405, "method_not_allowed"),
    ],
)
def test_every_error_is_a_problem_document(service, method, path, status, code):
    refusal(service.http.request(method, path), status, code)


def test_metrics_and_logs_follow_a_job(service, scaler):
    def read(name, **labels):
        families = text_string_to_metric_families(service.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    before = read("jax2tflite_jobs_total", cached="false")
    job = service.convert(scaler.artifact, parity="off").headers["X-Job-Id"]
    assert read("jax2tflite_jobs_total", cached="false") == before + 1
    assert read("jax2tflite_request_seconds_count", route="/v1/convert", status="200") >= 1
    assert read("jax2tflite_workers") == 1
    for event in ("job accepted", "run started", "run finished", "request"):
        assert until(lambda event=event: [record for record in service.events(event) if record["job"] == job])
