"""A real `mlflow server` that calls a service's hook, and MLflow's own client to watch it with."""

import base64
import contextlib
import os
import tempfile
import uuid
from pathlib import Path

import httpx
import pytest

from tests.service.harness import Process, Service, free_ports, tool, until

SECRET = "the webhook's secret"
RESULT = "jax2tflite.result."
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http",
    "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
    "MLFLOW_WEBHOOK_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY": base64.urlsafe_b64encode(bytes(32)).decode(),
}


class Registry:
    def __init__(self, url, server, service):
        from mlflow import MlflowClient

        self.url, self.server, self.service, self.client = url, server, service, MlflowClient()

    def hook_up(self):
        events = ["model_version.created", "model_version_tag.set"]
        self.client.create_webhook("jax2tflite", f"{self.service.url}/v1/hooks/mlflow", events, secret=SECRET)
        self.client.create_registered_model("a model")
        self.experiment = self.client.create_experiment("training")

    def register(self, files, source="runs:/{run}/export", model="a model", **options):
        """Log files and register them as a new version. `source` may use {run} and {artifacts}."""
        info = self.client.create_run(self.experiment).info
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), files)
            self.client.log_artifacts(info.run_id, folder, "export")
        tags = {f"jax2tflite.{name}": value for name, value in options.items()}
        source = source.format(run=info.run_id, artifacts=info.artifact_uri)
        return self.client.create_model_version(model, source, info.run_id, tags)

    def result(self, version):
        def ended():
            tags = self.client.get_model_version(version.name, version.version).tags
            result = {key.removeprefix(RESULT): value for key, value in tags.items() if key.startswith(RESULT)}
            return not tags.get("jax2tflite.retry") and result.get("status") not in (None, "queued") and result

        return until(ended, pause=0.2)

    def new_model(self, **options):
        tags = {f"jax2tflite.{name}": value for name, value in options.items()}
        return self.client.create_registered_model(f"model {uuid.uuid4()}", tags).name

    def retry(self, version, **options):
        for name, value in {**options, "retry": "yes"}.items():
            self.client.set_model_version_tag(version.name, version.version, f"jax2tflite.{name}", value)
        return self.result(version)

    def logged(self, result):
        assert "run_id" in result, result
        return self.client.get_run(result["run_id"]).data

    def download(self, result, name="model"):
        from mlflow.artifacts import download_artifacts

        assert f"{name}_uri" in result, result
        with tempfile.TemporaryDirectory() as folder:
            return Path(download_artifacts(result[f"{name}_uri"], dst_path=folder)).read_bytes()


def of_variant(result, name):
    return {key.rpartition(".")[2]: value for key, value in result.items() if key.rpartition(".")[0] == name}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextlib.contextmanager
def running(folder, *flags, environment=(), user="", **settings):
    """`environment` is the server's and its client's, `user` is who the service signs in as, `settings` are its own."""
    [port] = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [tool("mlflow/bin/mlflow"), "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, *flags]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    signed_in = url.replace("//", f"//{user}@") if user else url
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**_SETTINGS, **dict(environment)}.items():
            patch.setenv(name, value)
        with (
            Process(command, folder / "log", cwd=folder, env=dict(os.environ)) as server,
            Service(folder / "service", mlflow_url=signed_in, mlflow_secret=SECRET, **settings) as service,
        ):
            patch.setenv("MLFLOW_TRACKING_URI", url)
            server.wait_for(lambda: httpx.get(f"{url}/health").is_success)
            yield Registry(url, server, service)
