"""Traces errors inside a model: how far each intermediate value is from the same value in JAX."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from jax2tflite.emitter.frontend.artifact import Leaf
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.importer import Index, Place, Site
from jax2tflite.emitter.ir import Array, Program, Value, b, dims, dtypes, ops, substitute
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.parity.comparison import distance
from jax2tflite.emitter.parity.reference import Reference
from jax2tflite.emitter.parity.reference.flattened import Dataflow, Entered, dataflow
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.passes.driver import BrokenGraph
from jax2tflite.emitter.runtimes import Binding, Interpreter, RunFailed, bind
from jax2tflite.emitter.tflite import StoredModel
from jax2tflite.emitter.tflite.model_file import LARGEST_FLATBUFFER, ModelFile
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import Unsupported

Key = TypeVar("Key")

MOVING = re.compile(
    r"(real_)?(dynamic_)?(reshape|transpose|(update_)?slice|gather|pad|concatenate|broadcast_in_dim|reverse|select)"
)
_ELEMENTS_AT_ONCE = 1 << 26


@dataclasses.dataclass(frozen=True)
class Build:
    """How a model was made, which ties its tensors to the artifact's values."""

    file: ModelFile
    programs: Mapping[str, Program]
    """The programs that were emitted, by signature."""
    rebuild: Callable[[Entry], "Build"]
    """Compiles another imported program in the same way."""


def sites_of(program: Program) -> dict[Place, tuple[Site, Value]]:
    held = cast(Mapping[tuple[Site, int], Value], program.stands_for)
    return {(site.index, number): (site, x) for (site, number), x in held.items()}


@dataclasses.dataclass(frozen=True)
class Replay:
    """Reruns a sample in JAX to get intermediate values."""

    entry: Entry
    sample: Sample
    seconds: float
    entered: Entered = dataclasses.field(default_factory=dict)

    @cached_property
    def sites(self) -> dict[Place, tuple[Site, Value]]:
        return sites_of(self.entry.program)

    @cached_property
    def dataflow(self) -> Dataflow:
        return dataflow(self.entry.artifact, RULES, self.sites, self.entered)

    def tapped(self, places: Sequence[Place]) -> Reference:
        return Reference(self.entry, self.seconds, places, self.entered)

    def in_jax(self, places: Sequence[Place]) -> list[Array]:
        """Runs op by op, as the model does, so that a tie which `jit` breaks differently does not mislead."""
        return self.tapped(places).perturbed(self.sample, 0)

    def batches(self, places: Sequence[Place]) -> Iterator[list[Place]]:
        sizes = {"unknown": 1, **self.sample.sizes}
        return batches({x: dims.evaluate(self.sites[x][1].size, sizes) for x in places})

    def inside(self, index: Index, number: int) -> tuple["Replay", dict[str, Place]]:
        """A replay of one loop iteration or one branch, and the inputs that the loop's state adds."""
        entry, entered = self.entry, {**self.entered, index: number}
        region = (*index, 1 if self.sites[index, 0][0].op == "while" else number)
        variables = {
            x: place for place, (_, x) in entry.inner.items() if place[0] == region and isinstance(x, ops.Variable)
        }
        inputs = {f"state {place}": ops.Input(x.shape, dtypes.in_model(x.dtype)) for x, place in variables.items()}
        given: dict[Value, Value] = {x: b.cast(new, x.dtype) for x, new in zip(variables, inputs.values())}
        within = {place: pair for place, pair in entry.inner.items() if place[0][: len(region)] == region}
        values = substitute([x for _, x in within.values()], given)
        inner = {place: (site, x) for (place, (site, _)), x in zip(within.items(), values)}

        flow = dataflow(entry.artifact, RULES, inner, entered)
        seen = {place: pair for place, pair in inner.items() if place in flow.names and place[0] != region}
        results = [seen[name][1] for place, name in flow.names.items() if place[0] == index and name in seen]
        sites: dict[Hashable, Value] = {(site, number): x for (_, number), (site, x) in seen.items()}
        program = Program(
            {**entry.program.inputs, **inputs}, _as_outputs(results), {**entry.program.stands_for, **sites}
        )
        entry = dataclasses.replace(entry, program=program, inner=inner)
        return dataclasses.replace(self, entry=entry, entered=entered), dict(zip(inputs, variables.values()))


class Tracer(Protocol):
    @property
    def replay(self) -> Replay: ...

    def errors(self, operands: Mapping[Place, Sequence[Place]]) -> dict[Place, float]:
        """The errors of the values that the model exposes. `operands` is in program order."""

    def closer(self, places: Sequence[Place]) -> dict[Place, float] | None:
        """The errors of values that the model has fused away, if they can be had."""

    def lacks_weights(self, place: Place) -> bool:
        """Whether the model lacks the weights that this value is computed from."""

    def inside(self, index: Index, number: int) -> contextlib.AbstractContextManager["Tracer | None"]:
        """A tracer for one loop iteration or one branch, or None if it cannot be traced."""


class Call(NamedTuple):
    """A run of one subgraph."""

    binding: Binding
    inputs: Mapping[str, Array]

    @classmethod
    def of(cls, model: ModelFile, subgraph: int, arrays: Sequence[Array]) -> "Call":
        graph = model.subgraphs[subgraph]
        inputs, outputs = ({str(i): int(x) for i, x in enumerate(side)} for side in (graph.inputs, graph.outputs))
        return cls(Binding(subgraph, inputs, outputs), dict(zip(inputs, arrays)))

    @classmethod
    def of_branch(cls, model: ModelFile, options: Any, operands: Sequence[Array]) -> "Call":
        """The branch that an IF takes."""
        test, *given = operands
        return cls.of(model, options.thenSubgraphIndex if test.all() else options.elseSubgraphIndex, given)

    def results(self, interpreter: Interpreter) -> list[Array]:
        return list(interpreter.worker.run(interpreter.model.path, *self, interpreter.delegated).outputs.values())


