"""The service's handle on the forkserver."""

import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from schemas.task import Protections
from service.sandbox.confinement import clean_environment


class ForkedChild:
    """A child of the forkserver, as seen through its channel."""

    def __init__(self, channel: socket.socket) -> None:
        with channel:
            self._answers = channel.makefile("rb", buffering=0)
        self.exitcode: int | None = None
        self.pid = int(_hear(self._answers.readline()))

    def join(self, timeout: float | None = None) -> None:
        if self.exitcode is None and multiprocessing.connection.wait([self._answers.fileno()], timeout):
            with self._answers:
                # Without an answer the forkserver has died, and the kernel has killed its children.
                self.exitcode = int(self._answers.readline() or -signal.SIGKILL)


class Launcher:
    """Starts children from any thread. A forkserver that has died is replaced."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spawn()

    def start(self, folder: Path) -> ForkedChild:
        ours, theirs = socket.socketpair()
        ours.sendall(os.fsencode(folder))
        with self._lock, theirs:
            if self._process.poll() is not None:
                self._control.close()
                self._spawn()
            socket.send_fds(self._control, [b"!"], [theirs.fileno()])
        return ForkedChild(ours)

    def close(self) -> None:
        self._control.close()
        self._process.wait()

    def _spawn(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "service.sandbox.forkserver"],
                stdin=theirs.fileno(),
                env=clean_environment(),
                start_new_session=True,  # So that Ctrl-C drains the jobs, and does not kill them.
            )
        with self._control.makefile("rb") as answers:
            self.protections = Protections.model_validate_json(_hear(answers.readline()))


def _hear(line: bytes) -> bytes:
    if not line:
        raise ChildProcessError("The forkserver has died")
    return line
