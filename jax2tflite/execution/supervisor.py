"""The parent's side: start a child, hold it to its time, and make sense of how it ended."""

import contextlib
import errno
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from jax2tflite.execution.protocol import LOG, NO_ROOM, ORDER, OUTCOME, STAGES, Order
from jax2tflite.execution.settings import PREFIX, TaskSettings
from jax2tflite.schemas.problem import Internal, InvalidArtifact, LimitExceeded, Refusal
from jax2tflite.schemas.task import Outcome, Task, Watcher

_TICK_SECONDS = 0.1
_LOG_BYTES = 8192
# How Python, C++, XLA, LLVM and the loader each say that an allocation failed. The last is XLA's abort on reading a
# result that it had no memory to make.
_OUT_OF_MEMORY = re.compile(
    "MemoryError|bad_alloc|RESOURCE_EXHAUSTED|out of memory|allocate memory|failed to map segment"
    "|pthread_create.* failed|can't start new thread|buffer_.IsConcrete",
    re.IGNORECASE,
)
# Where native code parses the user's bytes, and trusts them.
_PARSING_STAGES = ("read", "import")
# MLIR's bindings decode a name when it is first asked for, which may be in any stage, and abort if it is not UTF-8.
_BROKEN_TEXT = "nanobind::str(): conversion error"


class Child(Protocol):
    """The part of multiprocessing.Process that supervision needs."""

    @property
    def pid(self) -> int | None: ...

    @property
    def exitcode(self) -> int | None: ...

    def join(self, timeout: float | None = None) -> None: ...


class Killed(LimitExceeded):
    """Something outside ended the child: an operator, or the kernel for want of memory. Another try may succeed."""


def run(task: Task, folder: Path, settings: TaskSettings, start: Callable[[Path], Child], watch: Watcher) -> Outcome:
    """Carry out a task in `folder`, and leave its results there. Raises Killed, or OSError for a full disk."""
    order = Order(task=task, limits=settings.limit, seconds=settings.job_seconds, memory_bytes=settings.memory_bytes)
    (folder / ORDER).write_text(order.model_dump_json())
    child = start(folder)
    deadline = time.monotonic() + order.seconds
    try:
        child.join(_TICK_SECONDS)
        while child.exitcode is None and time.monotonic() < deadline:
            watch(_stage(folder))
            child.join(_TICK_SECONDS)
        status = child.exitcode
    finally:
        _end(child)
    if status == 0:
        return Outcome.model_validate_json((folder / OUTCOME).read_bytes())
    log = _log(folder)
    return Outcome(problem=_cause_of_death(status, _stage(folder), log, order).problem(), last_words=log)


def _log(folder: Path) -> str:
    """The end of what the child printed."""
    with contextlib.suppress(FileNotFoundError), open(folder / LOG, "rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return log.read().decode(errors="replace").strip()
    return ""


def _stage(folder: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError, IndexError):
        return (folder / STAGES).read_text().splitlines()[-1]
    return None


def _end(child: Child) -> None:
    """Kill the child, which may not lead a group yet, and then whatever it started."""
    assert child.pid
    with contextlib.suppress(ProcessLookupError):
        if child.exitcode is None:
            os.kill(child.pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.join()


def _cause_of_death(status: int | None, stage: str | None, log: str, order: Order) -> Refusal:
    during = f" in the stage {stage!r}" if stage else ""
    if status == NO_ROOM or os.strerror(errno.ENOSPC) in log:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if status is None or status == -signal.SIGALRM:
        # The check names a run that does not end, and knows whether the function has a loop, if it is given the time.
        other = f", or lower {PREFIX}LIMIT_RUN_SECONDS to learn which run is slow" if stage == "check" else ""
        return LimitExceeded(
            f"The job passed its limit of {order.seconds} s{during}. Raise {PREFIX}JOB_SECONDS{other}."
        )
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        raise Killed(f"The job's process was killed{during}, most likely for want of memory. Use a larger machine.")
    if _OUT_OF_MEMORY.search(log):
        return LimitExceeded(
            f"The job passed its limit of {order.memory_bytes >> 20} MiB of memory{during}. "
            f"Use smaller shapes, or raise {PREFIX}MEMORY_BYTES."
        )
    cause = signal.strsignal(-status) if status < 0 else log.rpartition("\n")[2]
    # Damaged bytes can crash MLIR's parser. What Python raises on them is a refusal already, so an exception is a bug.
    if (status < 0 and stage in _PARSING_STAGES) or _BROKEN_TEXT in log:
        return InvalidArtifact(
            f"The artifact seems corrupted: reading it ended in {cause!r}. Export it again, and copy it as binary. "
            "If it is just as JAX wrote it, this is a bug in jax2tflite; please report it."
        )
    return Internal(f"The converter failed{during}: {cause}. This is a bug in jax2tflite; please report it.")
