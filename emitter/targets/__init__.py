"""Where a model is to run. Each value of the option `target` is a file here, which declares a `TARGET`.

Nothing else asks which target it is.
"""

import dataclasses
import importlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.passes.driver import Pass
from jax2tflite.emitter.runtimes import Runtime
from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.uses import Operator
from jax2tflite.schemas import InvalidOption, Limits, Obstacle, Options, Report, Unsupported

Misfits = Iterable[tuple[Operator, str]]
"""Operators, each with why it would not run."""


@dataclasses.dataclass(frozen=True)
class Target:
    title: str
    """As the subject of a sentence."""
    fitting: Sequence[Pass]
    """For optimized programs. They must leave each op within its kernel's ranks."""
    tuning: Sequence[Pass] = ()
    """For programs whose kernels are chosen."""
    looping: Sequence[Pass] = ()
    """For carried programs, whose loops count their trips and still hold their scatters whole."""

    kernels: Mapping[str, Container[str] | None] | None = None
    """If it has only some builtins: those, each with the types that it takes if it has not all of them."""
    misfits: Callable[[ModelFile], Misfits] = lambda _: ()
    way_out: str = ""
    """What a user can do about a misfit."""
    has_cpu: bool = False
    """Whether the CPU takes the misfits unasked."""
    faults: Callable[[ModelFile], Misfits] = lambda _: ()
    """Misfits that the CPU cannot take over. Each reason has its own remedy."""
    amend: Callable[[ModelFile], None] = lambda _: None
    """Edits the finished model, for what only the file can say."""
    check_request: Callable[[Sequence[Entry]], None] = lambda _: None
    """Refuses early what would otherwise fail after the whole conversion."""

    reads_any_rank: bool = True
    """Whether the operands of an elementwise op may differ in rank."""
    transposes_operands: bool = True
    """Whether BATCH_MATMUL reads its flags."""
    mixes_types: bool = True
    """Whether a layer takes float data with integer weights."""
    widens_weights: bool = True
    """Whether weights with a scale for each channel can be made floats as the model loads."""
    scales_each_row: bool = False
    """Whether FULLY_CONNECTED on floats takes a scale for each row of its weights."""

    has_old_runtime: bool = True
    """Whether tflite-runtime 2.14 runs its models too."""
    runtimes: Callable[[ModelFile, Path, Limits, Report, ExitStack], Sequence[Runtime]] = lambda *_: ()
    """Those that it adds to the parity check. The stack closes them. It may add to the report as well."""

    def has(self, kernel: str, dtype: str = "float32") -> bool:
        if self.kernels is None or kernel not in self.kernels:
            return self.kernels is None
        return (types := self.kernels[kernel]) is None or dtype in types

    def hold(self, model: ModelFile, options: Options) -> list[str]:
        """Refuses what does not fit, or returns a note on each such op where the CPU may take it."""
        self.amend(model)
        faults, misfits = _obstacles(self.faults(model)), _obstacles(self.misfits(model))
        if not (options.cpu_fallback or self.has_cpu):
            faults += [each.model_copy(update={"reason": f"{each.reason} {self.way_out}"}) for each in misfits]
        if faults:
            raise Unsupported(faults)
        return [f"Left to the CPU: {each}" for each in misfits]


def _obstacles(misfits: Misfits) -> list[Obstacle]:
    return list(dict.fromkeys(Obstacle(op=op.name, reason=why, source=op.source) for op, why in misfits))


def require_fixed_sizes(title: str, entries: Sequence[Entry]) -> None:
    if free := {name: entry.example[name] for entry in entries for name in entry.constraints.names}:
        pins = ",".join(f"{name}={size}" for name, size in free.items())
        raise InvalidOption(f"{title} cannot resize a tensor. Pin the symbolic dimensions, as in dims={pins}.")


def named(name: str) -> Target:
    return cast(Target, importlib.import_module(f"{__name__}.{name}").TARGET)
