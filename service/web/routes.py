"""The page at `/`, the parts of it that its script asks for, and a job's report as a page.

The page itself holds nothing of anyone's, so it needs no token. Its script sends one for all the rest.
"""

from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from fastapi import APIRouter, Depends, Query
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from jax2tflite.schemas import VERSION, problem
from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.job import Job
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import INSPECTION, REPORT
from jax2tflite.service.api import problems
from jax2tflite.service.api.context import Context, Service, authorize
from jax2tflite.service.web.rendering import PAGE_POLICY, REPORT_POLICY, render, report_html

Document = TypeVar("Document", bound=BaseModel)

router = APIRouter(default_response_class=HTMLResponse)

_GUARDED: dict[str, Any] = {"dependencies": [Depends(authorize)]}
_REFUSALS = (problem.Unauthorized, problem.Unavailable, problem.NotFound, problem.NotReady, problem.NoResult)
_STAGES = {"convert": ("read", "import", "optimize", "emit", "check"), "verify": ("read", "import", "check")}
_JOBS_AT_ONCE = 15


class _Control(NamedTuple):
    name: str
    description: str
    default: str
    choices: tuple[str, ...]


@router.get("/", include_in_schema=False)
def page(service: Service) -> HTMLResponse:
    settings = service.node.settings
    controls = [_control(name, settings.options({})) for name in Options.model_fields]
    return _answer(render("page.html", controls=controls, guarded=bool(settings.tokens), version=VERSION), PAGE_POLICY)


@router.get("/page/jobs", include_in_schema=False, **_GUARDED)
def recent_jobs(service: Service, before: Annotated[int | None, Query(ge=0, le=2**53)] = None) -> HTMLResponse:
    return _answer(render("jobs.html", page=service.node.ledger.page(_JOBS_AT_ONCE, before, None, ()), before=before))


@router.get("/page/jobs/{id}", include_in_schema=False, **_GUARDED)
def job_view(id: str, service: Service) -> HTMLResponse:
    job = service.node.ledger.get(id)
    stages = _STAGES.get(job.kind, ("read",))
    return _answer(
        render(
            "job.html",
            job=job,
            stages=stages if job.stage in (None, *stages) else (job.stage,),
            report=_stored(service, job, REPORT, Report),
            inspection=_stored(service, job, INSPECTION, Inspection),
        )
    )


@router.get("/v1/jobs/{id}/report.html", responses=problems.documented(*_REFUSALS), **_GUARDED)
def get_report_html(id: str, service: Service) -> HTMLResponse:
    """The report as one self-contained page."""
    _, content = service.node.ledger.read(id, REPORT)
    return _answer(report_html(Report.model_validate_json(b"".join(content))))


def _stored(service: Context, job: Job, name: str, kind: type[Document]) -> Document | None:
    if name.removesuffix(".json") not in job.files:
        return None
    return kind.model_validate_json(b"".join(service.node.ledger.read(job.id, name)[1]))


def _control(name: str, defaults: Options) -> _Control:
    field, default = Options.model_fields[name], getattr(defaults, name)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    choices = (False, True) if field.annotation is bool else choices
    description = (field.description or "").replace("`", "")
    return _Control(name, description, "" if default is None else str(default), tuple(map(str, choices)))


def _answer(html: str, policy: str = REPORT_POLICY) -> HTMLResponse:
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "Cache-Control": "no-store"})
