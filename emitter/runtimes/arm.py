"""Both interpreters' ARM64 builds under qemu, as runtimes of the parity check. Their kernels are not those of x86."""

import dataclasses
import os
from pathlib import Path

from jax2tflite.emitter.runtimes.interpreter import INTERPRETERS, Interpreter, Worker

ARM = "JAX2TFLITE_ARM"
"""The folder that `make arm-runtime` fills."""

CORE = "cortex-a76"
"""This core has dot products and float16 arithmetic, as phones have had since 2018."""


def command(root: Path) -> list[str]:
    """The emulator with its options, and then Python."""
    return [str(root / "usr/bin/qemu-aarch64-static"), "-cpu", CORE, "-L", str(root), str(root / "usr/bin/python3.11")]


def worker(package: str, seconds: float) -> Worker | None:
    if not (folder := os.environ.get(ARM)):
        return None
    root = Path(folder).absolute()
    python, environment = [*command(root), "-P", "-s"], {"PYTHONPATH": str(root / package)}
    emulated = Worker.running(INTERPRETERS, package, seconds, python, environment=environment, setting=ARM)
    emulated.why_slow = "under an emulator"
    return emulated


@dataclasses.dataclass(frozen=True)
class Emulated(Interpreter):
    most_samples: int | None = 1

    @property
    def description(self) -> str:
        return f"{super().description} on an emulated ARM64 {CORE.title()}"
