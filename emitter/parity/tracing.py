"""Looks inside a model: how far each of its values is from the same value in JAX."""

import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar, cast

from jax2tflite.emitter.frontend.artifact.runnable import Place
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer import Site
from jax2tflite.emitter.ir import Array, Program, Value, b, dims, dtypes
from jax2tflite.emitter.parity.comparison import distance
from jax2tflite.emitter.parity.reference import Reference
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.runtimes import Binding, Interpreter, RunFailed, bind
from jax2tflite.emitter.tflite.model_file import LARGEST_FLATBUFFER, ModelFile
from jax2tflite.schemas import Unsupported

Key = TypeVar("Key")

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


class Tracer(Protocol):
    def errors(self, operands: Mapping[Place, Sequence[Place]]) -> dict[Place, float]:
        """Of those values that can be seen in the model. They come in order, each with those that its op reads."""

    def closer(self, places: Sequence[Place]) -> dict[Place, float] | None:
        """The errors of values that the model has fused away, if they can be had."""


@dataclasses.dataclass(frozen=True)
class Replay:
    """Runs a sample again, in JAX and on the interpreter that got it wrong, for values other than the outputs."""

    entry: Entry
    sample: Sample
    interpreter: Interpreter
    seconds: float

    @property
    def binding(self) -> Binding:
        return bind(self.interpreter.model, self.entry)

    def in_jax(self, places: Sequence[Place]) -> list[Array]:
        return Reference(self.entry, self.seconds, places).run(self.sample.inputs)

    def in_model(self, tensors: Sequence[int]) -> list[Array]:
        if self.interpreter.model.facts.size > LARGEST_FLATBUFFER - 4 * len(tensors):
            raise RunFailed("inconclusive", "is too large to be given more outputs")
        with tempfile.TemporaryDirectory() as folder:
            self.interpreter.model.copy_with_outputs(self.binding.subgraph, tensors, path := Path(folder, "model"))
            return self._run(path, self.binding, tensors)

    def in_other_model(self, model: ModelFile) -> list[Array]:
        """Its outputs. It takes the same inputs."""
        main = model.subgraphs[0]
        with tempfile.TemporaryDirectory() as folder:
            model.write(path := Path(folder, "model"))
            return self._run(path, Binding(0, dict(zip(self.entry.program.inputs, main.inputs)), {}), main.outputs)

    def batches(self, places: Sequence[Place]) -> Iterator[list[Place]]:
        sites = sites_of(self.entry.program)
        return batches({x: dims.evaluate(sites[x][1].size, self.sample.sizes) for x in places})

    def _run(self, model: Path, binding: Binding, tensors: Sequence[int]) -> list[Array]:
        binding = dataclasses.replace(binding, outputs={str(i): int(index) for i, index in enumerate(tensors)})
        run = self.interpreter.worker.run(model, binding, self.sample.inputs, self.interpreter.delegated)
        return list(run.outputs.values())


def batches(sizes: Mapping[Key, int]) -> Iterator[list[Key]]:
    """All of a large model's values, twice over, would not fit in memory."""
    totals = dict(zip(sizes, itertools.accumulate(sizes.values())))
    return (list(batch) for _, batch in itertools.groupby(sizes, lambda key: totals[key] // _ELEMENTS_AT_ONCE))


@dataclasses.dataclass(frozen=True)
class BuildTracer:
    """For a model of our own, whose tensors know the values that they hold."""

    replay: Replay
    build: Build

    def errors(self, operands: Mapping[Place, Sequence[Place]]) -> dict[Place, float]:
        subgraph, model = self.replay.binding.subgraph, self.build.file
        computed = (int(i) for op in model.subgraphs[subgraph].operators for i in op.outputs)
        indices = {model.values.get((subgraph, i)): i for i in computed}
        held = sites_of(self.build.programs[self.replay.entry.name])
        tensors = {x: indices[held[x][1]] for x in operands if x in held and held[x][1] in indices}
        errors: dict[Place, float] = {}
        for batch in self.replay.batches(list(tensors)):
            errors |= self._compared(batch, self.replay.in_model([tensors[place] for place in batch]))
        return errors

    def closer(self, places: Sequence[Place]) -> dict[Place, float]:
        """Makes a model that gives these values, so that no pass can merge their ops."""
        entry = self.replay.entry
        sites = sites_of(entry.program)
        values = (sites[place][1] for place in places)
        outputs = {f"traced {i}": b.cast(x, dtypes.in_model(x.dtype)) for i, x in enumerate(values)}
        try:
            model = self.build.rebuild(dataclasses.replace(entry, program=Program(entry.program.inputs, outputs)))
            return self._compared(places, self.replay.in_other_model(model))
        except (Unsupported, RunFailed):  # not every value may be an output
            return {}

    def _compared(self, places: Sequence[Place], tensors: Sequence[Array]) -> dict[Place, float]:
        errors = (_error(got, want) for got, want in zip(tensors, self.replay.in_jax(places), strict=True))
        return {place: error for place, error in zip(places, errors) if error is not None}


def _error(got: Array, want: Array) -> float | None:
    """A tensor may carry its value in another type or rank. None if it holds only a part, as of a complex number."""
    if got.size != want.size or (got.dtype.kind == "c") != (want.dtype.kind == "c"):
        return None
    want = want.astype(dtypes.in_model(want.dtype), copy=False)
    return distance((got.astype(want.dtype) if want.dtype.kind in "biu" else got).reshape(want.shape), want)
