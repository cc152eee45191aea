"""The few calls of MLflow's REST API that the hook makes.

Not MLflow's own client, which fetches a version's files from wherever its source points: another host, a bucket or
this machine's disk. Here a source only ever gives a path on the configured server.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas.problem import InvalidArtifact, Refusal, TooLarge
from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.settings import Settings

_ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"
_PROXIED = "mlflow-artifacts"
_EXPERIMENT = "jax2tflite"
_MOST_FOLDERS = 1000
_MAX_TAG_LENGTH = 5000  # The longest value that all of MLflow's stores accept.
_PAGE = 100
_NOT_IN_MODEL_NAMES = frozenset(":.%\"'")
# A worker that is stopping waits for its search.
_SEARCH_SECONDS, _CALL_SECONDS = 10, 600
_REMEDIES = {
    401: f"Correct the password in {PREFIX}MLFLOW_URL, or {PREFIX}MLFLOW_TOKEN.",
    403: f"Let the service's MLflow user read the files, and edit the model and the experiment {_EXPERIMENT}.",
}


class Refused(Refusal):
    """A permanent error: MLflow would refuse a retry too."""

    status, code = 502, "registry_refused"


class Missing(Refused):
    """MLflow does not have the requested resource."""


class _Exists(Refused):
    pass


_REFUSALS = {"RESOURCE_DOES_NOT_EXIST": Missing, "RESOURCE_ALREADY_EXISTS": _Exists}


@contextlib.contextmanager
def connect(settings: Settings, version: ModelVersion) -> Iterator["Mlflow"]:
    with _client(settings, version.workspace, _CALL_SECONDS) as http:
        yield Mlflow(http, version)


def workspaces(settings: Settings) -> Sequence[str | None]:
    """The workspaces that the service's user may see, or only None if the server has no workspaces."""
    with _client(settings, None, _SEARCH_SECONDS) as http:
        about = http.get("/api/3.0/mlflow/server-info")
        # An older MLflow has neither the route nor workspaces.
        if about.status_code == httpx.codes.NOT_FOUND or not _checked(about).json().get("workspaces_enabled"):
            return [None]
        return [each["name"] for each in _checked(http.get("/api/3.0/mlflow/workspaces")).json().get("workspaces", [])]


def versions_since(settings: Settings, workspace: str | None, since: float) -> Iterator[tuple[ModelVersion, float]]:
    """Newest first, each with the time of its creation. MLflow can sort by that, but not filter."""
    found = _search(settings, workspace, order_by="creation_timestamp DESC")
    return itertools.takewhile(lambda pair: pair[1] >= since, found)


def versions_tagged(settings: Settings, workspace: str | None, key: str) -> list[ModelVersion]:
    """Those on which the tag is not empty."""
    return [version for version, _ in _search(settings, workspace, filter=f"tags.`{key}` != ''")]


def _search(settings: Settings, workspace: str | None, **query: str) -> Iterator[tuple[ModelVersion, float]]:
    with _client(settings, workspace, _SEARCH_SECONDS) as http:
        while True:
            page = _call(http, "GET", "model-versions/search", max_results=_PAGE, **query)
            for found in page.get("model_versions", []):
                yield ModelVersion.model_validate({**found, "workspace": workspace}), _created_at(found)
            if not (token := page.get("next_page_token")):
                return
            query["page_token"] = token


def _client(settings: Settings, workspace: str | None, seconds: float) -> httpx.Client:
    headers = {"X-MLFLOW-WORKSPACE": workspace} if workspace else {}
    if settings.mlflow_token:
        headers["Authorization"] = f"Bearer {settings.mlflow_token.get_secret_value()}"
    # The password is kept out of the URL, which errors quote in the log.
    url = httpx.URL(str(settings.mlflow_url))
    auth = (url.username, url.password) if url.userinfo else None
    timeout = httpx.Timeout(seconds, connect=10)
    return httpx.Client(base_url=url.copy_with(userinfo=b""), auth=auth, headers=headers, timeout=timeout)


