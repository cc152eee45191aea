"""The launcher that starts the fork server and asks it for children."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from jax2tflite.execution.environment import clean_environment
from jax2tflite.execution.linux.fork import kill_group
from jax2tflite.execution.protocol import Killed
from jax2tflite.execution.settings import Misconfigured
from jax2tflite.schemas.task import Protections


class _ServedChild:
    """A child of the fork server, which reports its process id and then its exit status on `channel`."""

    def __init__(self, channel: socket.socket) -> None:
        with channel:
            self._answers = channel.makefile("rb", buffering=0)
        self._status: int | None = None
        if not (answer := self._answers.readline()):
            raise Killed("The fork server was killed as the job began.")
        self._pid = int(answer)

    def wait(self, timeout: float | None) -> int | None:
        if self._status is None and multiprocessing.connection.wait([self._answers.fileno()], timeout):
            with self._answers:
                # No answer means that the fork server has died, and the kernel has killed its children.
                self._status = int(self._answers.readline() or -signal.SIGKILL)
        return self._status

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)  # It may not lead a process group yet.
        kill_group(self._pid)
        self.wait(None)


class ForkserverLauncher:
    """The fork server is started when first needed, and again if it has died."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._server: _Forkserver | None = None

    def protections(self) -> Protections:
        with self._lock:
            return self._running().protections

    def start(self, folder: Path) -> _ServedChild:
        ours, theirs = socket.socketpair()
        ours.sendall(os.fsencode(folder))
        with self._lock, theirs:
            socket.send_fds(self._running().control, [b"!"], [theirs.fileno()])
        return _ServedChild(ours)

    def close(self) -> None:
        if self._server:
            self._server.control.close()
            self._server.process.wait()

    def _running(self) -> _Forkserver:
        if not self._server or self._server.process.poll() is not None:
            self.close()
            self._server = _Forkserver(self._backend)
        return self._server


class _Forkserver:
    def __init__(self, backend: str) -> None:
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jax2tflite.execution.linux.forkserver", backend],
                stdin=theirs.fileno(),
                env=clean_environment(),
                start_new_session=True,  # So that Ctrl-C drains the jobs, and does not kill them.
            )
        with self.control.makefile("rb") as answers:
            if not (answer := answers.readline()):
                raise Misconfigured(f"The {backend} back end does not load. Its own error is above, in the log.")
        self.protections = Protections.model_validate_json(answer)
