"""What JAX gives: the artifact itself, run by XLA on the CPU."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer import Index, Place
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.ir.ops import While
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.parity.reference import shaking, weights
from jax2tflite.emitter.parity.reference.flattened import Entered
from jax2tflite.emitter.parity.reference.mlir import NotRunnable
from jax2tflite.emitter.parity.reference.weight_uses import Weight
from jax2tflite.emitter.parity.samples import Sample, as_port

if TYPE_CHECKING:
    from jax2tflite.emitter.parity.reference.runnable import Compiled, Outcome, Runnable, Variant

LIGHT, _TRIPS = 1 << 22, 32
"""Up to this many elements, counting so many trips of a loop, compiling takes longer than running."""
SHAKES = range(1, 5)
"""The draws by which JAX is shaken. Draw 0 only keeps its ops apart."""
_PROBE_TRIPS, _ANY_TRIPS = 2000, 2**31 - 1


class Endless(NotRunnable):
    """JAX did not finish, so the model cannot be expected to."""


class CutShort(NotRunnable):
    """A probe steered a loop into more trips than a probe is worth."""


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
        self._sizes = Counter((x.size, _TRIPS if x.free else 1) for x in entry.program.values)
        self.has_loop = "while" in entry.ops or any(isinstance(x, While) for x in entry.program.values)
        self.sides: Mapping[Index, int] = {}
        """How many each choice has that is watched."""
        self._obstacle: NotRunnable | None = None
        self.release()

    def release(self) -> None:
        """Free XLA's copy of the weights. Another run makes it again."""
        self._loaded: tuple[Runnable, dict[int, Any]] | None = None
        self._compiled: dict[tuple[object, ...], Compiled] = {}

    def work(self, sizes: Mapping[str, int]) -> int:
        """Roughly how many elements one run reads and makes."""
        known = {"unknown": 1, **sizes}
        return sum(n * trips * max(0, int(dims.evaluate(size, known))) for (size, trips), n in self._sizes.items())

    def named(self, results: Sequence[Array]) -> dict[str, Array]:
        """The outputs by name, and in the model's types."""
        return {port.name: as_port(results[port.position], port) for port in self._entry.outputs}

    def shaken(self, sample: Sample, draw: int) -> list[Array]:
        """The results if each op is rounded by itself, and otherwise for each of the `SHAKES`."""
        return self.run(sample, "shaken", draw).results

    def excess(self, sample: Sample, keeps_nan: bool) -> str | None:
        """What takes the function, on this sample, outside the range that the model is promised to be right in."""
        found = int(self.run(sample, "overflow").results[0])
        if found & shaking.OVERFLOW and not keeps_nan:
            return "a sum or a product overflows in JAX"
        is_too_large = found & (shaking.HUGE_ANGLE if keeps_nan else shaking.LARGE_ANGLE)
        return "an angle is larger than the kernels of `sin` and `cos` allow" if is_too_large else None

    def run(self, sample: Sample, variant: "Variant" = "plain", draw: int = 0) -> "Outcome":
        """The results, or the tapped values, are in the artifact's types."""
        runnable, bound = self._load()
        artifact = self._entry.artifact
        given = {
            port.position: sample.inputs[port.name].astype(port.leaf.dtype, copy=False) for port in self._entry.inputs
        }
        arguments = [bound[i] if i in bound else given[i] for i in artifact.kept]
        shapes = tuple(x.shape for x in arguments)
        if (variant, shapes) not in self._compiled:
            self._compiled[variant, shapes] = runnable.compile(shapes, self.work(sample.sizes) < LIGHT, variant)
        trips = _PROBE_TRIPS if sample.origin == "probe" else _ANY_TRIPS
        try:
            outcome = _in_time(partial(self._compiled[variant, shapes], arguments, trips, draw), self._seconds)
        except TimeoutError:
            how = ", as if in an endless loop" if self.has_loop else ""
            self._obstacle = Endless(f"JAX itself had not finished after {self._seconds:g} s{how}")
            raise self._obstacle from None
        if outcome.is_cut_short:
            raise CutShort(f"a loop makes over {trips} trips")
        return outcome

    def _load(self) -> tuple["Runnable", dict[int, Any]]:
        # These load JAX, which a conversion without parity never needs.
        from jax2tflite.emitter.parity.reference import xla
        from jax2tflite.emitter.parity.reference.runnable import Runnable

        if self._obstacle:
            raise self._obstacle
        if not self._loaded:
            entry = self._entry
            try:
                runnable = Runnable(entry.artifact, RULES, self._taps, self._entered, self._repaired)
            except NotRunnable as reason:
                self._obstacle = reason
                raise
            places = {entry.keys[i]: i for i in entry.artifact.kept if i in entry.bound}
            files = dict.fromkeys(entry.checkpoint[key] for key in places)
            arrays = ((places[key], x) for key, x in weights.read(files, places))
            bound = {i: xla.on_device([np.asarray(x, entry.artifact.arguments[i].dtype)])[0] for i, x in arrays}
            self._loaded, self.sides = (runnable, bound), runnable.sides
        return self._loaded


def _in_time(work: Callable[[], "Outcome"], seconds: float) -> "Outcome":
    """XLA cannot be interrupted, so a run that overstays is left to a thread that will not keep the process alive."""
    result: Future[Outcome] = Future()

    def deliver() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=deliver, daemon=True).start()
    return result.result(seconds)
