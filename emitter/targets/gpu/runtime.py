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
        samples = _SAMPLES_OF_A_SMALL_MODEL if path.stat().st_size < _SMALL_MODEL else 1
        mode = "gpu float32 cpu" if with_cpu else "gpu float32"
        return cls("gpu_float32", Worker.current(seconds, _with_lavapipe()), model, path, mode, most_samples=samples)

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
            self.adapter = "this machine's GPU"  # only its WebGPU back end logs a name
        except RunFailed as failure:  # if it got as far as an adapter, a run will say why
            self.breakdown = "" if failure.status == "error" else f"{failure.status}: {self.worker.last_log_line()}"
        self.adapter = next(iter(re.findall(r"Selected adapter: (.*), arch=", log := self.worker.log)), self.adapter)
        self.worker.why_slow = "on a driver that computes on the CPU" if "llvmpipe" in self.adapter else ""
        return sum(map(int, re.findall(r"(\d+) operations will run on the CPU", log)))

    def _exchange(self, arrays: list[Array], **request: Any) -> list[Array]:
        """A shader that does not compile is only logged, and leaves zeros."""
        results = super()._exchange(arrays, **request)
        if invalid := re.search(r"Validation error: (.*)", self.worker.log):
            raise RunFailed.error(invalid[1])
        return results


def _with_lavapipe() -> Mapping[str, str]:
    """The environment that adds lavapipe to the machine's own drivers, which the accelerator prefers."""
    if not (prefix := os.environ.get(LAVAPIPE)):
        return {}
    drivers = Path(prefix).absolute().glob("share/vulkan/icd.d/lvp_icd*.json")
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(Path(prefix, "lib").absolute())])
    return {"VK_ADD_DRIVER_FILES": os.pathsep.join(map(str, drivers)), "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
