"""Runs a task on a server. Every request is idempotent, since identical submissions share one run."""

import contextlib
import hashlib
import os
import ssl
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx

from jax2tflite.execution.addresses import host_of, is_loopback
from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas.job import Job, Readiness
from jax2tflite.schemas.problem import Cancelled, InvalidOption, Problem, Unavailable
from jax2tflite.schemas.task import RESULTS, Outcome, Task, Watcher

T = TypeVar("T")

# The delays between retries, in seconds. Together they outlast a restart of the server.
_RETRY_DELAYS = (0.5, 1, 2, 4, 8, 15, 30, 30, 30)
_TRANSIENT_STATUSES = (429, 502, 503, 504)


def run(
    task: Task, options: dict[str, Any], folder: Path, server: str, watch: Watcher, token: str | None = None
) -> Outcome:
    """Like `supervisor.run`, leaves the results in `folder`."""
    try:
        with _session(server, token, watch) as session:
            return session.run(task, options, folder)
    except httpx.HTTPStatusError as error:
        return Outcome(problem=_problem_in(error.response))


def release_of(server: str, watch: Watcher) -> str:
    try:
        with _session(server, None, watch) as session:
            return session.release()
    except httpx.HTTPStatusError as error:
        raise Unavailable(_problem_in(error.response).detail) from None


@contextlib.contextmanager
def _session(server: str, token: str | None, watch: Watcher) -> Iterator["_Session"]:
    with _client(server, token or os.environ.get(f"{PREFIX}TOKEN", "")) as http:
        try:
            yield _Session(http, watch)
        except httpx.RequestError as error:
            remedy = "Check the address, and that the service runs"
            if _is_tls_failure(error):
                remedy = "Check its certificate. If it speaks plain HTTP on a network that you trust, write http://"
            raise Unavailable(f"{http.base_url} does not answer: {error}. {remedy}.") from None


def _client(server: str, token: str) -> httpx.Client:
    """The password is kept out of the client's URL, which errors quote."""
    # A bare name means HTTPS, unless the request never leaves this machine.
    is_local = "://" not in server and is_loopback(host_of(server))
    url = _parse(server if "://" in server else f"{'http' if is_local else 'https'}://{server}")
    if not (token := token.strip()).isprintable():
        raise InvalidOption(f"The token has a line break or a control character in it. Correct {PREFIX}TOKEN.")
    return httpx.Client(
        base_url=url.copy_with(userinfo=b""),
        auth=(url.username, url.password) if url.userinfo else None,
        headers={b"Authorization": f"Bearer {token}".encode()} if token else {},
        timeout=httpx.Timeout(600, connect=10),  # A server may take minutes to store a large upload before it answers.
        trust_env=not is_local,  # HTTP_PROXY would send a local request elsewhere.
    )


def _parse(server: str) -> httpx.URL:
    """The refusal does not quote the text: in a malformed URL, any part may be the password."""
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(server)
        if url.scheme in ("http", "https") and url.host and not (url.query or url.fragment or "@" in url.path):
            return url
    raise InvalidOption(
        "The server is not an http or https URL such as https://convert.example. "
        "It takes no query, and any /, ? or # in a password must be percent-encoded."
    )


def _is_tls_failure(error: BaseException | None) -> bool:
    """Whether the TLS handshake was refused. Unlike a dropped connection, that is a permanent error."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLError) and error.errno == ssl.SSL_ERROR_SSL


class _Session:
    def __init__(self, http: httpx.Client, watch: Watcher) -> None:
        self._http, self._watch = http, watch

    def run(self, task: Task, options: dict[str, Any], folder: Path) -> Outcome:
        self._watch("uploading")
        job = self._with_retries(self._submit, task, options)
        try:
            while not job.finished:
                self._watch(job.stage or job.status)
                job = self._with_retries(self._poll, job)
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(httpx.RequestError):
                self._http.post(f"{job.links['self']}/cancel", timeout=2)
            raise
        if job.status == "cancelled":
            raise Cancelled(f"The job {job.id} was cancelled on the server.")
        self._watch("downloading")
        for name in RESULTS:
            if Path(name).stem in job.files:
                self._with_retries(self._download, job, folder / name)
        return Outcome(problem=job.problem, verdict=job.verdict, summary=job.summary)

    def release(self) -> str:
        response = self._with_retries(lambda: self._http.get("/readyz").raise_for_status())
        try:
            found = Readiness.model_validate_json(response.content)
        except ValueError:
            raise Unavailable(f"{response.url} is not a jax2tflite service. Check the address.") from None
        return f"{found.version} {found.release}"

    def _with_retries(self, request: Callable[..., T], *arguments: Any) -> T:
        for delay in _RETRY_DELAYS:
            try:
                return request(*arguments)
            except httpx.HTTPStatusError as error:
                if error.response.status_code not in _TRANSIENT_STATUSES:
                    raise
                asked = error.response.headers.get("Retry-After", "")
                self._wait(max(delay, int(asked) if asked.isdecimal() else 0), error.response.reason_phrase)
            except (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError) as error:
                if _is_tls_failure(error):
                    raise
                self._wait(delay, str(error))
        return request(*arguments)

    def _wait(self, seconds: float, reason: str) -> None:
        self._watch(f"trying again in {seconds} s ({reason})")
        time.sleep(seconds)

    def _submit(self, task: Task, options: dict[str, Any]) -> Job:
        with contextlib.ExitStack() as opened:
            files = [(file.part, (file.filename, opened.enter_context(_opened(file.path)))) for file in task.inputs]
            response = self._http.post("/v1/jobs", params={"kind": task.kind}, data=options, files=files)
        return Job.model_validate_json(response.raise_for_status().content)

    def _poll(self, job: Job) -> Job:
        response = self._http.get(job.links["self"], params={"wait": 1})
        return Job.model_validate_json(response.raise_for_status().content)

    def _download(self, job: Job, target: Path) -> None:
        digest = hashlib.sha256()
        with self._http.stream("GET", job.links[target.stem]) as response, target.open("wb") as file:
            if not response.is_success:
                response.read()
                response.raise_for_status()
            for chunk in response.iter_bytes():
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != job.files[target.stem].sha256:
            raise httpx.ReadError(f"the {target.stem} arrived damaged")


def _opened(path: Path) -> IO[bytes]:
    """Open an input for upload. A folder is sent as a zip."""
    if not path.is_dir():
        return path.open("rb")
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        for member in sorted(path.rglob("*")):
            archive.write(member, member.relative_to(path))
    file.seek(0)
    return file


def _problem_in(response: httpx.Response) -> Problem:
    if response.headers.get("Content-Type") == "application/problem+json":
        return Problem.model_validate_json(response.content)
    answer = f"{response.status_code} {response.reason_phrase}"
    return Unavailable(f"{response.url} answered {answer}. Check the address, and any proxy on the way.").problem()
