"""`serve` and `worker`: start a node, and drain it on SIGTERM or Ctrl-C."""

import asyncio
import ipaddress
import signal
import socket
import threading

import prometheus_client
import structlog
import uvicorn

from jax2tflite.service import hooks, logs
from jax2tflite.service.api.app import create_app
from jax2tflite.service.api.context import Context
from jax2tflite.service.jobs.worker import Worker
from jax2tflite.service.node import Node
from jax2tflite.service.settings import PREFIX, Misconfigured, Settings

log = structlog.get_logger()

# After the worker has drained, for the last answers to be sent.
_LAST_ANSWERS_SECONDS = 4
# Room in a query string for the longest option, percent-encoded.
_HEAD_BYTES = 1 << 20


def serve(settings: Settings, host: str, port: int, *, with_worker: bool) -> None:
    logs.configure()
    listener = _bind(settings, host, port)
    node = Node(settings)
    context = Context(node, _start_worker(node) if with_worker else None)
    config = uvicorn.Config(
        create_app(context),
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        http="h11",
        h11_max_incomplete_event_size=_HEAD_BYTES,
        timeout_graceful_shutdown=int(settings.drain_seconds) + _LAST_ANSWERS_SECONDS,
    )
    server = _DrainingServer(config, context)
    # uvicorn raises the signal again once it has stopped, and a drain is not a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    log.info("serving", url=f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    server.run([listener])


def work(settings: Settings, host: str, metrics_port: int | None) -> None:
    logs.configure()
    if metrics_port is not None:
        prometheus_client.start_http_server(metrics_port, host)
    worker = _start_worker(Node(settings))
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    stopping.wait()
    log.info("draining")
    worker.drain()


def _start_worker(node: Node) -> Worker:
    worker = Worker(node, hooks.handlers(node))
    worker.start(hooks.chores(node))
    log.info("worker started", worker=worker.id, protections=worker.protections.model_dump())
    return worker


def _bind(settings: Settings, host: str, port: int) -> socket.socket:
    """Before anything slow, so that a mistake shows at once. Clients that come early wait in the backlog."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (settings.tokens or settings.allow_anonymous or ipaddress.ip_address(address[0]).is_loopback):
            raise Misconfigured(
                f"Anyone who reaches {host} could use the service and read its models. "
                f"Set {PREFIX}TOKENS, or {PREFIX}ALLOW_ANONYMOUS=true if the network is the guard."
            )
        # With the protocol named, since only then does asyncio turn off Nagle's delay.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, OverflowError) as error:
        raise Misconfigured(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None


class _DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, context: Context) -> None:
        super().__init__(config)
        self._context = context

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("draining")
        await asyncio.gather(super().shutdown(sockets), self._drain())

    async def _drain(self) -> None:
        if self._context.worker:
            await asyncio.to_thread(self._context.worker.drain)
        self._context.closing = True
