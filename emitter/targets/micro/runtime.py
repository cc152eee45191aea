"""TFLite Micro's interpreter, built for this machine with its reference kernels, as a runtime of the parity check."""

import contextlib
import importlib.util
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import RunFailed, RuntimeMissing, Worker
from jax2tflite.emitter.tflite import ModelFile, as_real, as_stored, shape_of

_PACKAGE = "tflite_micro"
_STEP = 256
_ATTEMPTS = 12


def _ample_bytes(tensor: Any) -> int:
    """Room for a tensor's bookkeeping, a scale per channel, and its data with scratch space or a constant's copy."""
    shape = shape_of(tensor)
    return 1024 + 16 * max(shape, default=1) + (4 if tensor.buffer else 16) * math.prod(shape)


class MicroInterpreter:
    name, keeps_infinity, is_decisive, most_samples = _PACKAGE, False, True, None

    def __init__(self, model: ModelFile, path: Path, seconds: float, arena_bytes: int | None = None) -> None:
        """Without `arena_bytes`, the first run measures the arena. Close `worker` afterwards."""
        self._model, self._path, self._arena_bytes = model, path, arena_bytes
        self.worker = Worker.running(Path(__file__).with_name("worker.py"), _PACKAGE, seconds)

    @property
    def description(self) -> str:
        return f"tflite-micro {self.worker.version}"

    def measure_arena(self) -> int:
        """The size of an arena in which the model loads. Kernels need a little more to prepare than they keep."""
        tensors = [x for graph in self._model.subgraphs for x in graph.tensors]
        self._request(ample := min(2**16 + sum(map(_ample_bytes, tensors)), 2**31 - 1))
        used = int(re.findall(r"Arena allocation total (\d+)", self.worker.log)[0])
        for attempt in range(_ATTEMPTS):
            with contextlib.suppress(RunFailed):
                self._request(size := (used + (_STEP << attempt)) // _STEP * _STEP)
                return size
        return ample

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs in an arena of exactly the reported size."""
        graph, self._arena_bytes = self._model.subgraphs[0], self._arena_bytes or self.measure_arena()
        given = [as_stored(inputs[port.name], graph.tensors[i]) for port, i in zip(entry.inputs, graph.inputs)]
        results = zip(entry.outputs, self._request(self._arena_bytes, given), graph.outputs)
        return {port.name: as_real(array, graph.tensors[i]) for port, array, i in results}

    def reset(self) -> None:
        self.worker.exchange([], model=str(self._path), mode=self._arena_bytes, reset=True)

    def _request(self, arena_bytes: int, inputs: list[Array] | None = None) -> Any:
        """Loads the model and, given inputs, runs it. The cause of an error is only in the interpreter's log."""
        if not importlib.util.find_spec(_PACKAGE):
            raise RuntimeMissing("the package tflite-micro, which is published for Linux on x86-64, is not installed")
        request = {"model": str(self._path), "mode": arena_bytes, "outputs": len(self._model.subgraphs[0].outputs)}
        try:
            return self.worker.request(**request) if inputs is None else self.worker.exchange(inputs, **request)[0]
        except RunFailed as failure:
            logged = re.sub(r"\[RecordingMicroAllocator\].*", "", self.worker.log).strip()
            raise RunFailed.error(logged) if logged and failure.status == "error" else failure from None
