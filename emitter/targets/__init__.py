"""Where a model is to run. Each value of the option `target` is a folder here, which defines a `TARGET`.

No code outside this package asks which target is in use.
"""

import dataclasses
import importlib
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import cast

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.passes.driver import Pass
from jax2tflite.emitter.runtimes import Interpreter, Runtime
from jax2tflite.emitter.tflite import Misfits, ModelFile
from jax2tflite.emitter.tflite.kernels import Kernel, oldest_runtime, release_of
from jax2tflite.emitter.tflite.patches import Patch, apply
from jax2tflite.schemas import InvalidOption, Obstacle, Options, Report, Unsupported

_OLD_RUNTIME = (2, 14)


@dataclasses.dataclass(frozen=True)
class Target:
    title: str
    """The target's name in messages, as the subject of a sentence."""
    fitting: Sequence[Pass]
    """Passes for optimized programs. They must leave each op within its kernel's ranks."""
    tuning: Sequence[Pass] = ()
    """Passes for programs whose kernels are selected."""
    looping: Sequence[Pass] = ()
    """Passes for legalized programs, whose loops have counters and whose scatters are not yet expanded."""

    kernels: Mapping[str, Container[str] | None] | None = None
    """The builtins that it has, each with the types that it takes. None stands for all builtins, or all types."""
    misfits: Callable[[ModelFile], Misfits] = lambda _: ()
    """The ops that it does not run."""
    remedy: str = ""
    """What a user can do about a misfit."""
    always_falls_back: bool = False
    """Whether misfits run on the CPU even without `cpu_fallback`."""
    faults: Callable[[ModelFile], Misfits] = lambda _: ()
    """The ops that fail even with a fallback to the CPU. Each reason includes its remedy."""
    patches: Container[Patch] = ()
    """The patches that a finished model needs for this target."""
    check_request: Callable[[Sequence[Entry]], None] = lambda _: None
    """Refuses, before compiling, the signatures that it cannot run."""

    reads_any_rank: bool = True
    """Whether the operands of an elementwise op may differ in rank."""
    transposes_operands: bool = True
    """Whether BATCH_MATMUL honours `adj_x` and `adj_y`."""
    mixes_types: bool = True
    """Whether a layer takes float data with integer weights."""
    widens_weights: bool = True
    """Whether weights with a scale for each channel can be dequantized as the model loads."""
    scales_each_row: bool = False
    """Whether FULLY_CONNECTED on floats takes a scale for each row of its weights."""

    resets_to_zero: bool = False
    """Whether its runtime has no signatures, and a reset of its own that clears variables whatever they started as."""
    has_old_runtime: bool = True
    """Whether tflite-runtime 2.14 runs its models too."""
    describe: Callable[[ModelFile, Path, Session, Report], Path | None] = lambda *_: None
    """Adds its section to the report of a written model, even if parity is off.

    It may return a file that the user gets in the model's place: the model, compiled for the device.
    """
    runtimes: Callable[[ModelFile, Path, Session, Report], Sequence[Runtime]] = lambda *_: ()
    """The runtimes that it adds to the parity check. The session closes them."""
    after_verdict: Callable[[Report, Sequence[Runtime], Interpreter, Session], None] = lambda *_: None
    """Takes further measurements for the report, given those runtimes and the CPU's interpreter."""
    obstacles_field: str = ""
    """The field of every report's `deployment` that lists the ops which this target would not run, if it has one."""

    def has(self, kernel: str, dtype: str = "float32") -> bool:
        if self.kernels is None or kernel not in self.kernels:
            return self.kernels is None
        return (types := self.kernels[kernel]) is None or dtype in types

    def computes(self, kernel: Kernel, dtype: str) -> bool:
        """Whether the kernel takes quantized numbers of this type, in every runtime that the target serves."""
        if dtype not in kernel.integer or not self.has(kernel.name, dtype):
            return False
        return not self.has_old_runtime or release_of(kernel.first_release(kernel.integer[dtype])) <= _OLD_RUNTIME

    def finish(self, model: ModelFile, options: Options) -> list[str]:
        """Patches and validates a finished model. Returns a note for each op that falls back to the CPU."""
        apply("finished", model, only=self.patches)
        faults, misfits = _obstacles(self.faults(model)), _obstacles(self.misfits(model))
        if not (options.cpu_fallback or self.always_falls_back):
            faults += [each.model_copy(update={"reason": f"{each.reason} {self.remedy}"}) for each in misfits]
        if faults:
            raise Unsupported(faults)
        notes = [f"Left to the CPU: {each}" for each in misfits]
        if self.has_old_runtime and release_of(needed := oldest_runtime(model.operator_codes))[:2] > _OLD_RUNTIME:
            notes.append(
                f"The model needs runtime {needed.removesuffix('.0')} or later, although this target's models "
                "otherwise run on 2.14. Set `oldest_runtime` to make that an error."
            )
        return notes

    def obstacles(self, model: ModelFile) -> list[Obstacle]:
        """The ops of a finished model that it does not run."""
        return _obstacles([*self.faults(model), *self.misfits(model)])


def _obstacles(misfits: Misfits) -> list[Obstacle]:
    return list(dict.fromkeys(Obstacle(op=op.name, reason=why, source=op.source) for op, why in misfits))


def require_fixed_sizes(title: str, entries: Sequence[Entry]) -> None:
    if free := {name: entry.example[name] for entry in entries for name in entry.constraints.names}:
        pins = ",".join(f"{name}={size}" for name, size in free.items())
        raise InvalidOption(f"{title} cannot resize a tensor. Set `dims` to the sizes that you need, such as `{pins}`.")


def named(name: str) -> Target:
    return cast(Target, importlib.import_module(f"{__name__}.{name}").TARGET)