class Mlflow:
    """A client for one model version."""

    def __init__(self, http: httpx.Client, version: ModelVersion) -> None:
        self._http = http
        self._call = partial(_call, http)
        self._version = {"name": version.name, "version": version.version}
        self.version = version.version

    def origin(self) -> tuple[str, float]:
        """The version's source, and the time of its creation."""
        found = self._call("GET", "model-versions/get", **self._version)["model_version"]
        return found.get("source", ""), _created_at(found)

    def tags(self, version: str | None = None) -> dict[str, str]:
        """This version's, or those of another version of the same model."""
        found = self._call("GET", "model-versions/get", name=self._version["name"], version=version or self.version)
        return _tags_of(found["model_version"])

    def registered_model(self) -> tuple[dict[str, str], dict[str, str]]:
        """Its tags, and the version under each of its aliases."""
        found = self._call("GET", "registered-models/get", name=self._version["name"])["registered_model"]
        return _tags_of(found), {each["alias"]: str(each["version"]) for each in found.get("aliases", [])}

    def set_tag(self, key: str, value: str) -> None:
        self._call("POST", "model-versions/set-tag", **self._version, key=key, value=value[:_MAX_TAG_LENGTH])

    def delete_tag(self, key: str) -> None:
        try:
            self._call("DELETE", "model-versions/delete-tag", **self._version, key=key)
        except Missing:  # Another variant's job was quicker.
            pass
        except Refused:  # A user who may edit a model may not delete from it.
            self.set_tag(key, "")

    def files(self) -> tuple[dict[PurePosixPath, PurePosixPath], bool]:
        """By its path in the version, where the server keeps each file; and whether the source is one file."""
        uri = self._call("GET", "model-versions/get-download-uri", **self._version)["artifact_uri"]
        # As in MLflow's own client, a logged model's files replace the run's.
        roots = [self.path_of(each) for each in (uri, *self._logged_model_at(uri))]
        if found := {path.relative_to(root): path for root in roots for path in self._files_under(root)}:
            return found, False
        if found := {PurePosixPath(root.name): root for root in roots if self._is_listed(root)}:
            return found, True
        raise InvalidArtifact(f"MLflow has no files at {uri}. Log them before you register the version.")

    def files_beside(self, file: PurePosixPath) -> dict[PurePosixPath, PurePosixPath]:
        """Like `files`, for the folder that holds this one."""
        return {path.relative_to(file.parent): path for path in self._files_under(file.parent)}

    def _logged_model_at(self, uri: str) -> list[str]:
        """`runs:/RUN/NAME/PATH` also stands for PATH in the newest model that the run logged as NAME."""
        parts = urlsplit(uri)
        steps = PurePosixPath(parts.path.lstrip("/")).parts
        if parts.scheme != "runs" or len(steps) < 2 or not _NOT_IN_MODEL_NAMES.isdisjoint(steps[1]):
            return []
        run = self._call("GET", "runs/get", run_id=steps[0])["run"]["info"]
        wanted = f"name = '{steps[1]}' AND source_run_id = '{run['run_id']}'"
        search = {"experiment_ids": [run["experiment_id"]], "filter": wanted, "max_results": 1}
        response = self._http.post("/api/2.0/mlflow/logged-models/search", json=search)
        if response.status_code == httpx.codes.NOT_FOUND:  # MLflow 2 has no logged models.
            return []
        models = _checked(response).json().get("models", [])
        return ["/".join([model["info"]["artifact_uri"], *steps[2:]]) for model in models]

    def _listing(self, folder: PurePosixPath) -> list[dict[str, Any]]:
        return _checked(self._http.get(_ARTIFACTS, params={"path": str(folder)})).json().get("files", [])

    def _is_listed(self, path: PurePosixPath) -> bool:
        return any(PurePosixPath(entry["path"]).name == path.name for entry in self._listing(path.parent))

    def _files_under(self, root: PurePosixPath) -> list[PurePosixPath]:
        found: list[PurePosixPath] = []
        folders = deque([root])
        for _ in range(_MOST_FOLDERS):
            folder = folders.popleft()
            for entry in self._listing(folder):
                (folders if entry.get("is_dir") else found).append(folder / PurePosixPath(entry["path"]).name)
            if not folders:
                return found
        raise TooLarge(f"The version has more than {_MOST_FOLDERS} folders. Register the one with the artifacts.")

    def download(self, path: PurePosixPath) -> Iterator[bytes]:
        with self._http.stream("GET", _url_of(path)) as response:
            if response.status_code == httpx.codes.NOT_FOUND:
                raise InvalidArtifact(f"MLflow has no file {path}. Log it before you register the version.")
            yield from _checked(response).iter_bytes()

    def log_run(self, job: str, variant: str | None, parameters: Mapping[str, Any]) -> tuple[str, str]:
        """The id and the artifact URI of the job's run, which is made unless an earlier try made it."""
        experiment = self._experiment()
        search = {"experiment_ids": [experiment], "filter": f"tags.`jax2tflite.job_id` = '{job}'"}
        earlier = self._call("POST", "runs/search", **search).get("runs")
        run = earlier[0] if earlier else self._create_run(experiment, job, variant)
        logged = [{"key": name, "value": str(value)[:_MAX_TAG_LENGTH]} for name, value in parameters.items()]
        self._call("POST", "runs/log-batch", run_id=run["info"]["run_id"], params=logged)
        return run["info"]["run_id"], run["info"]["artifact_uri"]

    def log_metrics(self, run: str, metrics: Mapping[str, float], seconds: float) -> None:
        """MLflow ignores a repeat that has the same time, so a retry adds no second point."""
        stamp = {"timestamp": int(seconds * 1000), "step": 0}
        logged = [{"key": name, "value": value, **stamp} for name, value in metrics.items()]
        self._call("POST", "runs/log-batch", run_id=run, metrics=logged)

    def upload(self, uri: str, content: Iterable[memoryview], size: int) -> None:
        chunks = (bytes(chunk) for chunk in content)
        headers = {"Content-Length": str(size)}
        _checked(self._http.put(_url_of(self.path_of(uri)), content=chunks, headers=headers))

    def end_run(self, run: str, *, succeeded: bool) -> None:
        self._call("POST", "runs/update", run_id=run, status="FINISHED" if succeeded else "FAILED", end_time=_now())

    def _experiment(self) -> str:
        """One that was deleted keeps its name, and restoring it would bring back its runs. So a successor is made."""
        names = itertools.chain([_EXPERIMENT], (f"{_EXPERIMENT}-{number}" for number in itertools.count(2)))
        found = next(each for each in map(self._experiment_named, names) if each["lifecycle_stage"] == "active")
        if urlsplit(location := found["artifact_location"]).scheme != _PROXIED:
            raise Refused(
                f"The experiment {found['name']} keeps its files at {location}, which MLflow does not serve. Rename "
                f"it, and create {found['name']} with an artifact location that begins with {_PROXIED}:/."
            )
        return found["experiment_id"]

    def _experiment_named(self, name: str) -> dict[str, Any]:
        find = partial(self._call, "GET", "experiments/get-by-name", experiment_name=name)
        with contextlib.suppress(Missing):
            return find()["experiment"]
        # Where the files go is left to MLflow, which derives from their path the workspace and who may write there.
        with contextlib.suppress(_Exists):  # Another job was quicker.
            self._call("POST", "experiments/create", name=name)
        return find()["experiment"]

    def _create_run(self, experiment: str, job: str, variant: str | None) -> dict[str, Any]:
        subject = {"model": self._version["name"], "version": self.version, **({"variant": variant} if variant else {})}
        name = "/".join(subject.values())[-250:]
        tags = [{"key": f"jax2tflite.{key}", "value": value} for key, value in {"job_id": job, **subject}.items()]
        made = self._call("POST", "runs/create", experiment_id=experiment, run_name=name, start_time=_now(), tags=tags)
        return made["run"]

    def path_of(self, uri: str) -> PurePosixPath:
        """Where the server keeps what `uri` names."""
        parts = urlsplit(uri)
        path = PurePosixPath(parts.path.lstrip("/"))
        if parts.scheme == "runs" and path.parts:
            run = self._call("GET", "runs/get", run_id=path.parts[0])["run"]
            return self.path_of("/".join([run["info"]["artifact_uri"], *path.parts[1:]]))
        own = parts.netloc in ("", self._http.base_url.netloc.decode())
        if parts.scheme == _PROXIED and own and ".." not in path.parts:
            return path
        raise InvalidArtifact(
            f"The files are at {uri}, and the service reads only what its MLflow server serves. Start that server "
            f"with --serve-artifacts, and log to an experiment whose artifact location begins with {_PROXIED}:/."
        )


