"""What handlers depend on: the node, and a caller with a token."""

import asyncio
import hmac
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from jax2tflite.schemas.job import Job
from jax2tflite.schemas.problem import Unauthorized
from jax2tflite.service.jobs.worker import Worker
from jax2tflite.service.node import Node

T = TypeVar("T")

_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.25
_QUERIES_AT_ONCE = 16


@dataclass
class Context:
    node: Node
    worker: Worker | None
    closing: bool = False
    """Set once the node has drained. A client that still waits for a job must then ask another node."""
    _query_threads: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_QUERIES_AT_ONCE))

    async def query(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a database call in its own thread pool, which requests blocked on the file store cannot exhaust."""
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._query_threads)

    async def wait(self, request: Request, job: Job, seconds: float) -> Job:
        """The job once it has ended, or as it stands when the time is up or the node closes."""
        started = time.monotonic()
        while not job.finished and (waited := time.monotonic() - started) < seconds:
            if await request.is_disconnected():
                raise ClientDisconnect
            last_look = self.closing
            # Polling at a twentieth of the elapsed time keeps short jobs fast and long jobs cheap.
            await asyncio.sleep(min(max(waited / 20, _SHORTEST_POLL), _LONGEST_POLL))
            job = await self.query(self.node.jobs.get, job.id)
            if last_look:
                break
        return job


async def _context(request: Request) -> Context:
    return request.app.state.context


Service = Annotated[Context, Depends(_context)]
_bearer = HTTPBearer(auto_error=False, description="One of JAX2TFLITE_TOKENS, where that is set.")


async def authorize(
    service: Service, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    tokens = [token.get_secret_value().encode() for token in service.node.settings.tokens]
    offered = credentials.credentials.encode("latin-1") if credentials else b""
    if tokens and not any(hmac.compare_digest(offered, token) for token in tokens):
        cause = "The token is not one of this service's" if offered else "This service needs a token"
        raise Unauthorized(f"{cause}. Send `Authorization: Bearer TOKEN`; the command line reads JAX2TFLITE_TOKEN.")
