"""Routes for orchestrators and monitors."""

import anyio
import prometheus_client
from fastapi import APIRouter, Depends, Response
from fastapi.responses import PlainTextResponse

from jax2tflite.schemas.job import Readiness
from jax2tflite.schemas.problem import Forbidden, Unauthorized, Unavailable
from jax2tflite.service import metrics
from jax2tflite.service.http import problems
from jax2tflite.service.http.context import Service, authorize

# Every node has the probes. An API node has `router` too, and a worker that runs alone has `worker_router`.
probes, router, worker_router = APIRouter(), APIRouter(), APIRouter()

_READINESS_SECONDS = 4


@probes.get("/healthz", response_class=PlainTextResponse)
async def health() -> str:
    """Whether the process answers at all."""
    return "ok\n"


@probes.get("/readyz", responses=problems.documented(Unavailable))
async def readiness(service: Service) -> Readiness:
    """Whether the database and the store answer, and which protections are on."""
    with anyio.move_on_after(_READINESS_SECONDS):
        return await anyio.to_thread.run_sync(service.node.jobs.readiness, abandon_on_cancel=True)
    raise Unavailable(f"The service's database or store did not answer in {_READINESS_SECONDS} s. Try again later.")


@router.get(
    "/metrics",
    response_class=PlainTextResponse,
    dependencies=[Depends(authorize)],
    responses=problems.documented(Unauthorized, Forbidden, Unavailable),
)
def prometheus_metrics(service: Service) -> Response:
    for status, count in service.node.jobs.backlog().items():
        metrics.runs.labels(status).set(count)
    metrics.workers.set(len(service.node.jobs.live_workers()))
    return process_metrics()


@worker_router.get("/metrics")
def process_metrics() -> Response:
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)
