"""`serve` and `worker`: start a node, and drain it on SIGTERM or Ctrl-C."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

import sqlalchemy as sa
import structlog
import uvicorn
from fastapi import FastAPI

from jax2tflite.execution.addresses import is_loopback
from jax2tflite.execution.settings import PREFIX, Misconfigured
from jax2tflite.schemas.redaction import redact
from jax2tflite.service import hooks, logs
from jax2tflite.service.http.app import create_app, create_worker_app
from jax2tflite.service.http.context import Context
from jax2tflite.service.jobs.disk import reserve_released
from jax2tflite.service.jobs.worker import Worker
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings

log = structlog.get_logger()

# After the worker has drained, for the last responses to be sent.
_LAST_RESPONSES_SECONDS = 5
# After the drain, for the process to end, though a thread may still wait for a database or a store that hangs.
_EXIT_SECONDS = 8
# Room in a query string for the longest option, percent-encoded.
_HEAD_BYTES = 1 << 20


def serve(settings: Settings, host: str, port: int, *, with_worker: bool) -> None:
    logs.configure()
    listener = _bind(host, port, beyond_loopback=bool(settings.tokens) or settings.allow_anonymous)
    with _starting(settings):
        node = Node(settings)
        node.jobs.backfill_old_jobs()
        context = Context(node, _start_worker(node) if with_worker else None)
    server = _DrainingServer(create_app(context, host), context)
    log.info("serving", url=f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    server.run([listener])


def work(settings: Settings, host: str, metrics_port: int | None) -> None:
    logs.configure()
    listeners = [] if metrics_port is None else [_bind(host, metrics_port, beyond_loopback=True)]
    with _starting(settings):
        node = Node(settings)
        context = Context(node, _start_worker(node))
    _DrainingServer(create_worker_app(context), context).run(listeners)


@contextlib.contextmanager
def _starting(settings: Settings) -> Iterator[None]:
    """A node starts even on a full disk, so that jobs can be deleted. If it cannot, it says why in one message."""
    try:
        with reserve_released(settings.data_dir):
            yield
    except (OSError, sa.exc.SQLAlchemyError) as error:
        cause = redact(str(error.__cause__ or error).partition("\n")[0])
        if isinstance(error, OSError) or not settings.database_url:
            raise Misconfigured(
                f"The data folder {settings.data_dir} cannot be used: {cause}. "
                "If its disk is full, free some space. Otherwise check its owner, or change --data-dir."
            ) from None
        raise Misconfigured(f"The database does not answer: {cause}. Check {PREFIX}DATABASE_URL.") from None


def _start_worker(node: Node) -> Worker:
    worker = Worker(node, hooks.handlers(node))
    worker.start(hooks.periodic_tasks(node))
    log.info("worker started", worker=worker.id, protections=worker.protections.model_dump())
    return worker


def _bind(host: str, port: int, *, beyond_loopback: bool) -> socket.socket:
    """Bind before the slow startup, so that a bad address fails at once. Early clients wait in the backlog."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (beyond_loopback or is_loopback(str(address[0]))):
            raise Misconfigured(
                f"Anyone who reaches {host} could use the service and read its models. "
                f"Set {PREFIX}TOKENS, or {PREFIX}ALLOW_ANONYMOUS=true if the network is the guard."
            )
        # With the protocol named, since only then does asyncio turn off Nagle's delay.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, OverflowError) as error:
        raise Misconfigured(f"Cannot listen on {host}, port {port}: {error}. Change --host or the port.") from None


class _DrainingServer(uvicorn.Server):
    def __init__(self, app: FastAPI, context: Context) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            http="h11",
            h11_max_incomplete_event_size=_HEAD_BYTES,
            timeout_graceful_shutdown=int(context.node.settings.drain_seconds) + _LAST_RESPONSES_SECONDS,
        )
        super().__init__(config)
        self._context = context
        # uvicorn raises the signal again once it has stopped, and a drain is not a failure.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("draining")
        deadline = threading.Timer(self._context.node.settings.drain_seconds + _EXIT_SECONDS, _exit_now)
        deadline.daemon = True
        deadline.start()
        await asyncio.gather(super().shutdown(sockets), self._drain())

    async def _drain(self) -> None:
        if self._context.worker:
            await asyncio.to_thread(self._context.worker.drain)
        self._context.closing = True


def _exit_now() -> None:
    """Safe at any moment, since jobs are durable."""
    log.warning("stopping without waiting for calls that hang")
    os._exit(0)
