"""Real `jax2tflite` processes for the tests and the benchmark to talk to."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("jax2tflite"))
TIMEOUT = 300
_GATE = tempfile.TemporaryDirectory()

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs Linux or macOS")


def needs(present, what):
    if not present:
        pytest.skip(f"needs {what}")


def tool(path):
    """A program that .ci/install-services installs."""
    program = ROOT / ".tools" / path
    needs(program.exists(), f"{program.name}: run .ci/install-services")
    return str(program)


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def until(condition, pause=0.1):
    """The condition's first true value. A server that is not there yet counts as false."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError, psutil.NoSuchProcess):
            if value := condition():
                return value
        time.sleep(pause)
    raise TimeoutError(f"still false after {TIMEOUT} s: {condition}")


def environment(**settings):
    """The caller's environment, with these settings in place of its own."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JAX2TFLITE_", "AWS_"))}
    given = {name if name.isupper() else f"JAX2TFLITE_{name.upper()}": str(value) for name, value in settings.items()}
    return {**inherited, "JAX2TFLITE_BACKEND": "direct", **given}


def cli(*arguments, cwd=None, **settings):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), cwd=cwd, capture_output=True, text=True, timeout=300)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def suspended(process):
    """A server that takes connections and answers none."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


class Process:
    """A program in the background, with its output in a file. Leaving the `with` ends all that it started."""

    def __init__(self, command, log, **popen):
        self.command, self.log, self._popen = [str(word) for word in command], log, popen

    def start(self):
        with self.log.open("w") as log:
            self.process = psutil.Popen(self.command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, **self._popen)
        return self

    def wait_for(self, condition):
        until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.log.read_text()
        return self

    def kill(self):
        """As `kill -9` of the one process. Returns those that it had started."""
        descendants = self.process.children(recursive=True)
        self.process.kill()
        self.process.wait()
        return descendants

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for process in self.kill() if self.process.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Worker(Process):
    ready = "worker started"

    def __init__(self, folder, *, arguments=("worker",), **settings):
        needs(os.name == "posix", "Linux or macOS, for the service")
        self.data = folder / "data"
        self.data.mkdir(parents=True)
        command = [COMMAND, *arguments, "--data-dir", self.data]
        gate = os.pathsep.join([str(Path(__file__).with_name("gate")), _GATE.name])
        super().__init__(command, folder / "log", env=environment(**{"PYTHONPATH": gate, **settings}))

    def start(self):
        return super().start().wait_for(lambda: self.events(self.ready))

    def events(self, name):
        lines = self.log.read_text().splitlines(keepends=True)
        records = (json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n"))
        return [record for record in records if record["event"] == name]

    def held_child(self):
        return held_child([self])[1]


def job_processes(workers):
    """Each process that runs a job, which is a child of a forkserver, with its worker."""
    parents = {process.pid: process.info["ppid"] for process in psutil.process_iter(["ppid"])}
    by_pid = {worker.process.pid: worker for worker in workers}
    owners = {pid: by_pid.get(parents.get(parent)) for pid, parent in parents.items()}
    return [(worker, child) for pid, worker in owners.items() if worker and not gone(child := psutil.Process(pid))]


@contextlib.contextmanager
def holding():
    """Jobs that start in here stop at their first stage, and so stay `running` until their process is resumed."""
    needs(sys.platform == "linux", "Linux, where jobs are forked")
    (gate := Path(_GATE.name, "closed")).touch()
    try:
        yield
    finally:
        gate.unlink()


def held_child(workers):
    """The worker and the process of a job that `holding` has stopped."""
    return until(lambda: [pair for pair in job_processes(workers) if pair[1].status() == psutil.STATUS_STOPPED])[0]


class Service(Worker):
    ready = "serving"

    def __init__(self, folder, *arguments, **settings):
        [port] = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        token = settings.get("tokens", "").split(",")[0]
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT)
        super().__init__(folder, arguments=("serve", "--port", port, *arguments), **settings)

    def start(self):
        return super().start().wait_for(lambda: self.http.get("/readyz").is_success)

    def convert(self, artifact, **options):
        return self.http.post("/v1/convert", content=artifact, params=options)

    def submit(self, artifact, **options):
        return self.http.post("/v1/jobs", content=artifact, params=options).raise_for_status().json()

    def submit_and_hold(self, artifact):
        """A running job, and its stopped process."""
        with holding():
            return self.submit(artifact, parity="off"), self.held_child()

    def job(self, job, wait=0):
        return self.http.get(job["links"]["self"], params={"wait": wait}).raise_for_status().json()

    def finish(self, job):
        return self.job(job, wait=TIMEOUT - 5)

    def model(self, job):
        job = self.finish(job)
        assert job["status"] == "succeeded", job
        return self.http.get(job["links"]["model"]).raise_for_status().content


def refusal(response, status, code):
    """Check that a response is this problem, and give its detail."""
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json"), (
        response.text
    )
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code), problem
    return problem["detail"]
