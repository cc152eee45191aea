"""Chooses how children start: forked into a sandbox on Linux, and as plain subprocesses elsewhere."""

import os
import sys
from pathlib import Path

from jax2tflite.execution.protocol import Child, Launcher

_HAS_SANDBOX = sys.platform == "linux" and hasattr(os, "fork")

if _HAS_SANDBOX:
    from jax2tflite.execution.linux.client import ForkserverLauncher
    from jax2tflite.execution.linux.fork import ForkedChild
else:
    from jax2tflite.execution.portable import SubprocessChild, SubprocessLauncher


def by_backend() -> dict[str, Launcher]:
    """For a process that runs many tasks. Each back end has a launcher, so that TensorFlow loads only if it is used."""
    return {name: ForkserverLauncher(name) if _HAS_SANDBOX else SubprocessLauncher() for name in ("tf", "direct")}


def start_only_child(folder: Path) -> Child:
    """For a process that runs one task and has started no thread, and so needs no fork server."""
    return ForkedChild(folder) if _HAS_SANDBOX else SubprocessChild(folder)
