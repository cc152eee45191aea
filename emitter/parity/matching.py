"""Looks inside another converter's model, whose tensors can be told only by the numbers that they hold."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.artifact.flattened import Index, Place
from jax2tflite.emitter.ir import Array, Value
from jax2tflite.emitter.ir.ops import Cast, Movement
from jax2tflite.emitter.parity import foreign
from jax2tflite.emitter.parity.comparison import FLOAT32_TOLERANCE, distance
from jax2tflite.emitter.parity.tracing import Replay, batches, tensors_of
from jax2tflite.emitter.runtimes import Interpreter, bind
from jax2tflite.emitter.tflite import ModelFile, shape_of, type_of

_READABLE = ("float32", "int32", "int64", "bool")
_QUANTILES = 1024


@dataclasses.dataclass(frozen=True)
class Matcher:
    """A value that no tensor holds is wrong, or fused away, so this finds only the neighbourhood of a fault."""

    replay: Replay
    interpreter: Interpreter
    graphs: ModelFile

    def errors(self, operands: Mapping[Place, Sequence[Place]]) -> dict[Place, float]:
        """Of the values that the model holds, and of the first one beyond them that it does not."""
        sites, computed = self.replay.sites, self._computed()
        places = [place for place in operands if place in sites and sites[place][1] in computed]
        held: dict[int, list[Array]] = defaultdict(list)
        for x in self._tensors():
            held[x.size].append(_profile(x))
        errors = {}
        for batch in self.replay.batches(places):
            for place, want in zip(batch, self.replay.in_jax(batch)):
                profile = _profile(want)
                errors[place] = min((distance(got, profile) for got in held[want.size]), default=1.0)

        found = {place: error for place, error in errors.items() if error < FLOAT32_TOLERANCE / 10}
        lost = {list(operands)[-1]}
        for place in reversed(list(operands)):
            lost.update(x for x in operands[place] if place in lost and x not in found)
        first = next((x for x in places if x in lost and not isinstance(sites[x][1], Movement | Cast)), None)
        return found | ({first: errors[first]} if first else {})

    def closer(self, places: Sequence[Place]) -> None:
        """There is no closer look."""

    def lacks_weights(self, place: Place) -> bool:
        program, sites = self.replay.entry.program, self.replay.sites
        reads = [sites[x][1] for x in self.replay.dataflow.operands[place] if x in sites]
        return foreign.lacks_weights(self.interpreter.model, self.graphs, program, sites[place][1], reads)

    def inside(self, index: Index, number: int) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def _computed(self) -> set[Value]:
        """What depends on the inputs. A converter may have folded all else."""
        program = self.replay.entry.program
        computed = set(program.inputs.values())
        for node in program.values:
            if not computed.isdisjoint(node.inputs):
                computed.add(node)
        return computed - set(program.inputs.values())

    def _tensors(self) -> Iterator[Array]:
        graph = self.graphs.subgraphs[bind(self.interpreter.model, self.replay.entry).subgraph]
        made = (i for op in graph.operators for i in op.outputs if type_of(graph.tensors[i]) in _READABLE)
        for batch in batches({i: math.prod(shape_of(graph.tensors[i])) for i in made}):
            yield from tensors_of(self.interpreter, self.replay.entry, self.replay.sample.inputs, batch)


def _profile(x: Array) -> Array:
    """The same whatever the layout."""
    ordered = np.sort(x.real.astype(np.float64), axis=None)
    return ordered[np.linspace(0, x.size - 1, min(x.size, _QUANTILES)).astype(int)]
