"""The parent's side: start a child, enforce its time limit, and diagnose its exit."""

import contextlib
import errno
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from jax2tflite.execution.protocol import DISK_FULL, LOG, OUTCOME, REQUEST, STAGES, Child, Killed, Request
from jax2tflite.execution.settings import PREFIX, TaskSettings
from jax2tflite.schemas.problem import Internal, InvalidArtifact, LimitExceeded, Refusal
from jax2tflite.schemas.task import Outcome, Task, Watcher

_TICK_SECONDS = 0.1
_LOG_BYTES = 8192
# POSIX fixes these numbers, and Python on Windows has no names for them.
_SIGKILL, _SIGALRM = 9, 14
# On Windows a crash exits with an NTSTATUS error code, from this one up.
_FIRST_NTSTATUS_ERROR = 0xC0000000
# How Python, C++, XLA, LLVM and the loader each say that an allocation failed. The last is XLA's abort on reading a
# result that it had no memory to make.
_OUT_OF_MEMORY = re.compile(
    "MemoryError|bad_alloc|RESOURCE_EXHAUSTED|out of memory|allocate memory|failed to map segment"
    "|pthread_create.* failed|can't start new thread|buffer_.IsConcrete",
    re.IGNORECASE,
)
# The stages in which native code parses the user's bytes without validating them.
_PARSING_STAGES = ("read", "import")
# MLIR's bindings decode a name when it is first asked for, which may be in any stage, and abort if it is not UTF-8.
_BROKEN_TEXT = "nanobind::str(): conversion error"


def run(task: Task, folder: Path, settings: TaskSettings, start: Callable[[Path], Child], watch: Watcher) -> Outcome:
    """Run a task in `folder`, and leave its results there. Raises Killed, or OSError for a full disk."""
    request = Request(
        task=task, limits=settings.limit, seconds=settings.job_seconds, memory_bytes=settings.memory_bytes
    )
    (folder / REQUEST).write_bytes(request.model_dump_json().encode())
    child = start(folder)
    deadline, told = time.monotonic() + request.seconds, 0
    try:
        while True:
            status, stages = child.wait(_TICK_SECONDS), _stages(folder)
            for stage in stages[told:]:  # Even one that began and ended within the tick.
                watch(stage)
            told, latest = len(stages), next(reversed(stages), None)
            if status is not None or time.monotonic() >= deadline:
                break
            watch(latest)
    finally:
        child.kill()
    if status == 0:
        return Outcome.model_validate_json((folder / OUTCOME).read_bytes())
    log = _log_tail(folder)
    return Outcome(problem=_diagnose(status, latest, log, request).problem(), log_tail=log)


def _log_tail(folder: Path) -> str:
    """The end of the child's stdout and stderr."""
    with contextlib.suppress(FileNotFoundError), open(folder / LOG, "rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return log.read().decode(errors="replace").strip()
    return ""


def _stages(folder: Path) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return (folder / STAGES).read_text("utf-8").splitlines()
    return []


def _diagnose(status: int | None, stage: str | None, log: str, request: Request) -> Refusal:
    during = f" in the stage {stage!r}" if stage else ""
    if status == DISK_FULL or os.strerror(errno.ENOSPC) in log:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if status is None or status == -_SIGALRM:
        # If a run times out before the job does, the report names that run and says whether it has a loop.
        other = f", or lower {PREFIX}LIMIT_RUN_SECONDS to learn which run is slow" if stage == "check" else ""
        return LimitExceeded(
            f"The job passed its limit of {request.seconds} s{during}. Raise {PREFIX}JOB_SECONDS{other}."
        )
    if status in (-_SIGKILL, -signal.SIGTERM):
        raise Killed(f"The job's process was killed{during}, most likely for lack of memory. Use a larger machine.")
    if _OUT_OF_MEMORY.search(log):
        return LimitExceeded(
            f"The job passed its limit of {request.memory_bytes >> 20} MiB of memory{during}. "
            f"Use smaller shapes, or raise {PREFIX}MEMORY_BYTES."
        )
    crashed = status < 0 or status >= _FIRST_NTSTATUS_ERROR
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status:#x}" if crashed else log.split("\n")[-1]
    # Damaged bytes can crash MLIR's parser. Python errors on them become refusals, so a traceback means a bug.
    if (crashed and stage in _PARSING_STAGES) or _BROKEN_TEXT in log:
        return InvalidArtifact(
            f"The artifact seems corrupted: reading it ended in {cause!r}. Export it again, and copy it as binary. "
            "If it is just as JAX wrote it, this is a bug in jax2tflite; please report it."
        )
    return Internal(f"The converter failed{during}: {cause}. This is a bug in jax2tflite; please report it.")