def tensors_of(
    interpreter: Interpreter, binding: Binding, inputs: Mapping[str, Array], tensors: Sequence[int]
) -> list[Array]:
    """Runs the binding's subgraph for these of its tensors."""
    model = interpreter.model
    if model.facts.size > LARGEST_FLATBUFFER - 4 * len(tensors):
        raise RunFailed("inconclusive", "is too large to be given more outputs")
    with scratch_folder() as folder:
        model.copy_with_outputs(binding.subgraph, tensors, path := Path(folder, "model"))
        binding = dataclasses.replace(binding, outputs={str(i): int(index) for i, index in enumerate(tensors)})
        return list(interpreter.worker.run(path, binding, inputs, interpreter.delegated).outputs.values())


def batches(sizes: Mapping[Key, int]) -> Iterator[list[Key]]:
    """Splits the values into batches, since two copies of all of a large model's would not fit in memory."""
    totals = dict(zip(sizes, itertools.accumulate(sizes.values())))
    return (list(batch) for _, batch in itertools.groupby(sizes, lambda key: totals[key] // _ELEMENTS_AT_ONCE))


@dataclasses.dataclass(frozen=True)
class BuildTracer:
    """Traces a model that was converted here, for which it is known which tensor holds which value."""

    replay: Replay
    interpreter: Interpreter
    build: Build
    state: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """JAX's state of the loops that were entered. The model takes it as additional inputs."""

    def errors(self, operands: Mapping[Place, Sequence[Place]]) -> dict[Place, float]:
        entry, model = _with_ports(self.replay.entry), self.build.file
        subgraph = (binding := bind(self.interpreter.model, entry)).subgraph
        computed = (int(i) for op in model.subgraphs[subgraph].operators for i in op.outputs)
        indices = {model.values.get((subgraph, i)): i for i in computed}
        held = sites_of(self.build.programs[entry.name])
        tensors = {x: indices[held[x][1]] for x in operands if x in held and held[x][1] in indices}
        errors: dict[Place, float] = {}
        for batch in self.replay.batches(list(tensors)):
            errors |= self._compared(
                batch, tensors_of(self.interpreter, binding, self._inputs, [tensors[x] for x in batch])
            )
        return errors

    def closer(self, places: Sequence[Place]) -> dict[Place, float]:
        """Makes a model that gives these values, so that no pass can merge their ops."""
        entry = self.replay.entry
        program = Program(entry.program.inputs, _as_outputs([self.replay.sites[place][1] for place in places]))
        entry = _with_ports(dataclasses.replace(entry, program=program))
        with contextlib.suppress(RunFailed), self._built(entry) as built:
            return self._compared(places, list(built[0].run(entry, self._inputs).values())) if built else {}
        return {}

    def lacks_weights(self, place: Place) -> bool:
        return False

    @contextlib.contextmanager
    def inside(self, index: Index, number: int) -> Iterator["BuildTracer | None"]:
        """Makes a model of the region alone. A loop's body starts from JAX's state, so only its own errors show."""
        replay, places = self.replay.inside(index, number)
        program = replay.entry.program
        with self._built(_with_ports(replay.entry)) if program.outputs else contextlib.nullcontext() as built:
            arrays = replay.in_jax(list(places.values())) if built and places else []
            state = {name: array.astype(program.inputs[name].dtype) for name, array in zip(places, arrays)}
            yield built and BuildTracer(replay, *built, {**self.state, **state})

    @property
    def _inputs(self) -> dict[str, Array]:
        return {**self.replay.sample.inputs, **self.state}

    @contextlib.contextmanager
    def _built(self, entry: Entry) -> Iterator[tuple[Interpreter, Build] | None]:
        try:
            build = self.build.rebuild(entry)
        except (Unsupported, BrokenGraph):  # not every value can be an output, and the bug may be in a pass
            yield None
            return
        with scratch_folder() as folder:
            build.file.write(path := Path(folder, "model"))
            yield dataclasses.replace(self.interpreter, model=StoredModel(path)), build

    def _compared(self, places: Sequence[Place], tensors: Sequence[Array]) -> dict[Place, float]:
        errors = (_error(got, want) for got, want in zip(tensors, self.replay.in_jax(places), strict=True))
        return {place: error for place, error in zip(places, errors) if error is not None}


def _as_outputs(values: Sequence[Value]) -> dict[str, Value]:
    return {f"traced {i}": b.cast(x, dtypes.in_model(x.dtype)) for i, x in enumerate(values)}


def _with_ports(entry: Entry) -> Entry:
    """The entry with ports that match its program, which may be only a part of the function."""

    def ports(values: Mapping[str, Value], own: Sequence[Port]) -> list[Port]:
        known, path = {port.name: port for port in own}, entry.outputs[0].leaf.path
        return [known.get(name) or Port(-1, Leaf(name, (), x.dtype, "", path), x.shape) for name, x in values.items()]

    program = entry.program
    return dataclasses.replace(
        entry, inputs=ports(program.inputs, entry.inputs), outputs=ports(program.outputs, entry.outputs)
    )


def _error(got: Array, want: Array) -> float | None:
    """A tensor may carry its value in another type or rank. None if it holds only a part, as of a complex number."""
    if got.size != want.size or (got.dtype.kind == "c") != (want.dtype.kind == "c"):
        return None
    want = want.astype(dtypes.in_model(want.dtype), copy=False)
    return distance((got.astype(want.dtype) if want.dtype.kind in "biu" else got).reshape(want.shape), want)
