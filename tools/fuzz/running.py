"""Makes the model of an artifact, and runs it on the runtimes of its target."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from jax2tflite.emitter import compiler, targets
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.loading import load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.reporting import unchecked
from jax2tflite.emitter.runtimes import Compiled, Interpreter, RunFailed, Runtime, Worker
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.schemas import Limits, Options, Unsupported
from tools.fuzz.programs import Array


@dataclasses.dataclass(frozen=True)
class Run:
    runtime: Runtime
    call: int
    results: list[Array]


class Runner:
    """Keeps the interpreters' processes from one model to the next."""

    def __init__(self, seconds: float = 20) -> None:
        self._limits = Limits(run_seconds=seconds)
        self._current, self._old = Worker.current(seconds), Worker.old(seconds)

    def close(self) -> None:
        for worker in filter(None, (self._current, self._old)):
            worker.close()

    def run(self, artifact: bytearray, options: Options, calls: Sequence[Sequence[Array]]) -> list[Run]:
        """Raises `Unsupported` for a refusal, and `RunFailed` for a model that does not run."""
        with tempfile.TemporaryDirectory(prefix="fuzz-") as folder, workspace(), ExitStack() as stack:
            source, path = Path(folder, "program.jaxexport"), Path(folder, "program.tflite")
            source.write_bytes(artifact)
            (entry,) = load_entries(source, options, [], self._limits, lambda _: None)
            model = _compiled(entry, options)
            model.write(path)
            runtimes = self._runtimes(entry, model, path, options, stack)
            return [run for runtime in runtimes if runtime.is_decisive for run in _runs(runtime, entry, calls)]

    def _runtimes(
        self, entry: Entry, model: ModelFile, path: Path, options: Options, stack: ExitStack
    ) -> Iterator[Runtime]:
        target, stored = targets.named(options.target), StoredModel(path)
        yield Interpreter("xnnpack", self._current, stored, delegated=True)
        yield Interpreter("builtin", self._current, stored, delegated=False)
        yield Compiled("compiled_model", self._current, model, path)
        if self._old and target.has_old_runtime:
            yield Interpreter("tflite_runtime", self._old, stored, delegated=True)
        session = stack.enter_context(Session(options, self._limits))
        yield from target.runtimes(model, path, session, unchecked([entry], options, converted=True))


def _compiled(entry: Entry, options: Options) -> ModelFile:
    if entry.obstacles:
        raise Unsupported(entry.obstacles)
    target = targets.named(options.target)
    target.check_request([entry])
    programs = compiler.optimize([compiler.legalize(entry.program, options)], options)
    model = compiler.emit([entry], compiler.fit(programs, options), options)
    target.finish(model, options)
    return model


def _runs(runtime: Runtime, entry: Entry, calls: Sequence[Sequence[Array]]) -> Iterator[Run]:
    for number, call in enumerate(calls):
        try:
            outputs = runtime.run(entry, {port.name: x for port, x in zip(entry.inputs, call, strict=True)})
        except RunFailed as failure:
            if failure.status != "inconclusive":
                raise RunFailed(failure.status, f"On {runtime.name}, call {number} {failure}.") from None
        else:
            yield Run(runtime, number, [outputs[port.name] for port in entry.outputs])
