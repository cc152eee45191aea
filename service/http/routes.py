"""The routes under /v1 that take a bearer token."""

import math
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from jax2tflite.schemas import problem
from jax2tflite.schemas.formats import FORMATS, Format, download_name
from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.job import Job, JobPage, Status
from jax2tflite.schemas.release import ModelComparison
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import COMPARISON, FAILING_INPUTS, INSPECTION, MODEL, REPORT, Kind
from jax2tflite.service.http import problems, upload
from jax2tflite.service.http.context import Context, Service, authorize

router = APIRouter(
    prefix="/v1",
    dependencies=[Depends(authorize)],
    responses=problems.documented(problem.Unauthorized, problem.Forbidden, problem.Unavailable),
)

_ON_SUBMIT = (problem.InvalidArtifact, problem.InvalidOption, problem.InvalidWeights, problem.TooLarge, problem.Busy)
_ON_RUN = (problem.InvalidSamples, problem.Cancelled, problem.Unsupported, problem.ParityFailed, problem.LimitExceeded)
_SUBMITTING = problems.documented(*_ON_SUBMIT)
_RUNNING = problems.documented(*_ON_SUBMIT, *_ON_RUN, problem.GateFailed, problem.InvalidModel, problem.Internal)
_FINDING = problems.documented(problem.NotFound)
_READING = problems.documented(problem.NotFound, problem.NotReady, problem.NoResult)

_JSON = Format("application/json", ".json")
_LABELS = {
    **dict.fromkeys((REPORT, INSPECTION, COMPARISON), _JSON),
    FAILING_INPUTS: Format("application/octet-stream", ".npz"),
}


def _file(description: str, *formats: Format) -> dict[int | str, dict[str, Any]]:
    content = {media_type: {"schema": {"type": "string", "format": "binary"}} for media_type, _ in formats}
    return {200: {"description": description, "content": content}}


_MODEL = _file("The model. `X-Parity` is the verdict, and `X-Job-Id` leads to the report.", *FORMATS.values())


@router.post(
    "/convert", response_class=Response, responses=_MODEL | _RUNNING, openapi_extra=upload.described("convert")
)
async def convert(request: Request, service: Service) -> Response:
    """Convert an artifact and wait for the model. The job continues if the client disconnects."""
    return await _perform(request, service, "convert", MODEL)


@router.post("/inspect", response_model=Inspection, responses=_RUNNING, openapi_extra=upload.described("inspect"))
async def inspect(request: Request, service: Service) -> Response:
    """Show an artifact's inputs and outputs, and all that would not convert. It takes a .tflite too."""
    return await _perform(request, service, "inspect", INSPECTION)


@router.post("/verify", response_model=Report, responses=_RUNNING, openapi_extra=upload.described("verify"))
async def verify(request: Request, service: Service) -> Response:
    """Check a .tflite from any converter against its artifact."""
    return await _perform(request, service, "verify", REPORT)


@router.post("/compare", response_model=ModelComparison, responses=_RUNNING, openapi_extra=upload.described("compare"))
async def compare(request: Request, service: Service) -> Response:
    """Show how a .tflite differs from a baseline: in signatures, size, ops, runtime, latency and outputs."""
    return await _perform(request, service, "compare", COMPARISON)


@router.post("/jobs", status_code=202, responses=_SUBMITTING, openapi_extra=upload.described("convert", "verify"))
async def submit_job(request: Request, response: Response, service: Service, kind: Kind = "convert") -> Job:
    """Take the same request as the route that `kind` names, and answer once it is safely stored."""
    query = [(name, value) for name, value in upload.query_of(request) if name != "kind"]
    job = await _submit(request, service, kind, query)
    response.headers.update({"Location": job.links["self"], "X-Job-Id": job.id})
    return job


@router.get("/jobs", responses=problems.documented(problem.InvalidOption))
async def list_jobs(
    service: Service,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    before: Annotated[int | None, Query(ge=0, le=2**53, description="The last page's `next`.")] = None,
    status: Status | None = None,
    kind: Kind | None = None,
) -> JobPage:
    return await service.query(service.node.jobs.page, limit, before, status, [kind] if kind else [])


