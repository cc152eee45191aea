"""Every error as an RFC 9457 problem document, in the answers and in their schema."""

from collections import defaultdict
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jax2tflite.reports import text
from jax2tflite.schemas.problem import Internal, InvalidOption, Problem, Refusal, Unavailable
from jax2tflite.service.jobs import database

log = structlog.get_logger()

MEDIA_TYPE = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "2"}}
# nginx's status for a client that left. It reaches only our log.
_CLIENT_LEFT = 499


def answer(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**_HEADERS.get(problem.status, {}), **(headers or {})}
    return _Answer(problem, headers)


class _Answer(Response):
    """A problem document, or a few lines of text for a client whose first choice is `text/plain`."""

    def __init__(self, problem: Problem, headers: Mapping[str, str]) -> None:
        super().__init__(problem.model_dump_json() + "\n", problem.status, headers, MEDIA_TYPE)
        self._text = PlainTextResponse(text.failure(problem) + "\n", problem.status, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wants_text = Headers(scope=scope).get("Accept", "").startswith("text/plain")
        await (self._text if wants_text else super().__call__)(scope, receive, send)


def documented(*refusals: type[Refusal]) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that may refuse in these ways."""
    codes = defaultdict(list)
    for refusal in refusals:
        codes[refusal.status].append(f"`{refusal.code}`")
    content = {MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{Problem.__name__}"}}}
    return {status: {"description": ", ".join(names), "content": content} for status, names in codes.items()}


def handle_errors(app: FastAPI) -> None:
    for kind in (
        Refusal,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        OSError,
        *database.TRANSIENT_ERRORS,
        Exception,
    ):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return answer(error.problem())
        case RequestValidationError():
            mistakes = (f"{mistake['loc'][-1]} is not valid: {mistake['msg']}." for mistake in error.errors())
            return answer(InvalidOption(" ".join(mistakes)).problem())
        case HTTPException():
            status = HTTPStatus(error.status_code)
            detail = f"There is no route {request.method} {request.url.path}. /docs lists the routes."
            problem = Problem(title=status.phrase, status=status, code=status.name.lower(), detail=detail)
            return answer(problem, _allowed(request) or error.headers)
        case ClientDisconnect():
            return Response(status_code=_CLIENT_LEFT)
    if isinstance(error, (OSError, *database.TRANSIENT_ERRORS)):
        log.warning("storage failed", error=str(error).partition("\n")[0])
        cause = "disk is full, or its store" if isinstance(error, OSError) else "disk is full, or its database"
        return answer(Unavailable(f"The service's {cause} does not answer. Try again later.").problem())
    return answer(Internal("The service failed. This is a bug; the service's log has more.").problem())


def _allowed(request: Request) -> dict[str, str]:
    """All the methods of the request's path. The router knows only those of the first route that has it."""
    methods = request.app.openapi()["paths"].get(getattr(request.scope.get("route"), "path", None))
    return {"Allow": ", ".join(methods).upper()} if methods else {}
