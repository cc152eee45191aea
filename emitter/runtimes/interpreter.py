"""The TFLite interpreters, each in a worker."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import interpreter_worker
from jax2tflite.emitter.runtimes.binding import Binding, Mismatch, bind
from jax2tflite.emitter.runtimes.runtime import RunFailed, RuntimeMissing
from jax2tflite.emitter.tflite import StoredModel
from jax2tflite.schemas.signature import RESET

OLD_RUNTIME = "JAX2TFLITE_OLD_RUNTIME"

_MAIN, INTERPRETERS = Path(__file__).with_name("worker_main.py"), Path(__file__).with_name("interpreter_worker.py")
_TIMED_OUT = "Timeout ("
"""What a worker's watchdog logs before it ends the process. These are `faulthandler`'s words."""


@dataclasses.dataclass(frozen=True)
class Run:
    outputs: dict[str, Array]
    times: list[float]
    """The seconds of each repetition."""
    partitions: list[tuple[list[int], list[int]]]
    """The input and output tensors of each part of the first subgraph that XNNPACK took."""
    shapes: list[list[int]]

    @property
    def seconds(self) -> float:
        return min(self.times)


class Worker:
    """The process of one runtime package. It starts at once, so that it loads while the model is being made."""

    def __init__(
        self, command: list[str], package: str, seconds: float, environment: Mapping[str, str] = {}, setting: str = ""
    ) -> None:
        """`setting` is the environment variable that chose the command, if one did."""
        self._environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment}
        self.package, self.version, self._seconds, self._setting = package, "", seconds, setting
        self._command = [*command, package]
        self.why_slow = ""
        """A clause that says why this runtime is far slower than a device, if it is. A timeout then proves nothing."""
        self._folder = tempfile.TemporaryDirectory(prefix="parity-", ignore_cleanup_errors=True)
        self._log, self._arrays = Path(self._folder.name, "log"), Path(self._folder.name, "arrays.npz")
        self._process: subprocess.Popen[str] | None = None
        self._greeted: bool
        self._start()

    @classmethod
    def running(
        cls, script: Path, package: str, seconds: float, python: Sequence[str] = (sys.executable, "-P"), **rest: Any
    ) -> Self:
        """A worker for a script of `worker_main`."""
        return cls([*python, str(_MAIN), str(script)], package, seconds, **rest)

    @classmethod
    def current(cls, seconds: float, environment: Mapping[str, str] = {}) -> Self:
        return cls.running(INTERPRETERS, "ai_edge_litert", seconds, environment=environment)

    @classmethod
    def old(cls, seconds: float) -> Self | None:
        if not (python := os.environ.get(OLD_RUNTIME)):
            return None
        return cls.running(INTERPRETERS, "tflite_runtime", seconds, [python, "-I"], setting=OLD_RUNTIME)

    @property
    def log(self) -> str:
        """What the process has printed since the last request began."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()

    def run(
        self,
        model: Path,
        binding: Binding,
        inputs: Mapping[str, Array],
        delegated: bool,
        timing_seconds: float = 0,
        *,
        ones: Sequence[int] = (),
        shapes: int = 0,
    ) -> Run:
        """Fills the tensors in `ones` with 1, and also returns the shapes of the first `shapes` tensors."""
        outputs, answer = self.exchange(
            [inputs[name] for name in binding.inputs],
            model=str(model),
            mode="xnnpack" if delegated else "builtin",
            subgraph=binding.subgraph,
            inputs=list(binding.inputs.values()),
            outputs=list(binding.outputs.values()),
            timing_seconds=timing_seconds,
            ones=list(ones),
            shapes=shapes,
        )
        return Run(dict(zip(binding.outputs, outputs)), answer["times"], answer["partitions"], answer["shapes"])

    def shapes_after(
        self, model: Path, binding: Binding, inputs: Mapping[str, Array], counts: Sequence[int]
    ) -> list[Sequence[Sequence[int]]]:
        """Runs on the builtin kernels, and returns the shapes of the first `counts` tensors of each subgraph."""
        self.run(model, dataclasses.replace(binding, outputs={}), inputs, delegated=False)
        return list(self.exchange([], model=str(model), mode="builtin", tensors=list(counts))[1]["shapes"])

    def exchange(self, arrays: Sequence[Array], **request: Any) -> tuple[list[Array], Any]:
        """Like `request`, but sends and receives arrays too."""
        np.savez(self._arrays, *arrays)
        answer = self.request(arrays=str(self._arrays), **request)
        with np.load(self._arrays) as archive:
            return [archive[f"arr_{i}"] for i in range(len(archive))], answer

    def request(self, **request: Any) -> Any:
        """The script's answer. Raises `RunFailed` or `RuntimeMissing`."""
        if not self._process:
            self._start()
        if not self._greeted:
            if not (greeting := self._read_line()):
                self.stop()
                reason = f"{self.package} does not start under {self._command[0]} ({self.last_log_line()})"
                raise RuntimeMissing(reason, self._setting)
            self.version, self._greeted = json.loads(greeting)["version"], True
        else:
            self._log_start = self._log.stat().st_size
        assert self._process and self._process.stdin
        print(json.dumps({"seconds": self._seconds, **request}), file=self._process.stdin, flush=True)
        if line := self._read_line():
            if "error" in (answer := json.loads(line)):
                raise RunFailed.error(answer["error"])
            return answer
        status = self._process.wait()
        self.stop()
        if _TIMED_OUT in self.log:
            hang = RunFailed.hang(self._seconds)
            raise RunFailed("inconclusive", f"{hang}, {self.why_slow}") if self.why_slow else hang
        how = signal.strsignal(-status) if status < 0 else self.last_log_line()
        raise RunFailed("crash", f"crashes the interpreter ({how})")

    def _start(self) -> None:
        self._greeted, self._log_start = False, 0
        with self._log.open("w", encoding="utf-8") as log:
            try:
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self._process = subprocess.Popen(self._command, env=self._environment, encoding="utf-8", **pipes)
            except OSError as error:
                print(error, file=log)

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def _read_line(self) -> str:
        return self._process.stdout.readline() if self._process and self._process.stdout else ""

    def last_log_line(self) -> str:
        return self.log.strip().rpartition("\n")[2][:200]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """A .tflite in one interpreter package, with XNNPACK or with the builtin kernels alone."""

    name: str
    worker: Worker
    model: StoredModel
    delegated: bool
    is_decisive: bool = True
    most_samples: int | None = None

    @property
    def description(self) -> str:
        kernels = "XNNPACK" if self.delegated else "builtin kernels"
        return f"{self.worker.package.replace('_', '-')} {self.worker.version} with {kernels}"

    @property
    def keeps_infinity(self) -> bool:
        return self.delegated and self.worker.package == "ai_edge_litert"

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.timed(entry, inputs, 0).outputs

    def reset(self) -> None:
        """Another converter's model may have no signature for it, and is then loaded anew."""
        if RESET in self.model.signature_keys:
            self.worker.run(self.model.path, Binding(self.model.ports(RESET)[0], {}, {}), {}, self.delegated)
        else:
            self.worker.stop()

    def in_process(self) -> Callable[[Entry, Mapping[str, Array]], dict[str, Array]] | None:
        """A `run` without the worker, whose round trip is most of a small model's time. Nothing guards it against a
        crash or a hang, so it is for a model that has run already. None if this interpreter needs another process."""
        if type(self) is not Interpreter or self.worker.package != "ai_edge_litert":
            return None
        mode = "xnnpack" if self.delegated else "builtin"
        model = interpreter_worker.load(self.worker.package, {"model": str(self.model.path), "mode": mode})
        bindings: dict[str, Binding] = {}

        def run(entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
            binding = bindings.get(entry.name) or bindings.setdefault(entry.name, bind(self.model, entry))
            try:
                model.feed(binding.subgraph, {index: inputs[name] for name, index in binding.inputs.items()})
                model.invoke(binding.subgraph)
            except (RuntimeError, ValueError) as error:
                raise RunFailed.error(str(error)) from None
            return {name: model.read(binding.subgraph, index) for name, index in binding.outputs.items()}

        return run

    def timed(self, entry: Entry, inputs: Mapping[str, Array], seconds: float) -> Run:
        """Repeats the run for `seconds`."""
        has_uint16_scalar = any(x.dtype == np.uint16 and not x.ndim for x in inputs.values())
        if self.worker.package == "tflite_runtime" and has_uint16_scalar:
            raise RunFailed("inconclusive", "takes a uint16 scalar, which this runtime's Python API cannot pass")
        try:
            binding = bind(self.model, entry)
        except Mismatch as mismatch:
            raise RunFailed("error", f"does not fit the artifact: {mismatch}") from None
        return self.worker.run(self.model.path, binding, inputs, self.delegated, seconds)
