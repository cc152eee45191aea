"""Routes that other systems call. A signature stands in for the bearer token."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from jax2tflite.schemas.problem import InvalidEvent, NotFound, TooLarge, Unauthorized, Unavailable
from jax2tflite.schemas.registry import MlflowEvent, Receipt
from jax2tflite.service.hooks import mlflow
from jax2tflite.service.http import problems, upload
from jax2tflite.service.http.context import Service

router = APIRouter(prefix="/v1/hooks")

# Anyone may send a body, and it is held in memory until its signature is known.
_EVENT_BYTES = 4 << 20


@router.post(
    "/mlflow",
    status_code=202,
    responses=problems.documented(InvalidEvent, Unauthorized, NotFound, TooLarge, Unavailable),
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/json": {"schema": MlflowEvent.model_json_schema()}}}
    },
)
async def mlflow_hook(request: Request, service: Service) -> Receipt:
    """Take a signed MLflow webhook delivery. A new model version's artifacts are converted afterwards."""
    body = await upload.small_body(request, _EVENT_BYTES, "MLflow event")
    return await run_in_threadpool(mlflow.accept, service.node, request.headers, body)
