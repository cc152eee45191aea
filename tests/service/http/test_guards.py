"""Tokens and limits, on a service whose limits are small enough to reach."""

import httpx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax2tflite
from jax2tflite.schemas.problem import Unauthorized
from tests.service.artifacts import Scaler, X, endless, npz
from tests.service.harness import Service, cli, refusal, until
from tests.support import export

SECRET = "a-token-for-this-test"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    limits = {"limit_ops": 200, "limit_nesting": 6, "limit_samples_bytes": 1 << 20, "upload_bytes": 1 << 20}
    queue = {"concurrency": 1, "queue_length": 1, "retention_seconds": 3}
    with Service(tmp_path_factory.mktemp("guarded"), tokens=f"{SECRET}, second", **limits, **queue) as service:
        yield service


def test_all_but_the_probes_and_docs_need_a_token(guarded):
    routes = guarded.http.get("/openapi.json").json()["paths"]
    closed = [(method, path) for path in routes if path.startswith(("/v1", "/metrics")) for method in routes[path]]
    closed.remove(("post", "/v1/hooks/mlflow"))
    assert len(closed) > 10
    with httpx.Client(base_url=guarded.url) as stranger:
        for method, path in closed:
            for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}:
                response = stranger.request(method, path, headers=headers)
                refusal(response, 401, "unauthorized")
                assert response.headers["WWW-Authenticate"] == "Bearer"
        assert [stranger.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200, 200, 200]
        assert stranger.get("/v1/jobs", headers={"Authorization": "Bearer second"}).status_code == 200


def test_with_tokens_any_name_and_origin_will_do(guarded):
    headers = {"Host": "convert.example", "Origin": "https://site.example"}
    assert guarded.http.get("/v1/jobs", headers=headers).status_code == 200


def test_the_command_line_sends_its_token(guarded, scaler, tmp_path):
    (artifact := tmp_path / "a.jaxexport").write_bytes(scaler.artifact)
    assert "JAX2TFLITE_TOKEN" in cli("inspect", artifact, server=guarded.url).stderr
    assert cli("inspect", artifact, server=guarded.url, token=SECRET).returncode == 0


def test_the_python_api_has_the_service_do_the_work(guarded):
    def scale(params, x):
        return {"y": x * params["by"]}

    params, there = {"by": np.float32([1, 2, 3])}, {"server": guarded.url, "token": SECRET}
    model = jax2tflite.convert(scale, params, X, weights=params, samples=X, gradient=False, **there)
    assert (model.report.verdict, model.report.backend) == ("pass", "direct")
    np.testing.assert_array_equal(model(X)["y"], X * [1, 2, 3])
    assert ["scale.jaxexport"] in [job["artifacts"] for job in guarded.http.get("/v1/jobs").json()["jobs"]]
    with pytest.raises(jax2tflite.ParityError) as raised:
        jax2tflite.verify(lambda x: {"y": x}, model, X, **there)
    assert raised.value.failing_inputs["x"].shape == X.shape
    with pytest.raises(Unauthorized):
        jax2tflite.inspect(scale, params, X, server=guarded.url)


def test_no_secret_reaches_the_child(guarded, scaler):
    job, child = guarded.submit_and_hold(scaler.artifact)
    assert SECRET in str(guarded.process.environ())
    assert SECRET not in str(child.environ())
    child.resume()
    scaler.check(guarded.model(job))


@pytest.mark.parametrize("body", [bytes(2 << 20), (bytes(1 << 16) for _ in range(32))], ids=["declared", "chunked"])
def test_upload_size(guarded, body):
    assert "JAX2TFLITE_UPLOAD_BYTES" in refusal(guarded.convert(body), 413, "too_large")


def test_unpacked_samples(guarded):
    artifact = export(lambda x: x + 1, np.zeros(1 << 20, np.float32))
    files = {"artifact": artifact, "samples": npz(np.savez_compressed, x=np.zeros(1 << 20, np.float32))}
    refusal(guarded.http.post("/v1/convert", files=files), 422, "limit_exceeded")


def long_chain(x):
    for _ in range(300):
        x = jnp.sin(x)
    return x


def nested(x, depth=8):
    return jax.lax.cond(x[0, 0] > depth, lambda x: nested(x, depth - 1), jnp.sin, x) if depth else x


@pytest.mark.parametrize(
    "function",
    [long_chain, nested, lambda x: jnp.cumsum(jnp.broadcast_to(x[0, 0], (1 << 20, 1 << 20)), axis=1)],
    ids=["ops", "nesting", "shapes"],
)
def test_what_an_artifact_demands(guarded, function):
    refusal(guarded.convert(export(function, X)), 422, "limit_exceeded")


def test_a_full_queue_refuses_new_work_and_loses_none(guarded, scaler):
    running = guarded.submit(endless())
    until(lambda: guarded.job(running)["status"] == "running")
    waiting = guarded.submit(scaler.artifact, parity="off")
    response = guarded.convert(Scaler().artifact)
    refusal(response, 429, "busy")
    assert int(response.headers["Retry-After"]) > 0
    assert guarded.submit(scaler.artifact, parity="off")["cached"]
    guarded.http.delete(running["links"]["self"])
    scaler.check(guarded.model(waiting))


def test_jobs_expire_with_their_files(guarded, scaler):
    job = guarded.finish(guarded.submit(scaler.artifact, parity="off"))
    assert job["expires_at"] > job["finished_at"]
    until(lambda: guarded.http.get(job["links"]["self"]).status_code == 404, pause=0.25)
    until(lambda: not any((guarded.data / "files/v1/runs").iterdir()))
