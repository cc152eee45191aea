"""Routes for orchestrators and monitors."""

import prometheus_client
from fastapi import APIRouter, Depends, Response
from fastapi.responses import PlainTextResponse

from jax2tflite.schemas.job import Readiness
from jax2tflite.schemas.problem import Unauthorized, Unavailable
from jax2tflite.service import metrics
from jax2tflite.service.api import problems
from jax2tflite.service.api.context import Service, authorize

router = APIRouter()


@router.get("/healthz", response_class=PlainTextResponse)
async def health() -> str:
    """Whether the process answers at all."""
    return "ok\n"


@router.get("/readyz", responses=problems.documented(Unavailable))
def readiness(service: Service) -> Readiness:
    """Whether the database and the store answer, and which protections are on."""
    return service.node.ledger.readiness()


@router.get(
    "/metrics",
    response_class=PlainTextResponse,
    dependencies=[Depends(authorize)],
    responses=problems.documented(Unauthorized, Unavailable),
)
def prometheus_metrics(service: Service) -> Response:
    for status, count in service.node.ledger.backlog().items():
        metrics.runs.labels(status).set(count)
    metrics.workers.set(service.node.ledger.readiness().workers)
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)
