"""Computes JAX's outputs for a sample, by running the artifact itself with XLA on the CPU."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer import Index, Place
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.ops import While
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.parity import sizes as sizing
from jax2tflite.emitter.parity.reference import perturbation, weights
from jax2tflite.emitter.parity.reference.flattened import Entered
from jax2tflite.emitter.parity.reference.mlir import NotRunnable
from jax2tflite.emitter.parity.reference.weight_uses import Weight
from jax2tflite.emitter.parity.samples import Sample, as_port

if TYPE_CHECKING:
    from jax2tflite.emitter.parity.reference.runnable import Compiled, Outcome, Runnable, Variant

LIGHT = 1 << 22
"""Up to this much work, compiling takes longer than running."""
PERTURBATIONS = range(1, 5)
"""The seeds of the perturbed runs. Seed 0 perturbs nothing, and only prevents fusion."""
_PROBE_ITERATIONS, _ANY_ITERATIONS = 2000, 2**31 - 1


class TimedOut(NotRunnable):
    """JAX did not finish, so the model cannot be expected to."""


class IterationLimit(NotRunnable):
    """A probe made a loop exceed the iteration limit for probes."""


class Reference:
    """Raises `NotRunnable` where JAX's results cannot be had."""

    def __init__(
        self,
        entry: Entry,
        seconds: float,
        taps: Sequence[Place] | None = None,
        entered: Entered | None = None,
        repaired: Sequence[Weight] = (),
    ) -> None:
        self._entry, self._seconds, self._taps, self._entered = entry, seconds, taps, entered or {}
        self._repaired = repaired
        self._counts = sizing.element_counts(entry)
        self.has_loop = "while" in entry.ops or any(isinstance(x, While) for x in entry.program.values)
        self.branches: Mapping[Index, int] = {}
        """The number of branches of each instrumented condition."""
        self._obstacle: NotRunnable | None = None
        self.release()

    def release(self) -> None:
        """Free XLA's copy of the weights. Another run makes it again."""
        self._loaded: tuple[Runnable, dict[int, Any]] | None = None
        self._compiled: dict[tuple[object, ...], Compiled] = {}

    def work(self, sizes: Mapping[str, int]) -> int:
        """Roughly how many elements one run reads and makes."""
        return sizing.work(self._counts, sizes)

    def named(self, results: Sequence[Array]) -> dict[str, Array]:
        """The outputs by name, and in the model's types."""
        return {port.name: as_port(results[port.position], port) for port in self._entry.outputs}

    def perturbed(self, sample: Sample, draw: int) -> list[Array]:
        """The results of an unfused run, perturbed unless `draw` is 0."""
        return self.run(sample, "perturbed", draw).results

    def out_of_range(self, sample: Sample, keeps_nan: bool) -> str | None:
        """Why this sample takes the function outside the range in which the model is guaranteed to match."""
        found = int(self.run(sample, "overflow").results[0])
        reasons = {perturbation.FLOAT16_OVERFLOW: "float16 overflows in JAX, where the model computes in float32"}
        if not keeps_nan:
            reasons[perturbation.OVERFLOW] = "a sum or a product overflows in JAX"
            reasons[perturbation.LARGE_ANGLE] = "an angle is larger than the kernels of `sin` and `cos` allow"
        return next((reason for flag, reason in reasons.items() if found & flag), None)

    def run(self, sample: Sample, variant: "Variant" = "plain", draw: int = 0) -> "Outcome":
        """The results, or the tapped values, are in the artifact's types."""
        runnable, bound = self._load()
        artifact = self._entry.artifact
        given = {
            port.position: sample.inputs[port.name].astype(port.leaf.dtype, copy=False) for port in self._entry.inputs
        }
        arguments = [bound[i] if i in bound else given[i] for i in artifact.kept]
        shapes = tuple(x.shape for x in arguments)
        is_light = self.work(sample.sizes) < LIGHT
        if (variant, shapes) not in self._compiled:
            self._compiled[variant, shapes] = runnable.compile(shapes, is_light, variant)
        iterations = _PROBE_ITERATIONS if sample.origin == "probe" else _ANY_ITERATIONS
        try:
            call = partial(self._compiled[variant, shapes], arguments, iterations, draw)
            outcome = call() if is_light and not self.has_loop else _in_time(call, self._seconds)
        except TimeoutError:
            how = ", as if in an endless loop" if self.has_loop else ""
            self._obstacle = TimedOut(f"JAX itself had not finished after {self._seconds:g} s{how}")
            raise self._obstacle from None
        if outcome.hit_limit:
            raise IterationLimit(f"a loop runs for over {iterations} iterations")
        return outcome

    def _load(self) -> tuple["Runnable", dict[int, Any]]:
        # These load JAX, which a conversion without parity never needs.
        from jax2tflite.emitter.parity.reference import narrow_weights, xla
        from jax2tflite.emitter.parity.reference.runnable import Runnable

        if self._obstacle:
            raise self._obstacle
        if not self._loaded:
            entry = self._entry
            types = {i: entry.artifact.arguments[i].dtype for i in entry.artifact.kept if i in entry.bound}
            is_large = 4 * sum(entry.bound[i].size for i in types) > narrow_weights.LEAST_BYTES
            narrow = {
                i: entry.bound[i].dtype
                for i in types
                if is_large and narrow_weights.can_stay_narrow(entry.bound[i], types[i])
            }
            try:
                runnable = Runnable(entry.artifact, RULES, self._taps, self._entered, self._repaired, narrow, is_large)
            except NotRunnable as reason:
                self._obstacle = reason
                raise
            places = {entry.keys[i]: i for i in types}
            files = dict.fromkeys(entry.checkpoint[key] for key in places)
            arrays = ((places[key], x) for key, x in weights.read(files, places))
            bound = {i: xla.on_device([np.asarray(x, narrow.get(i, types[i]))])[0] for i, x in arrays}
            self._loaded, self.branches = (runnable, bound), runnable.branches
        return self._loaded


def _in_time(work: Callable[[], "Outcome"], seconds: float) -> "Outcome":
    """XLA cannot be interrupted, so a run that times out is abandoned on a daemon thread."""
    result: Future[Outcome] = Future()

    def deliver() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=deliver, daemon=True).start()
    return result.result(seconds)
