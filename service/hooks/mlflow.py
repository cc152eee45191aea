"""The registry hook: a new model version becomes a job, and the job's end becomes a run and tags in MLflow."""

import contextlib
import hmac
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx
import structlog
from pydantic import ValidationError

from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas.formats import FORMATS
from jax2tflite.schemas.job import Job
from jax2tflite.schemas.problem import Busy, InvalidEvent, NotFound, Problem, Refusal, Unauthorized, Unavailable
from jax2tflite.schemas.registry import MlflowEvent, ModelVersion, Receipt
from jax2tflite.schemas.task import MODEL, RESULTS
from jax2tflite.service.hooks import catch_up
from jax2tflite.service.hooks.mlflow_client import Missing, Mlflow, connect
from jax2tflite.service.hooks.mlflow_files import VersionFiles
from jax2tflite.service.hooks.signing import sign
from jax2tflite.service.input_writer import InputWriter
from jax2tflite.service.jobs import outbox
from jax2tflite.service.jobs.outbox import OutboxTask
from jax2tflite.service.node import Node

log = structlog.get_logger()

FETCH, PUBLISH = "mlflow_fetch", "mlflow_publish"
_OPTION_TAG, _RESULT_TAG = "jax2tflite.", "jax2tflite.result."
_FRESH_SECONDS = 300


def accept(node: Node, headers: Mapping[str, str], body: bytes) -> Receipt:
    """Queue what a delivery asks for. The task is named after the delivery, so a repeat adds nothing."""
    delivery = _authenticate(node, headers, body)
    try:
        event = MlflowEvent.model_validate_json(body)
        if (event.entity, event.action) != ("model_version", "created"):
            return Receipt(status="ignored")
        version = ModelVersion.model_validate({**event.data, "workspace": event.workspace})
    except ValidationError as error:
        raise InvalidEvent(f"The body is not an MLflow event: {error.errors()[0]['msg']}.") from None
    task = OutboxTask(handler=FETCH, details={**version.model_dump(), "source": event.data.get("source")})
    with node.database.engine.begin() as transaction:
        outbox.enqueue(node.database, transaction, f"mlflow/{delivery}", task)
    return Receipt(status="accepted")


def _authenticate(node: Node, headers: Mapping[str, str], body: bytes) -> str:
    if not node.settings.mlflow_secret:
        raise NotFound(f"The hook is off. Set {PREFIX}MLFLOW_URL and {PREFIX}MLFLOW_SECRET.")
    delivery, timestamp, signature = (
        headers.get(f"X-MLflow-{name}", "") for name in ("Delivery-Id", "Timestamp", "Signature")
    )
    expected = sign(node.settings.mlflow_secret.get_secret_value().encode(), delivery, timestamp, body)
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise Unauthorized(f"The signature does not match. Give the webhook the secret in {PREFIX}MLFLOW_SECRET.")
    if not timestamp.isdecimal() or abs(time.time() - int(timestamp)) > _FRESH_SECONDS:
        raise Unauthorized(f"The delivery was not signed within {_FRESH_SECONDS} s of now. Check both servers' clocks.")
    return delivery


def fetch(node: Node, task: OutboxTask) -> None:
    """Submit the version's files as a job, or tag the version with the reason that they cannot be converted."""
    version = ModelVersion.model_validate(task.details)
    with connect(node.settings, version) as mlflow, _failure_tagged(mlflow, version, task):
        source, created_at = mlflow.origin()
        if task.details.get("source") not in (None, source):
            log.info("model version ignored", **version.model_dump(), reason="The event is for another workspace.")
        elif catch_up.is_first(node.database, version, created_at, missed=catch_up.MISSED in task.details):
            _submit(node, mlflow, version)


