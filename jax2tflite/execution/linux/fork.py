"""A child that is forked from this process and runs in the sandbox."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterable
from pathlib import Path
from socket import socket

from jax2tflite.execution import child
from jax2tflite.execution.linux import confinement
from jax2tflite.execution.protocol import Request

# The parent enforces the time limit. The child's own alarm, this much later, covers a parent that cannot.
_GRACE_SECONDS = 5


class ForkedChild:
    def __init__(self, folder: Path, parent_sockets: Iterable[socket] = ()) -> None:
        """The caller must have started no thread. The child closes `parent_sockets`."""

        def prepare(request: Request) -> None:
            for inherited in parent_sockets:
                inherited.close()
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            confinement.limit(request.seconds + _GRACE_SECONDS, request.memory_bytes)
            confinement.confine(folder, [file.path for file in request.task.inputs], request.task.options.runs_on_a_gpu)

        self.process = multiprocessing.get_context("fork").Process(target=child.main, args=(folder, prepare))
        self.process.start()

    def wait(self, timeout: float) -> int | None:
        self.process.join(timeout)
        return self.process.exitcode

    def kill(self) -> None:
        assert self.process.pid
        self.process.kill()  # It may not lead a process group yet.
        kill_group(self.process.pid)
        self.process.join()


def kill_group(leader: int) -> None:
    """Some kernels answer EPERM, and not ESRCH, for a group that has only zombies."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
