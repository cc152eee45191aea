"""TFLite Micro's interpreter, built for this machine with its reference kernels, as a runtime of the parity check."""

import dataclasses
import importlib.metadata
import importlib.util
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes.runtime import RunFailed, RuntimeMissing
from jax2tflite.emitter.tflite import ModelFile, as_real, as_stored, shape_of

_WORKER = Path(__file__).with_name("worker.py")
_STEP = 256
_ATTEMPTS = 12


def _ample_bytes(tensor: Any) -> int:
    """For its bookkeeping, a scale for each channel, and the tensor with a kernel's scratch or a constant's copy."""
    shape = shape_of(tensor)
    return 1024 + 16 * max(shape, default=1) + (4 if tensor.buffer else 16) * math.prod(shape)


@dataclasses.dataclass
class MicroInterpreter:
    model: ModelFile
    path: Path
    seconds: float
    name: str = "tflite_micro"
    keeps_infinity: bool = False
    is_decisive: bool = True
    most_samples: int | None = None

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec("tflite_micro") is not None

    @property
    def description(self) -> str:
        return f"tflite-micro {importlib.metadata.version('tflite-micro')}" if self.is_installed else "tflite-micro"

    @cached_property
    def arena_bytes(self) -> int:
        """An arena in which the model was seen to load. Kernels need a little more to prepare than they keep."""
        tensors = [x for graph in self.model.subgraphs for x in graph.tensors]
        ample = min(2**16 + sum(map(_ample_bytes, tensors)), 2**31 - 1)
        usage = self._call(ample)
        size, spare = int(re.findall(r"Arena allocation total (\d+)", usage)[0]), _STEP
        for _ in range(_ATTEMPTS):
            try:
                self._call(attempt := (size + spare) // _STEP * _STEP)
                return attempt
            except RunFailed:
                spare *= 2
        return ample

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """In an arena of just the size that is reported."""
        graph = self.model.subgraphs[0]
        given = (as_stored(inputs[port.name], graph.tensors[i]) for port, i in zip(entry.inputs, graph.inputs))
        with tempfile.TemporaryDirectory(prefix="micro-") as folder:
            np.savez(arrays := Path(folder, "arrays.npz"), *given)
            self._call(self.arena_bytes, arrays, len(graph.outputs))
            with np.load(arrays) as archive:
                results = [as_real(archive[f"arr_{n}"], graph.tensors[i]) for n, i in enumerate(graph.outputs)]
        return {port.name: array for port, array in zip(entry.outputs, results)}

    def _call(self, *arguments: object) -> str:
        """What the interpreter logs."""
        if not self.is_installed:
            raise RuntimeMissing("the package tflite-micro, which is published for Linux on x86-64, is not installed")
        command = [sys.executable, "-P", str(_WORKER), str(self.path), *map(str, arguments)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=self.seconds)
        except subprocess.TimeoutExpired:
            raise RunFailed("hang", f"had not finished after {self.seconds:g} s") from None
        complaint = " ".join(done.stderr.partition("Traceback")[0].split() or done.stderr.split()[-20:])[:300]
        if done.returncode < 0:
            raise RunFailed("crash", f"crashes the interpreter ({complaint or f'signal {-done.returncode}'})")
        if done.returncode:
            raise RunFailed("error", f"does not run: {complaint.rstrip('.')}")
        return done.stderr
