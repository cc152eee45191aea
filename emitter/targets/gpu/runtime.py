"""LiteRT's GPU accelerator, as a runtime of the parity check: on a GPU, or on Mesa's lavapipe, which needs none."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes.compiled import Compiled
from jax2tflite.emitter.runtimes.interpreter import Worker
from jax2tflite.emitter.runtimes.runtime import RunFailed
from jax2tflite.emitter.tflite import ModelFile

LAVAPIPE = "JAX2TFLITE_LAVAPIPE"
"""The prefix in which lavapipe is installed, with Vulkan's loader."""

UNNAMED = "this machine's GPU"
"""Only the accelerator's WebGPU back end logs the adapter's name."""

NO_DRIVER = (
    "No GPU ran the model, since LiteRT found no driver. Install your GPU's Vulkan driver, or Mesa's lavapipe, which "
    f"needs no GPU: `make lavapipe` does so, and {LAVAPIPE} names its folder."
)
_SMALL_MODEL, _SAMPLES_OF_A_SMALL_MODEL = 1 << 24, 4


@dataclasses.dataclass
class Accelerator(Compiled):
    keeps_infinity: bool = False
    """No GPU promises to keep infinity."""
    adapter: str = ""
    """The name of the GPU, once the model is loaded."""
    breakdown: str = ""
    """How the driver crashed or hung while it loaded the model, if it did."""

    @classmethod
    def of(cls, model: ModelFile, path: Path, seconds: float, with_cpu: bool) -> Self:
        """In float32. Close its worker afterwards."""
        mode = "gpu float32 cpu" if with_cpu else "gpu float32"
        worker = Worker.current(seconds, with_lavapipe())
        return cls("gpu_float32", worker, model, path, mode, most_samples=most_samples(path))

    def in_float16(self) -> Self:
        """The same accelerator in float16, its default precision."""
        return dataclasses.replace(self, name="gpu_float16", mode=self.mode.replace("32", "16"), is_decisive=False)

    @property
    def description(self) -> str:
        precision = self.name.removeprefix("gpu_")
        return f"ai-edge-litert {self.worker.version}'s GPU accelerator in {precision}, on {self.adapter}"

    def load(self) -> int:
        """Finds the adapter, if there is one. Returns how many ops it leaves to the CPU."""
        try:
            self.worker.request(model=str(self.path), mode=self.mode)
            self.adapter = UNNAMED
        except RunFailed as failure:  # if it got as far as an adapter, a run will say why
            self.breakdown = breakdown_of(self.worker, failure)
        self.adapter = adapter_of(self.worker) or self.adapter
        return sum(map(int, re.findall(r"(\d+) operations will run on the CPU", self.worker.log)))

    def _exchange(self, arrays: list[Array], **request: Any) -> list[Array]:
        """A shader that does not compile is only logged, and leaves zeros."""
        results = super()._exchange(arrays, **request)
        if invalid := re.search(r"Validation error: (.*)", self.worker.log):
            raise RunFailed.error(invalid[1])
        return results


def most_samples(model: Path) -> int:
    """A driver that computes on the CPU is slow on a large model."""
    return _SAMPLES_OF_A_SMALL_MODEL if model.stat().st_size < _SMALL_MODEL else 1


def adapter_of(worker: Worker) -> str | None:
    """The GPU that the worker logged as it loaded a model. Marks the worker as slow if that is a software driver."""
    found = re.search(r"Selected adapter: (.*), arch=", worker.log)
    worker.why_slow = "on a driver that computes on the CPU" if found and "llvmpipe" in found[1] else ""
    return found[1] if found else None


def breakdown_of(worker: Worker, failure: RunFailed) -> str:
    """How the driver crashed or hung while it loaded a model, or an empty string."""
    return "" if failure.status == "error" else f"{failure.status}: {worker.last_log_line()}"


def why_none_ran(breakdown: str) -> str:
    return f"No GPU ran the model, since its driver failed ({breakdown})." if breakdown else NO_DRIVER


def with_lavapipe() -> Mapping[str, str]:
    """The environment that adds lavapipe to the machine's own drivers, which the accelerator prefers."""
    if not (prefix := os.environ.get(LAVAPIPE)):
        return {}
    drivers = Path(prefix).absolute().glob("share/vulkan/icd.d/lvp_icd*.json")
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(Path(prefix, "lib").absolute())])
    return {"VK_ADD_DRIVER_FILES": os.pathsep.join(map(str, drivers)), "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
