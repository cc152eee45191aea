"""The service's handle on the forkserver."""

from __future__ import annotations

import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from jax2tflite.execution.linux.confinement import clean_environment
from jax2tflite.execution.settings import Misconfigured
from jax2tflite.execution.supervisor import Killed
from jax2tflite.schemas.task import Protections


class ForkedChild:
    """A child of the forkserver, as seen through its channel."""

    def __init__(self, channel: socket.socket) -> None:
        with channel:
            self._answers = channel.makefile("rb", buffering=0)
        self.exitcode: int | None = None
        if not (answer := self._answers.readline()):
            raise Killed("The forkserver was killed as the job began.")
        self.pid = int(answer)

    def join(self, timeout: float | None = None) -> None:
        if self.exitcode is None and multiprocessing.connection.wait([self._answers.fileno()], timeout):
            with self._answers:
                # Without an answer the forkserver has died, and the kernel has killed its children.
                self.exitcode = int(self._answers.readline() or -signal.SIGKILL)


class Launcher:
    """Starts children from any thread. The forkserver is started when first needed, and again if it has died."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._server: _Forkserver | None = None

    def protections(self) -> Protections:
        with self._lock:
            return self._running().protections

    def start(self, folder: Path) -> ForkedChild:
        ours, theirs = socket.socketpair()
        ours.sendall(os.fsencode(folder))
        with self._lock, theirs:
            socket.send_fds(self._running().control, [b"!"], [theirs.fileno()])
        return ForkedChild(ours)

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
