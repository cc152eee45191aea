"""The application: its routers, its error handling and its access log."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from http import HTTPMethod
from typing import Any

import structlog
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax2tflite.schemas import VERSION
from jax2tflite.schemas.problem import Unavailable
from jax2tflite.service import metrics
from jax2tflite.service.http import hooks, monitoring, problems, routes
from jax2tflite.service.http.context import Context
from jax2tflite.service.http.cross_site import CrossSiteGuard
from jax2tflite.service.web import routes as pages

log = structlog.get_logger()

_PROBES = ("/healthz", "/readyz", "/metrics")


def create_app(context: Context, host: str) -> FastAPI:
    app = FastAPIOffline(
        title="jax2tflite",
        version=VERSION,
        summary="Converts jax.export artifacts to TFLite models, and checks them against JAX.",
        redoc_url=None,
        static_url="/docs/static",
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = context
    app.openapi = partial(_openapi, app)  # type: ignore[method-assign]
    app.include_router(routes.router)
    app.include_router(hooks.router)
    app.include_router(monitoring.probes)
    app.include_router(monitoring.router)
    app.include_router(pages.router)
    if not (settings := context.node.settings).tokens:
        app.add_middleware(CrossSiteGuard, settings.allowed_hosts, host)
    app.add_middleware(_AccessLog)
    problems.handle_errors(app)
    return app


def create_worker_app(context: Context) -> FastAPI:
    """What a worker that runs alone serves: its probes and its metrics."""
    app = FastAPI(openapi_url=None)
    app.state.context = context
    app.include_router(monitoring.probes)
    app.include_router(monitoring.worker_router)
    problems.handle_errors(app)
    return app


def _openapi(app: FastAPI) -> dict[str, Any]:
    """Without FastAPI's own 422, which `problems` answers as 400, and with no token unless one is needed."""
    schema = FastAPI.openapi(app)
    for operation in _operations(schema):
        if "application/json" in operation["responses"].get("422", {}).get("content", {}):
            del operation["responses"]["422"]
        if not app.state.context.node.settings.tokens:
            operation.pop("security", None)
    for unused in ("HTTPValidationError", "ValidationError"):
        schema["components"]["schemas"].pop(unused, None)
    return schema


def _operations(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (operation for path in schema["paths"].values() for operation in path.values())


class _AccessLog:
    """Logs and counts each request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, job, answered = time.monotonic(), 500, None, False

        async def observe(message: Message) -> None:
            nonlocal status, job, answered
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Content-Type-Options"] = "nosniff"
                status, job, answered = int(message["status"]), headers.get("X-Job-Id"), True
            await send(message)

        try:
            await self._app(scope, receive, observe)
        except asyncio.CancelledError:  # The drain is over. uvicorn would answer 500, which clients do not retry.
            if answered:
                raise
            stopping = Unavailable("This node is stopping. Repeat the request.")
            await problems.answer(stopping.problem())(scope, receive, observe)
        finally:
            seconds = time.monotonic() - started
            # Labels come from fixed sets, or a client could make a series per request.
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            route = getattr(scope.get("route"), "path", "other")
            metrics.request_seconds.labels(method, route, status).observe(seconds)
            if route not in _PROBES or status != 200:
                job = job or scope.get("state", {}).get("job") or scope.get("path_params", {}).get("id")
                log.info(
                    "request", method=method, path=scope["path"], status=status, job=job, seconds=round(seconds, 3)
                )
