"""What a conversion writes. Each value of the option `format` is a folder here, which defines a `FORMAT`.

No code outside this package asks which format is in use. A format's libraries load when it is first named.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from jax2tflite.emitter import compiler
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program, ops
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.passes import Pass
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.reporting import Progress
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import InvalidOption, Report


class Format(ABC):
    """One conversion to a format. The pipeline calls `prepare`, `write` and, unless parity is off, `check`."""

    def __init__(self, parity: Session, stage: Progress, metadata_files: Mapping[str, Sequence[Path]] = {}) -> None:
        self.parity, self.options, self.limits, self.stage = parity, parity.options, parity.limits, stage
        self.requested = parity.options
        """The options as the user gave them. `prepare` may adapt `options`, and those of `parity`, to the model."""
        self.metadata_files = metadata_files
        """The class names and the vocabulary, by part."""
        self.scratch = parity.enter_context(scratch_folder())
        self.entries: list[Entry] = []
        """The model's signatures, once it is prepared."""
        self.passes: Sequence[Pass] = ()
        """Further passes for the optimizer to run before it adds guards."""
        self.tuning: Sequence[Pass] = ()
        """Passes for the optimizer to run before the target's."""
        self.is_dynamic = False
        """Whether kernels round the layers' inputs in a float program's place, so that it is checked as quantized."""
        self.tflite: Path | None = None
        """The .tflite that was written, which the format's file may wrap."""

    def prepare(self, entries: list[Entry], samples: Sequence[Path], tokenizer: Mapping[str, Path]) -> list[Program]:
        """Reads the request's other files, and returns the legalized programs to optimize."""
        programs = compiler.legalize_all(entries, self.options)
        self.adapt(programs)
        self.entries = self.parity.begin(entries, samples)
        return programs

    def adapt(self, programs: Sequence[Program]) -> None:
        """Takes the quantization that the legalized programs came with into account."""
        self.is_dynamic = self.options.quantize == "none" and any(x.has_dynamic_quantization for x in programs)
        if self.is_dynamic:
            self.parity.options = self.requested.model_copy(update={"quantize": "int8_weights"})
        bits = {x.bits for program in programs for x in program.values if isinstance(x, ops.FakeQuantize)}
        if bits == {16}:
            self.options = self.options.model_copy(update={"quantize": "int16x8"})

    @abstractmethod
    def write(self, programs: list[Program], report: Report, output: Path, source: Provenance) -> Path:
        """Writes the optimized programs. Returns `output`, or a file that is moved there after the check."""

    @abstractmethod
    def check(self, report: Report) -> None:
        """Runs what was written, and fills in the verdict."""

    def unwrapped(self, earlier: Path) -> Path:
        """The .tflite in a file that this format wrote, for use as a baseline."""
        return earlier

    def verify(self, entries: list[Entry], samples: Sequence[Path], report: Report, model: Path) -> None:
        """Checks a model that another converter made."""
        raise InvalidOption(f"verify checks a .tflite, not format={self.options.format}. Leave `format` out.")


def named(name: str) -> type[Format]:
    return cast(type[Format], importlib.import_module(f"{__name__}.{name}").FORMAT)
