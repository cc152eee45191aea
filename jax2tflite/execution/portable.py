"""A child as a plain subprocess, with a time limit but no sandbox and no memory limit. This is its script too."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from jax2tflite.execution import child
from jax2tflite.execution.environment import clean_environment
from jax2tflite.execution.protocol import LOG
from jax2tflite.schemas.task import Protections


class SubprocessChild:
    def __init__(self, folder: Path) -> None:
        with (folder / LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, folder, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=clean_environment(),
                start_new_session=True,  # Ctrl-C must drain a service's jobs, and not kill them.
            )

    def wait(self, timeout: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode

    def kill(self) -> None:
        if self._process.poll() is None:
            _kill_descendants(self._process.pid)
            self._process.kill()
        self._process.wait()


class SubprocessLauncher:
    def start(self, folder: Path) -> SubprocessChild:
        return SubprocessChild(folder)

    def protections(self) -> Protections:
        return Protections(files=False, network=False, signals=False)

    def close(self) -> None:
        """No process is kept between tasks."""


def _kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _exit_with_parent(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait()
    _kill_descendants(os.getpid())
    os._exit(1)


if __name__ == "__main__":
    watchdog = threading.Thread(target=_exit_with_parent, args=(int(sys.argv[2]),), daemon=True)
    child.main(Path(sys.argv[1]), lambda _: watchdog.start())
