"""What a command costs, with all its child processes."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    """The sum of the resident sets. They include the pages of mapped files, and count shared pages in each process."""
    cpu_seconds: float
    status: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e9:.1f} GB"


def cost(command: Sequence[str | Path]) -> Cost:
    start, peak, before = time.perf_counter(), 0, os.times()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(time.perf_counter() - start, peak, cpu, process.returncode)


def convert_command(artifact: Path, model: Path, *flags: str | Path) -> list[str | Path]:
    return [Path(sys.executable).with_name("jax2tflite"), "convert", artifact, "-o", model, "--parity", "off", *flags]