@contextlib.contextmanager
def _failure_tagged(mlflow: Mlflow, version: ModelVersion, task: OutboxTask) -> Iterator[None]:
    """Re-raise transient errors for a retry. Record permanent errors in the model version's tags."""
    try:
        yield
    except Exception as error:
        is_permanent = isinstance(error, Refusal) and not isinstance(error, Busy)
        if not is_permanent and not task.last_try:
            raise
        refusal = error if isinstance(error, Refusal) else _retries_exhausted(error)
        try:
            _tag(mlflow, "failed", refusal.problem(), job_id=task.job)
            log.warning("model version failed", model=version.name, version=version.version, reason=repr(error))
        except Missing as gone:  # MLflow's test delivery is such a version.
            log.info("model version ignored", model=version.name, version=version.version, reason=str(gone))


def _retries_exhausted(error: Exception) -> Refusal:
    cause = str(error).partition("\n")[0] if isinstance(error, httpx.HTTPError) else "The service's log has the cause"
    return Unavailable(f"This failed for a day. {cause}. Fix that, and register the version again.")


def _submit(node: Node, mlflow: Mlflow, version: ModelVersion) -> None:
    with node.scratch.folder() as folder, InputWriter(folder, node.settings.upload_bytes) as writer:
        files = VersionFiles(mlflow, writer, folder)
        if not files.artifacts:
            log.info("model version skipped", **version.model_dump(), reason="It holds no .jaxexport.")
            return
        given = {
            key.removeprefix(_OPTION_TAG): value
            for key, value in mlflow.tags().items()
            if key.startswith(_OPTION_TAG) and not key.startswith(_RESULT_TAG)
        }
        weights = given.pop("weights", None)
        options = node.settings.options(given)
        inputs = files.inputs(options, weights)
        mlflow.set_tag(f"{_RESULT_TAG}status", "queued")
        for part, path in inputs:
            files.download(part, path)
        on_finish = OutboxTask(
            handler=PUBLISH, details={**version.model_dump(), "inputs": [path.name for _, path in inputs]}
        )
        node.jobs.submit(writer.submission("convert", options, on_finish))


def publish(node: Node, task: OutboxTask) -> None:
    """Log a finished job's files in a run of its own, since a registered version's are not ours to change."""
    assert task.job
    version = ModelVersion.model_validate(task.details)
    with connect(node.settings, version) as mlflow, _failure_tagged(mlflow, version, task):
        job = node.jobs.get(task.job)
        places = _log(node, mlflow, job, task.details["inputs"]) if job.files else {}
        _tag(mlflow, job.status, job.problem, job_id=job.id, verdict=job.verdict, summary=job.summary, **places)


def _log(node: Node, mlflow: Mlflow, job: Job, inputs: list[str]) -> dict[str, str]:
    options = {name: value for name, value in job.options.items() if value is not None}
    run, folder = mlflow.log_run(job.id, {**options, "inputs": ", ".join(inputs)})
    places = {"run_id": run}
    for name in RESULTS:
        link = Path(name).stem
        # A model that failed an enforced check is not left where a deployment could pick it up.
        if link in job.files and not (name == MODEL and job.problem):
            extension = FORMATS[job.options["format"]].extension if name == MODEL else ""
            places[f"{link}_uri"] = uri = f"{folder}/{name}{extension}"
            mlflow.upload(uri, node.jobs.read(job.id, name)[1], job.files[link].size)
    mlflow.end_run(run, succeeded=not job.problem)
    return places


def _tag(mlflow: Mlflow, status: str, problem: Problem | None = None, **facts: str | None) -> None:
    """Replace the result's tags, which a copied version inherits. The status is set last, since clients poll it."""
    error = {"code": problem.code, "error": problem.detail} if problem else {}
    tags = {_RESULT_TAG + name: value for name, value in {**facts, **error, "status": status}.items() if value}
    for key in mlflow.tags():
        if key.startswith(_RESULT_TAG) and key not in tags:
            mlflow.delete_tag(key)
    for key, value in tags.items():
        mlflow.set_tag(key, value)
