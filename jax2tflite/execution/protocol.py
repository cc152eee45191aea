"""The files and interfaces between a parent and its child process."""

import errno
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel

from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.problem import LimitExceeded
from jax2tflite.schemas.task import Protections, Task

REQUEST = "request.json"
OUTCOME = "outcome.json"
STAGES = "stages"
LOG = "log"

# The exit status of a child that cannot write its outcome because the disk is full.
DISK_FULL = errno.ENOSPC


class Request(BaseModel):
    task: Task
    limits: Limits
    seconds: int
    memory_bytes: int


class Child(Protocol):
    def wait(self, timeout: float) -> int | None:
        """The exit status, negative for a signal, or None if the child is still running after `timeout` seconds."""

    def kill(self) -> None:
        """Kill the child, if it is still running, and the processes that it started. Wait for the child to exit."""


class Launcher(Protocol):
    """Starts children, from any thread."""

    def start(self, folder: Path) -> Child: ...

    def protections(self) -> Protections: ...

    def close(self) -> None: ...


class Killed(LimitExceeded):
    """An operator or the kernel's out-of-memory killer ended the child. A retry may succeed."""
