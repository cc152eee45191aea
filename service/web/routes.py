"""The page at `/`, the parts of it that its script asks for, and a job's report as a page.

The page itself holds no user data, so it needs no token. Its script sends one for all the rest.
"""

import hashlib
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, RootModel, ValidationError

from jax2tflite.reports.html import REPORT_POLICY, report_html
from jax2tflite.schemas import VERSION, problem
from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.job import Job
from jax2tflite.schemas.release import ModelComparison
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import COMPARISON, INSPECTION, REPORT, Kind
from jax2tflite.service.http import problems, upload
from jax2tflite.service.http.context import Context, Service, authorize
from jax2tflite.service.web import classify, controls
from jax2tflite.service.web.rendering import PAGE_POLICY, render

Document = TypeVar("Document", bound=BaseModel)

router = APIRouter(default_response_class=HTMLResponse)

_GUARDED: dict[str, Any] = {"dependencies": [Depends(authorize)]}
_REFUSALS = (problem.Unauthorized, problem.Unavailable, problem.NotFound, problem.NotReady, problem.NoResult)
_STAGES: dict[Kind, tuple[str, ...]] = {
    "convert": ("read", "import", "optimize", "emit", "quantize", "check", "gate"),
    "verify": ("read", "import", "check", "gate"),
    "compare": ("compare",),
}
_JOBS_PER_PAGE = 15
_LIST_BYTES = 4 << 20
_SCRIPTS = {file.name: file.read_bytes() for file in (files(__package__) / "scripts").iterdir()}
_UNCACHED = {"Cache-Control": "no-store"}


@router.get("/", include_in_schema=False)
def page(service: Service) -> HTMLResponse:
    settings = service.node.settings
    html = render(
        "page.html",
        purposes=controls.PURPOSES,
        groups=controls.grouped(settings.options({})),
        leading=controls.LEADING,
        guarded=bool(settings.tokens),
        upload_bytes=settings.upload_bytes,
        version=VERSION,
    )
    return _answer(html, PAGE_POLICY)


@router.get("/page/scripts/{name}", include_in_schema=False)
def script(name: str) -> Response:
    if name not in _SCRIPTS:
        raise problem.NotFound(f"The page has no script {name!r}. Load the page again.")
    return Response(_SCRIPTS[name], media_type="text/javascript", headers=_UNCACHED)


@router.post("/page/parts", include_in_schema=False, response_class=JSONResponse)
async def parts(request: Request) -> list[classify.Classification]:
    """Classify the page's files. It stores nothing and reads nothing, so it needs no token."""
    return await run_in_threadpool(classify.classify, await _body(request, classify.FileList, "list of files"))


@router.post("/page/options", include_in_schema=False, response_class=JSONResponse)
async def check_options(request: Request, service: Service) -> dict[str, object] | None:
    """What is wrong with the page's options, if anything. It stores nothing, so it needs no token."""
    given = await _body(request, RootModel[dict[str, str]], "set of options")
    try:
        service.node.settings.options(given.root)
    except problem.InvalidOption as refusal:
        return controls.fault(refusal.problem())
    return None


@router.get("/page/jobs", include_in_schema=False, **_GUARDED)
def recent_jobs(service: Service, before: Annotated[int | None, Query(ge=0, le=2**53)] = None) -> HTMLResponse:
    """Inspections are left out, since the page makes one for every artifact that is dropped on it."""
    jobs = service.node.jobs.page(_JOBS_PER_PAGE, before, None, list(_STAGES))
    return _fragment(service, "jobs.html", page=jobs, before=before)


@router.get("/page/jobs/{id}", include_in_schema=False, **_GUARDED)
def job_view(id: str, service: Service) -> HTMLResponse:
    job = service.node.jobs.get(id)
    return _fragment(
        service,
        "job.html",
        job=job,
        stages=_stages(job),
        fault=job.problem and controls.fault(job.problem),
        report=_stored(service, job, REPORT, Report),
        inspection=_stored(service, job, INSPECTION, Inspection),
        compared=_stored(service, job, COMPARISON, ModelComparison),
    )


@router.get("/v1/jobs/{id}/report.html", responses=problems.documented(*_REFUSALS), **_GUARDED)
def get_report_html(id: str, service: Service) -> HTMLResponse:
    """The report as one self-contained page."""
    _, content = service.node.jobs.read(id, REPORT)
    response = _answer(report_html(Report.model_validate_json(b"".join(content))))
    response.headers["ETag"] = f'"{hashlib.sha256(response.body).hexdigest()}"'
    return response


async def _body(request: Request, kind: type[Document], what: str) -> Document:
    try:
        return kind.model_validate_json(await upload.small_body(request, _LIST_BYTES, what))
    except ValidationError:
        raise problem.InvalidOption(f"The body is not a {what}. Load the page again.") from None


def _stored(service: Context, job: Job, name: str, kind: type[Document]) -> Document | None:
    if name.removesuffix(".json") not in job.files:
        return None
    return kind.model_validate_json(b"".join(service.node.jobs.read(job.id, name)[1]))


def _stages(job: Job) -> list[str]:
    skipped = {"quantize": job.options.get("quantize", "none") == "none", "check": job.options["parity"] == "off"}
    skipped["gate"] = True  # It is shown once it runs, since a job does not say whether it has a baseline.
    now = (job.stage or "").partition(":")[0]  # the rest is its progress
    stages = [stage for stage in _STAGES.get(job.kind, ()) if stage == now or not skipped.get(stage)]
    stages = [job.stage if job.stage and stage == now else stage for stage in stages]
    return stages if job.stage is None or job.stage in stages else [job.stage]


def _fragment(service: Context, template: str, **values: Any) -> HTMLResponse:
    chosen = partial(controls.chosen, defaults=service.node.settings.options({}))
    return _answer(render(template, chosen=chosen, **values))


def _answer(html: str, policy: str = REPORT_POLICY) -> HTMLResponse:
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, **_UNCACHED})
