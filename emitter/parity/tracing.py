"""Looks inside a model: how far each of its values is from the same value in JAX."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

from emitter.artifact.runnable import Place
from emitter.backends.model_file import ModelFile
from emitter.entry import Entry
from emitter.importer import Site
from emitter.ir import builder as b
from emitter.ir import dims, dtypes
from emitter.ir.graph import Array, Value
from emitter.ir.rewrite import Program
from emitter.parity.comparison import distance
from emitter.parity.reference import Reference
from emitter.parity.runtimes import Interpreter
from emitter.parity.samples import Sample
from emitter.parity.stored_model import Binding

_ELEMENTS_AT_ONCE = 1 << 26


@dataclasses.dataclass(frozen=True)
class Build:
    """How a model was made, which ties its tensors to the artifact's values."""

    file: ModelFile
    programs: Mapping[str, Program]
    """By signature, as they were emitted."""
    rebuild: Callable[[Entry], ModelFile]
    """Compiles another imported program in the same way."""


def sites_of(program: Program) -> dict[Place, tuple[Site, Value]]:
    held = cast(Mapping[tuple[Site, int], Value], program.stands_for)
    return {(site.index, number): (site, x) for (site, number), x in held.items()}


@dataclasses.dataclass(frozen=True)
class Tracer:
    """For one sample, on the interpreter that got it wrong."""

    entry: Entry
    sample: Sample
    interpreter: Interpreter
    build: Build
    seconds: float

    def in_model(self, places: Sequence[Place]) -> dict[Place, float]:
        """The errors of those of `places` that the model itself has a tensor for."""
        binding, values = self.interpreter.model.bind(self.entry), self.build.file.values
        computed = (i for op in self.build.file.subgraphs[binding.subgraph].operators for i in op.outputs)
        indices = {values.get((binding.subgraph, i)): int(i) for i in computed}
        held = sites_of(self.build.programs[self.entry.name])
        tensors = {place: indices[held[place][1]] for place in places if place in held and held[place][1] in indices}
        errors: dict[Place, float] = {}
        for batch in self._batches(list(tensors)):
            with tempfile.TemporaryDirectory() as folder:
                path, wanted = Path(folder, "traced.tflite"), [tensors[place] for place in batch]
                self.interpreter.model.copy_with_outputs(binding.subgraph, wanted, path)
                errors |= self._errors(path, binding, batch, wanted)
        return errors

    def unfused(self, places: Sequence[Place]) -> dict[Place, float]:
        """The errors in a model that is made to give these values, so that no pass can merge their ops."""
        imported = sites_of(self.entry.program)
        values = [imported[place][1] for place in places]
        outputs = {f"traced {i}": b.cast(x, dtypes.in_model(x.dtype)) for i, x in enumerate(values)}
        model = self.build.rebuild(dataclasses.replace(self.entry, program=Program(self.entry.program.inputs, outputs)))
        main = model.subgraphs[0]
        with tempfile.TemporaryDirectory() as folder:
            model.write(path := Path(folder, "unfused.tflite"))
            return self._errors(
                path, Binding(0, dict(zip(self.entry.program.inputs, main.inputs)), {}), places, main.outputs
            )

    def _batches(self, places: Sequence[Place]) -> Iterator[list[Place]]:
        """All of a large model's values, twice over, would not fit in memory."""
        imported, batch, room = sites_of(self.entry.program), list[Place](), _ELEMENTS_AT_ONCE
        for place in places:
            batch.append(place)
            room -= math.prod(dims.evaluate(size, self.sample.sizes) for size in imported[place][1].shape)
            if room < 0 or place == places[-1]:
                yield batch
                batch, room = [], _ELEMENTS_AT_ONCE

    def _errors(
        self, model: Path, binding: Binding, places: Sequence[Place], tensors: Sequence[int]
    ) -> dict[Place, float]:
        binding = dataclasses.replace(binding, outputs={str(i): int(index) for i, index in enumerate(tensors)})
        run = self.interpreter.worker.run(model, binding, self.sample.inputs, self.interpreter.delegated)
        wants = Reference(self.entry, self.seconds, places).run(self.sample.inputs)
        errors = (_error(got, want) for got, want in zip(run.outputs.values(), wants, strict=True))
        return {place: error for place, error in zip(places, errors) if error is not None}


def _error(got: Array, want: Array) -> float | None:
    """A tensor may carry its value in another type or rank. None if it holds only a part, as of a complex number."""
    if got.size != want.size or (got.dtype.kind == "c") != (want.dtype.kind == "c"):
        return None
    want = want.astype(dtypes.in_model(want.dtype), copy=False)
    return distance((got.astype(want.dtype) if want.dtype.kind in "biu" else got).reshape(want.shape), want)
