"""The few calls of MLflow's REST API that the hook makes.

Not MLflow's own client, which fetches a version's files from wherever its source points: another host, a bucket or
this machine's disk. Here a source only ever gives a path on the configured server.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from jax2tflite.schemas.problem import InvalidArtifact, TooLarge
from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.settings import Settings

_ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"
_PROXIED = "mlflow-artifacts"
_EXPERIMENT = "jax2tflite"
_MOST_FOLDERS = 1000
_TAG_LETTERS = 5000  # What every one of MLflow's stores takes.


class Missing(Exception):
    """MLflow has no such thing."""


@contextlib.contextmanager
def connect(settings: Settings, version: ModelVersion) -> Iterator["Mlflow"]:
    headers = {"X-MLFLOW-WORKSPACE": version.workspace} if version.workspace else {}
    if settings.mlflow_token:
        headers["Authorization"] = f"Bearer {settings.mlflow_token.get_secret_value()}"
    # The password is kept out of the URL, which errors quote in the log.
    url = httpx.URL(str(settings.mlflow_url))
    auth = (url.username, url.password) if url.userinfo else None
    timeout = httpx.Timeout(600, connect=10)
    with httpx.Client(base_url=url.copy_with(userinfo=b""), auth=auth, headers=headers, timeout=timeout) as http:
        yield Mlflow(http, version)


class Mlflow:
    """The server, as it concerns one model version."""

    def __init__(self, http: httpx.Client, version: ModelVersion) -> None:
        self._http = http
        self._version = {"name": version.name, "version": version.version}

    def tags(self) -> dict[str, str]:
        found = self._call("GET", "model-versions/get", **self._version)["model_version"]
        return {tag["key"]: tag.get("value", "") for tag in found.get("tags", [])}

    def set_tag(self, key: str, value: str) -> None:
        self._call("POST", "model-versions/set-tag", **self._version, key=key, value=value[:_TAG_LETTERS])

    def delete_tag(self, key: str) -> None:
        self._call("DELETE", "model-versions/delete-tag", **self._version, key=key)

    def files(self) -> list[PurePosixPath]:
        """Every file of the version, whose source may be a folder or one file."""
        root = self._path_of(self._call("GET", "model-versions/get-download-uri", **self._version)["artifact_uri"])
        found: list[PurePosixPath] = []
        folders = deque([root])
        for _ in range(_MOST_FOLDERS):
            folder = folders.popleft()
            listing = self._http.get(_ARTIFACTS, params={"path": str(folder)}).raise_for_status().json()
            for entry in listing.get("files", []):
                (folders if entry.get("is_dir") else found).append(folder / PurePosixPath(entry["path"]).name)
            if not folders:
                return sorted(found) or [root]
        raise TooLarge(f"The version has more than {_MOST_FOLDERS} folders. Register the one with the artifacts.")

    def download(self, path: PurePosixPath) -> Iterator[bytes]:
        with self._http.stream("GET", _url_of(path)) as response:
            if response.status_code == httpx.codes.NOT_FOUND:
                raise InvalidArtifact(f"MLflow has no file {path}. Log it before you register the version.")
            yield from response.raise_for_status().iter_bytes()

    def log_run(self, job: str, parameters: Mapping[str, Any]) -> tuple[str, str]:
        """The id and the artifact URI of the job's run, which is made unless an earlier try made it."""
        experiment = self._experiment()
        search = {"experiment_ids": [experiment], "filter": f"tags.`jax2tflite.job_id` = '{job}'"}
        [run, *_] = self._call("POST", "runs/search", **search).get("runs") or [self._create_run(experiment, job)]
        logged = [{"key": name, "value": str(value)[:_TAG_LETTERS]} for name, value in parameters.items()]
        self._call("POST", "runs/log-batch", run_id=run["info"]["run_id"], params=logged)
        return run["info"]["run_id"], run["info"]["artifact_uri"]

    def upload(self, uri: str, content: Iterable[memoryview], size: int) -> None:
        chunks = (bytes(chunk) for chunk in content)
        headers = {"Content-Length": str(size)}
        self._http.put(_url_of(self._path_of(uri)), content=chunks, headers=headers).raise_for_status()

    def end_run(self, run: str, *, succeeded: bool) -> None:
        self._call("POST", "runs/update", run_id=run, status="FINISHED" if succeeded else "FAILED", end_time=_now())

    def _experiment(self) -> str:
        try:
            found = self._call("GET", "experiments/get-by-name", experiment_name=_EXPERIMENT)["experiment"]
        except Missing:
            location = f"{_PROXIED}:/{_EXPERIMENT}"
            found = self._call("POST", "experiments/create", name=_EXPERIMENT, artifact_location=location)
        return found["experiment_id"]

    def _create_run(self, experiment: str, job: str) -> dict[str, Any]:
        name = f"{self._version['name']}/{self._version['version']}"[-250:]
        tags = [{"key": "jax2tflite.job_id", "value": job}]
        made = self._call("POST", "runs/create", experiment_id=experiment, run_name=name, start_time=_now(), tags=tags)
        return made["run"]

    def _path_of(self, uri: str) -> PurePosixPath:
        """Where the server keeps what `uri` names."""
        parts = urlsplit(uri)
        path = PurePosixPath(parts.path.lstrip("/"))
        if parts.scheme == "runs" and path.parts:
            run = self._call("GET", "runs/get", run_id=path.parts[0])["run"]
            return self._path_of("/".join([run["info"]["artifact_uri"], *path.parts[1:]]))
        own = parts.netloc in ("", self._http.base_url.netloc.decode())
        if parts.scheme == _PROXIED and own and ".." not in path.parts:
            return path
        raise InvalidArtifact(
            f"The files are at {uri}, and the service reads only what its MLflow server serves. Start that server "
            f"with --serve-artifacts, and log to an experiment whose artifact location begins with {_PROXIED}:/."
        )

    def _call(self, method: str, route: str, **fields: Any) -> dict[str, Any]:
        query, body = (fields, None) if method == "GET" else (None, fields)
        response = self._http.request(method, f"/api/2.0/mlflow/{route}", params=query, json=body)
        if response.status_code == httpx.codes.NOT_FOUND and "RESOURCE_DOES_NOT_EXIST" in response.text:
            raise Missing(response.json()["message"])
        return response.raise_for_status().json()


def _url_of(path: PurePosixPath) -> str:
    return f"{_ARTIFACTS}/{quote(str(path))}"


def _now() -> int:
    return int(time.time() * 1000)