def _call(http: httpx.Client, method: str, route: str, **fields: Any) -> dict[str, Any]:
    query, body = (fields, None) if method == "GET" else (None, fields)
    return _checked(http.request(method, f"/api/2.0/mlflow/{route}", params=query, json=body)).json()


def _checked(response: httpx.Response) -> httpx.Response:
    """Raises `Refused` for a permanent error, and httpx's own exceptions for a transient one."""
    status = response.status_code
    if not response.is_client_error or status in (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS):
        return response.raise_for_status()
    response.read()
    error = response.json() if response.headers.get("Content-Type") == "application/json" else {}
    reason = str(error.get("message", response.text))[:500].strip().rstrip(".")
    remedy = _REMEDIES.get(status, "Put that right in MLflow.")
    raise _REFUSALS.get(error.get("error_code", ""), Refused)(
        f"MLflow answered {response.request.method} {response.url.path} with {status}: {reason}. {remedy}"
    )


def _tags_of(entity: Mapping[str, Any]) -> dict[str, str]:
    return {tag["key"]: tag.get("value", "") for tag in entity.get("tags", [])}


def _created_at(version: Mapping[str, Any]) -> float:
    return int(version["creation_timestamp"]) / 1000


def _url_of(path: PurePosixPath) -> str:
    return f"{_ARTIFACTS}/{quote(str(path))}"


def _now() -> int:
    return int(time.time() * 1000)
