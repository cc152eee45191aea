"""The hook, called by a real `mlflow server` and watched through MLflow's own client."""

import base64
import json
import os
import time
import uuid
from pathlib import Path

import httpx
import numpy as np
import pytest

from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.hooks.mlflow_client import connect
from jax2tflite.service.hooks.signing import sign
from jax2tflite.service.settings import Settings
from tests.service.artifacts import Scaler, X, affine, npz, run
from tests.service.harness import Process, Service, free_ports, refusal, tool, until

SECRET = "the webhook's secret"
RESULT = "jax2tflite.result."


@pytest.fixture(scope="module")
def mlflow_url():
    return f"http://127.0.0.1:{free_ports(1)[0]}"


@pytest.fixture(scope="module")
def hooked(tmp_path_factory, mlflow_url):
    with Service(tmp_path_factory.mktemp("hooked"), mlflow_url=mlflow_url, mlflow_secret=SECRET) as service:
        yield service


@pytest.fixture(scope="module")
def client(tmp_path_factory, mlflow_url, hooked):
    folder = tmp_path_factory.mktemp("mlflow")
    command = [tool("mlflow/bin/mlflow"), "server", "--host", "127.0.0.1", "--port", httpx.URL(mlflow_url).port]
    command += ["--workers", 1, "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http",
        "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
        "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY": base64.urlsafe_b64encode(bytes(32)).decode(),
    }
    with (
        Process(command, folder / "log", cwd=folder, env={**os.environ, **settings}) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", mlflow_url)
        from mlflow import MlflowClient

        server.wait_for(lambda: httpx.get(f"{mlflow_url}/health").is_success)
        client = MlflowClient()
        events = ["model_version.created", "model_version_tag.set"]
        client.create_webhook("jax2tflite", f"{hooked.url}/v1/hooks/mlflow", events, secret=SECRET)
        client.create_registered_model("a model")
        yield client


@pytest.fixture
def register(client, tmp_path):
    """Log files and register them as a new version. `source` may use {run} and {artifacts}."""

    def register(files, source="runs:/{run}/export", **options):
        info = client.create_run("0").info
        write(tmp_path, files)
        client.log_artifacts(info.run_id, tmp_path, "export")
        tags = {f"jax2tflite.{name}": value for name, value in options.items()}
        source = source.format(run=info.run_id, artifacts=info.artifact_uri)
        return client.create_model_version("a model", source, info.run_id, tags)

    return register


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def result_of(client, version):
    def ended():
        tags = client.get_model_version(version.name, version.version).tags
        result = {key.removeprefix(RESULT): value for key, value in tags.items() if key.startswith(RESULT)}
        return result.get("status") not in (None, "queued") and result

    return until(ended, pause=0.2)


def download(uri, folder):
    from mlflow.artifacts import download_artifacts

    return Path(download_artifacts(uri, dst_path=folder)).read_bytes()


def deliver(service, version, *, delivery=None, secret=SECRET, age=0):
    body = json.dumps({"entity": "model_version", "action": "created", "data": version}).encode()
    delivery, timestamp = delivery or str(uuid.uuid4()), str(int(time.time() - age))
    signature = sign(secret.encode(), delivery, timestamp, body)
    headers = {"X-MLflow-Delivery-Id": delivery, "X-MLflow-Timestamp": timestamp, "X-MLflow-Signature": signature}
    return service.http.post("/v1/hooks/mlflow", content=body, headers=headers)


def test_a_new_version_gets_its_model_report_and_verdict(client, register, tmp_path):
    artifact, weights, want = affine()
    files = {"my model.jaxexport": artifact, "weights.npz": weights, "samples.npz": npz(x=X), "notes.txt": b"hi"}
    result = result_of(client, register(files, numerics="strict"))
    assert (result["status"], result["verdict"]) == ("succeeded", "pass"), result
    np.testing.assert_array_equal(run(download(result["model_uri"], tmp_path), x=X)["y"], want)
    assert json.loads(download(result["report_uri"], tmp_path))["verdict"] == "pass"
    logged = client.get_run(result["run_id"])
    assert (logged.info.status, logged.data.params["numerics"]) == ("FINISHED", "strict")
    assert logged.data.params["inputs"] == "my model.jaxexport, samples.npz, weights.npz"


def test_a_logged_model_with_several_artifacts(client, tmp_path):
    first, second = Scaler(), Scaler()
    write(tmp_path, {"extra/first.jaxexport": first.artifact, "extra/second.jaxexport": second.artifact})
    logged = client.create_logged_model("0")
    client.log_model_artifacts(logged.model_id, tmp_path)
    version = client.create_model_version(
        "a model", logged.model_uri, model_id=logged.model_id, tags={"jax2tflite.parity": "off"}
    )
    model = download(result_of(client, version)["model_uri"], tmp_path)
    first.check(model, "first")
    second.check(model, "second")


def test_a_source_may_be_the_artifact_itself(client, register, scaler, tmp_path):
    version = register({"a.jaxexport": scaler.artifact}, "{artifacts}/export/a.jaxexport", parity="off")
    scaler.check(download(result_of(client, version)["model_uri"], tmp_path))


def test_a_parity_failure_leaves_the_report_and_no_model(client, register, scaler):
    result = result_of(client, register({"a.jaxexport": scaler.artifact, "samples.npz": npz(x=X, expected_y=X)}))
    assert (result["status"], result["code"], result["verdict"]) == ("failed", "parity_failed", "fail")
    assert ("report_uri" in result, "model_uri" in result) == (True, False)


@pytest.mark.parametrize(("options", "code"), [({}, "invalid_artifact"), ({"bakend": "tf"}, "invalid_option")])
def test_a_refusal_becomes_a_tag(client, register, options, code):
    result = result_of(client, register({"a.jaxexport": b"spoiled"}, **options, **{"result.verdict": "pass"}))
    assert (result["status"], result["code"], "verdict" in result) == ("failed", code, False)


def test_files_that_mlflow_does_not_serve_are_not_read(client, tmp_path):
    info = client.create_run(client.create_experiment("on disk", tmp_path.as_uri())).info
    client.log_text(info.run_id, "on the service's own disk", "a.jaxexport")
    version = client.create_model_version("a model", info.artifact_uri, info.run_id)
    assert "only what its MLflow server serves" in result_of(client, version)["error"]


def test_repeats_pings_and_other_models_start_no_job(client, register, hooked, scaler):
    unrelated = register({"model.pkl": b"x"})
    assert client.test_webhook(client.list_webhooks()[0].webhook_id).success
    until(lambda: hooked.events("model version ignored"))
    assert not client.get_model_version(unrelated.name, unrelated.version).tags

    version = register({"a.jaxexport": scaler.artifact}, parity="off")
    job = result_of(client, version)["job_id"]
    before = len(hooked.events("job accepted"))
    for _ in range(3):
        assert deliver(hooked, {"name": version.name, "version": version.version}, delivery="once").status_code == 202
    until(lambda: result_of(client, version)["job_id"] != job)
    assert len(hooked.events("job accepted")) == before + 1


def test_only_a_fresh_signed_event_is_taken(hooked, service):
    version = {"name": "a model", "version": "1"}
    assert "signature" in refusal(deliver(hooked, version, secret="another"), 401, "unauthorized")
    assert "clocks" in refusal(deliver(hooked, version, age=600), 401, "unauthorized")
    refusal(hooked.http.post("/v1/hooks/mlflow", content=b"{}"), 401, "unauthorized")
    refusal(deliver(hooked, {}), 400, "invalid_event")
    refusal(deliver(service, version), 404, "not_found")


def test_a_password_is_sent_to_mlflow_and_kept_out_of_errors(receiver):
    route = "/prefix/api/2.0/mlflow/model-versions/get"
    receiver.statuses[route] = [500]
    settings = Settings(mlflow_url=f"http://me:hush@127.0.0.1:{receiver.server_port}/prefix", mlflow_secret=SECRET)
    with connect(settings, ModelVersion(name="a", version="1")) as mlflow, pytest.raises(httpx.HTTPError) as error:
        mlflow.tags()
    [(headers, _)] = receiver.requests[route]
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:hush').decode()}"
    assert "hush" not in repr(error.value)