@router.get("/jobs/{id}", responses=_FINDING | problems.documented(problem.InvalidOption))
async def get_job(
    id: str,
    request: Request,
    service: Service,
    wait: Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the job to end.")] = 0,
) -> Job:
    return await service.wait(request, await service.query(service.node.jobs.get, id), wait)


@router.post("/jobs/{id}/cancel", responses=_FINDING)
async def cancel_job(id: str, service: Service) -> Job:
    """Cancel a job that is queued or running. One that has ended stays as it is, so this is safe to repeat."""
    return await service.query(service.node.jobs.cancel, id) or await service.query(service.node.jobs.get, id)


@router.delete("/jobs/{id}", response_model=Job, responses={204: {"description": "Deleted."}, **_FINDING})
def delete_job(id: str, service: Service) -> Job | Response:
    """Cancel a job that is queued or running, and answer with it. Delete one that has ended, with its files."""
    if job := service.node.jobs.cancel(id):
        return job
    service.node.jobs.delete(id)
    return Response(status_code=204)


@router.get("/jobs/{id}/model", response_class=Response, responses=_MODEL | _READING)
def get_model(id: str, service: Service) -> Response:
    """A job that failed with `parity_failed` or `gate_failed` has a model too."""
    return _result(service, id, MODEL)


@router.get("/jobs/{id}/report", response_model=Report, responses=_READING)
def get_report(id: str, service: Service) -> Response:
    return _result(service, id, REPORT)


@router.get("/jobs/{id}/inspection", response_model=Inspection, responses=_READING)
def get_inspection(id: str, service: Service) -> Response:
    return _result(service, id, INSPECTION)


@router.get("/jobs/{id}/comparison", response_model=ModelComparison, responses=_READING)
def get_comparison(id: str, service: Service) -> Response:
    return _result(service, id, COMPARISON)


@router.get(
    "/jobs/{id}/failing_inputs.npz",
    response_class=Response,
    responses=_file("Inputs on which parity failed, fit to send as `samples`.", _LABELS[FAILING_INPUTS]) | _READING,
)
def get_failing_inputs(id: str, service: Service) -> Response:
    return _result(service, id, FAILING_INPUTS)


async def _submit(request: Request, service: Context, kind: Kind, query: upload.Fields) -> Job:
    with service.node.scratch.folder() as folder:
        submission = await upload.receive(request, kind, query, folder, service.node.settings)
        job = await run_in_threadpool(service.node.jobs.submit, submission)
    if service.worker and not job.cached:
        service.worker.wake()
    return job


async def _perform(request: Request, service: Context, kind: Kind, result: str) -> Response:
    job = await _submit(request, service, kind, upload.query_of(request))
    request.state.job = job.id  # for the log, should the client leave before there is an answer that names it
    job = await service.wait(request, job, math.inf)
    if job.status == "succeeded":
        return await run_in_threadpool(_result, service, job.id, result)
    if job.status == "cancelled":
        job.problem = problem.Cancelled("The job was cancelled while this request waited.").problem()
    stopping = f"This node is stopping. The job is kept: repeat the request, or follow {job.links['self']}."
    return problems.answer(job.problem or problem.Unavailable(stopping).problem(), _headers(job))


def _result(service: Context, job_id: str, name: str) -> Response:
    job, content = service.node.jobs.read(job_id, name)
    link = Path(name).stem
    file, label = job.files[link], _LABELS.get(name) or FORMATS[job.options["format"]]
    headers = {**_headers(job), "Content-Length": str(file.size), "ETag": f'"{file.sha256}"'}
    if label is not _JSON:
        escaped = quote(download_name(job.artifacts, label.extension) if name == MODEL else name, safe="")
        headers["Content-Disposition"] = f"attachment; filename=\"{escaped}\"; filename*=UTF-8''{escaped}"
    return StreamingResponse(content, media_type=label.media_type, headers=headers)


def _headers(job: Job) -> dict[str, str]:
    return {"X-Job-Id": job.id, **({"X-Parity": job.verdict} if job.verdict else {})}
