"""What JAX gives: the artifact itself, run by XLA on the CPU."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from jax2tflite.emitter.frontend.artifact.runnable import NotRunnable, Place, Runnable
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer.attributes import constant_data
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.ir.ops import While
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.parity.samples import as_port

_LIGHT, _TRIPS = 1 << 22, 32
"""Up to this many elements, counting so many trips of a loop, compiling takes longer than running."""


class Endless(NotRunnable):
    """JAX did not finish, so the model cannot be expected to."""


class Reference:
    """Raises `NotRunnable` where JAX's results cannot be had."""

    def __init__(self, entry: Entry, seconds: float, taps: Sequence[Place] | None = None) -> None:
        self._entry, self._seconds = entry, seconds
        self._compiled: dict[tuple[tuple[int, ...], ...], Callable[[Sequence[Array]], list[Array]]] = {}
        self._runnable: Runnable | NotRunnable
        try:
            self._runnable = Runnable(entry.artifact, RULES, partial(constant_data, artifact=entry.artifact), taps)
        except NotRunnable as reason:
            self._runnable = reason

    def outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """By name, and in the model's types."""
        results = self.run(inputs)
        return {port.name: as_port(results[port.position], port) for port in self._entry.outputs}

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The results, or the tapped values, in the artifact's types."""
        if isinstance(self._runnable, NotRunnable):
            raise self._runnable
        artifact = self._entry.artifact
        given = {**self._entry.bound, **{port.position: inputs[port.name] for port in self._entry.inputs}}
        arguments = [np.asarray(given[i], artifact.arguments[i].dtype) for i in artifact.kept]
        shapes = tuple(x.shape for x in arguments)
        if shapes not in self._compiled:
            self._compiled[shapes] = self._runnable.compile(shapes, quickly=self._is_light(shapes))
        try:
            return _in_time(lambda: self._compiled[shapes](arguments), self._seconds)
        except TimeoutError:
            self._runnable = Endless(f"JAX itself had not finished after {self._seconds:g} s, as if in an endless loop")
            raise self._runnable from None

    def release(self) -> None:
        if isinstance(self._runnable, Runnable):
            self._runnable.release()

    def _is_light(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        values = self._entry.program.values
        largest = max([0, *map(math.prod, shapes)])
        elements = sum(x.size if dims.is_static(x.shape) else largest for x in values)
        return bool(elements * (_TRIPS if any(isinstance(x, While) for x in values) else 1) < _LIGHT)


def _in_time(work: Callable[[], list[Array]], seconds: float) -> list[Array]:
    """XLA cannot be interrupted, so a run that overstays is left to a thread that will not keep the process alive."""
    result: Future[list[Array]] = Future()

    def deliver() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=deliver, daemon=True).start()
    return result.result(seconds)
