"""Posts to a job's `callback_url` when the job ends."""

import json
import time
from urllib.parse import unquote

import httpx

from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas.problem import InvalidOption, NotFound
from jax2tflite.service.hooks.signing import sign
from jax2tflite.service.jobs.outbox import OutboxTask
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings

HANDLER = "callback"
_TIMEOUT_SECONDS = 15


class Undelivered(Exception):
    """Names only the receiver's host, since the secret of a webhook may be anywhere in the rest of its URL."""


def task_for(url: str, settings: Settings) -> OutboxTask:
    if not is_allowed(url, settings):
        raise InvalidOption(
            f"callback_url must be under one of the service's {PREFIX}CALLBACK_PREFIXES, and have no user or password."
        )
    return OutboxTask(handler=HANDLER, details={"url": url})


def is_allowed(text: str, settings: Settings) -> bool:
    """Compares parts as the client will send them, since as text `https://ci.example` is a prefix of other hosts."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    # A server may decode these into a path traversal out of the prefix.
    if url.userinfo or "\\" in unquote(url.path) or ".." in unquote(url.path):
        return False
    return any(
        (url.scheme, url.netloc) == (prefix.scheme, prefix.netloc)
        and f"{url.path}/".startswith(f"{prefix.path.rstrip('/')}/")
        for prefix in (httpx.URL(str(prefix)) for prefix in settings.callback_prefixes)
    )


def deliver(node: Node, task: OutboxTask) -> None:
    assert task.job
    url = task.details["url"]
    task_for(url, node.settings)  # This worker's prefixes count too.
    try:
        job = node.jobs.get(task.job)
    except NotFound:
        return
    data = job.model_dump(mode="json")
    body = json.dumps({"type": f"job.{job.status}", "timestamp": data["finished_at"], "data": data}).encode()
    message_id, now = f"msg_{job.id}", str(int(time.time()))
    headers = {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": sign(node.settings.callback_key, message_id, now, body),
    }
    # Streamed, so that the answer's body is never read. A redirect is a failure like any other.
    with httpx.stream("POST", url, content=body, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
        if not response.is_success and response.status_code != httpx.codes.GONE:
            raise Undelivered(f"{response.url.host} answered {response.status_code}.")
