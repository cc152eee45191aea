"""The registry hook: each variant of a new model version becomes a job, whose end becomes a run and tags in MLflow."""

import contextlib
import hmac
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import httpx
import structlog
from pydantic import ValidationError

from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas.problem import Busy, InvalidArtifact, InvalidEvent, NotFound, Refusal, Unauthorized, Unavailable
from jax2tflite.schemas.registry import MlflowEvent, ModelVersion, Receipt
from jax2tflite.service.hooks import catch_up, mlflow_client
from jax2tflite.service.hooks.mlflow_client import Missing, Mlflow, connect
from jax2tflite.service.hooks.mlflow_files import VersionFiles
from jax2tflite.service.hooks.mlflow_plans import Planner
from jax2tflite.service.hooks.mlflow_results import RETRY_TAG, WHOLE, Attempt, result_in
from jax2tflite.service.hooks.mlflow_runs import log_job
from jax2tflite.service.hooks.signing import sign
from jax2tflite.service.input_writer import InputWriter
from jax2tflite.service.jobs import outbox
from jax2tflite.service.jobs.outbox import OutboxTask
from jax2tflite.service.node import Node

log = structlog.get_logger()

FETCH, PUBLISH, RETRY = "mlflow_fetch", "mlflow_publish", "mlflow_retry"
_AGAIN = "again"
"""In the details of a task for `fetch`: a user asked for it, with the retry tag."""
_FRESH_SECONDS = 300


def accept(node: Node, headers: Mapping[str, str], body: bytes) -> Receipt:
    """Queue what a delivery asks for. The task is named after the delivery, so a repeat adds nothing."""
    delivery = _authenticate(node, headers, body)
    try:
        event = MlflowEvent.model_validate_json(body)
        if not (handler := _handler_for(event)):
            return Receipt(status="ignored")
        version = ModelVersion.model_validate({**event.data, "workspace": event.workspace})
    except ValidationError as error:
        raise InvalidEvent(f"The body is not an MLflow event: {error.errors()[0]['msg']}.") from None
    task = OutboxTask(handler=handler, details={**version.model_dump(), "source": event.data.get("source")})
    with node.database.engine.begin() as transaction:
        outbox.enqueue(node.database, transaction, f"mlflow/{delivery}", task)
    return Receipt(status="accepted")


def _handler_for(event: MlflowEvent) -> str | None:
    match event.entity, event.action:
        case "model_version", "created":
            return FETCH
        case "model_version_tag", "set" if event.data.get("key") == RETRY_TAG and event.data.get("value"):
            return RETRY
    return None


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


def search(node: Node) -> None:
    """Find the new versions and the retry tags whose events never arrived."""
    began = catch_up.beginning(node.database)
    for workspace in mlflow_client.workspaces(node.settings):
        try:
            catch_up.search(node, FETCH, workspace, began)
            for version in mlflow_client.versions_tagged(node.settings, workspace, RETRY_TAG):
                _enqueue_retry(node, version)
        except (httpx.HTTPError, Refusal) as error:
            log.warning("registry search failed", workspace=workspace, error=repr(error))


def retry(node: Node, task: OutboxTask) -> None:
    _enqueue_retry(node, ModelVersion.model_validate(task.details))


def _enqueue_retry(node: Node, version: ModelVersion) -> None:
    """The task is named after the attempt that it replaces, so an event and a search for one tag make one task."""
    with connect(node.settings, version) as mlflow, contextlib.suppress(Missing):
        if (tags := mlflow.tags()).get(RETRY_TAG):
            name = f"{catch_up.task_name(version, mlflow.origin()[1])}/after/{result_in(tags).get('attempt')}"
            task = OutboxTask(handler=FETCH, details={**version.model_dump(), _AGAIN: True})
            with node.database.engine.begin() as transaction:
                outbox.enqueue(node.database, transaction, name, task)


def fetch(node: Node, task: OutboxTask) -> None:
    """Submit a job for each of the version's variants, or tag the version with the reason that there is none."""
    version, is_retry = ModelVersion.model_validate(task.details), _AGAIN in task.details
    with connect(node.settings, version) as mlflow, _failure_tagged(task, lambda: Attempt.begin(mlflow), WHOLE):
        source, created_at = mlflow.origin()
        if task.details.get("source") not in (None, source):
            log.info("model version ignored", **version.model_dump(), reason="The event is for another workspace.")
        elif is_retry or catch_up.is_first(node.database, version, created_at, missed=catch_up.MISSED in task.details):
            _submit(node, mlflow, task)


def _submit(node: Node, mlflow: Mlflow, task: OutboxTask) -> None:
    version = ModelVersion.model_validate(task.details).model_dump()
    with node.scratch.folder() as folder, InputWriter(folder, node.settings.upload_bytes) as writer:
        if not (files := VersionFiles(mlflow, writer, folder)).is_ours:
            if _AGAIN in task.details:
                raise InvalidArtifact("The version holds no .jaxexport. Register one that does.")
            log.info("model version skipped", **version, reason="It holds no .jaxexport.")
            return
        planner = Planner(node.settings, mlflow, files)
        attempt, submissions = Attempt.begin(mlflow, planner.variants), {}
        for variant in planner.variants:
            with _failure_tagged(task, lambda: attempt, variant):
                plan = planner.plan(variant)
                details: dict[str, Any] = {"variant": variant, "filename": plan.filename, "baseline": plan.baseline}
                details |= {"inputs": [file.filename for file in plan.inputs], **version, **attempt.details}
                on_finish = OutboxTask(handler=PUBLISH, details=details)
                submissions[variant] = writer.submission("convert", plan.options, on_finish, plan.inputs)
        # Only now, so that a transient error in a later variant's download does not repeat the earlier ones' jobs.
        for variant, submission in submissions.items():
            with _failure_tagged(task, lambda: attempt, variant):
                node.jobs.submit(submission)


def publish(node: Node, task: OutboxTask) -> None:
    """Log a finished job, and tag its version with the result, unless the version has been retried since."""
    assert task.job
    variant = task.details.get("variant", WHOLE)
    with connect(node.settings, ModelVersion.model_validate(task.details)) as mlflow:
        attempt = Attempt(mlflow, task.details)
        with _failure_tagged(task, lambda: attempt, variant):
            if attempt.is_latest():
                job = node.jobs.get(task.job)
                facts = {"verdict": job.verdict, "summary": job.summary, "baseline": task.details.get("baseline")}
                places = log_job(node.jobs, mlflow, job, task.details) if job.files else {}
                attempt.end(variant, job.status, job.problem, job_id=job.id, **facts, **places)


@contextlib.contextmanager
def _failure_tagged(task: OutboxTask, attempt: Callable[[], Attempt], variant: str) -> Iterator[None]:
    """Re-raise transient errors for a retry. Record permanent errors in the model version's tags."""
    try:
        yield
    except Exception as error:
        is_permanent = isinstance(error, Refusal) and not isinstance(error, Busy)
        if not is_permanent and not task.last_try:
            raise
        refusal = error if isinstance(error, Refusal) else _retries_exhausted(error)
        subject = {"model": task.details["name"], "version": task.details["version"], "variant": variant}
        try:
            attempt().end(variant, "failed", refusal.problem(), job_id=task.job)
            log.warning("model version failed", **subject, reason=repr(error))
        except Missing as gone:  # MLflow's test delivery is such a version.
            log.info("model version ignored", **subject, reason=str(gone))


def _retries_exhausted(error: Exception) -> Refusal:
    cause = str(error).partition("\n")[0] if isinstance(error, httpx.HTTPError) else "The service's log has the cause"
    return Unavailable(f"This failed for a day. {cause}. Fix that, and set the version's tag {RETRY_TAG}.")
