"""Traces errors in another converter's model, whose tensors can be identified only by their values."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.frontend.importer import Index, Place
from jax2tflite.emitter.ir import Array, Value, reachable
from jax2tflite.emitter.parity import foreign
from jax2tflite.emitter.parity.comparison import FLOAT32_TOLERANCE, distance
from jax2tflite.emitter.parity.tracing import MOVING, Call, Replay, batches, tensors_of
from jax2tflite.emitter.runtimes import Interpreter, bind
from jax2tflite.emitter.tflite import ModelFile, size_of, type_of

_READABLE = ("float32", "int32", "int64", "bool")
_QUANTILES = 1024
_SAME = FLOAT32_TOLERANCE / 10


@dataclasses.dataclass(frozen=True)
class Matcher:
    """A value that no tensor holds is either wrong or fused away, so this locates a bug only approximately."""

    replay: Replay
    interpreter: Interpreter
    graphs: ModelFile
    within: Sequence[Call] = ()
    """The calls of the model's loops and branches that may correspond to those which the replay entered."""

    def errors(self, operands: Mapping[Place, Sequence[Place]]) -> dict[Place, float]:
        """The errors of the values that the model holds, and of the first and last missing values after them."""
        sites, computed = self.replay.sites, self._computed()
        places = [place for place in operands if place in sites and sites[place][1] in computed]
        held = _by_size(self._tensors())
        errors = {}
        for batch in self.replay.batches(places):
            for place, want in zip(batch, self.replay.in_jax(batch)):
                profile = _profile(want)
                errors[place] = min((distance(got, profile) for got in held[want.size]), default=1.0)

        found = {place: error for place, error in errors.items() if error < _SAME}
        read = {x for each in operands.values() for x in each}
        ends = [x for x in places if x not in read and x not in found and not sites[x][1].is_discrete]
        last = ends if self.within else list(operands)[-1:]
        lost = reachable(last, lambda place: (x for x in operands.get(place, ()) if x not in found))
        first = next((x for x in places if x in lost and _computes(sites[x][0].op)), None)
        return found | {x: errors[x] for x in ([first, *ends] if first else [])}

    def closer(self, places: Sequence[Place]) -> None:
        """Another converter's model cannot be rebuilt without fusion."""

    def lacks_weights(self, place: Place) -> bool:
        program, sites = self.replay.entry.program, self.replay.sites
        reads = [sites[x][1] for x in self.replay.dataflow.operands[place] if x in sites]
        return foreign.lacks_weights(self.interpreter.model, self.graphs, program, sites[place][1], reads)

    def inside(self, index: Index, number: int) -> contextlib.nullcontext["Matcher | None"]:
        """Any of the model's loops is a candidate if its state at that iteration matches JAX's."""
        replay, variables = self.replay.inside(index, number)
        is_loop = self.replay.sites[index, 0][0].op == "while"
        state = replay.in_jax(list(variables.values())) if variables else []
        inner = [
            each
            for call in self._calls
            for op in self.graphs.subgraphs[call.binding.subgraph].operators
            for each in (self._iteration(call, op, number) if is_loop else self._branches(call, op))
            if _has_state(each, state)
        ]
        matcher = dataclasses.replace(self, replay=replay, within=[*self._calls, *inner])
        return contextlib.nullcontext(matcher if inner else None)

    @property
    def _calls(self) -> Sequence[Call]:
        return self.within or [Call(bind(self.interpreter.model, self.replay.entry), self.replay.sample.inputs)]

    def _iteration(self, call: Call, op: Any, number: int) -> Iterator[Call]:
        if isinstance(loop := op.builtinOptions, schema.WhileOptionsT):
            state = tensors_of(self.interpreter, *call, op.inputs)
            for _ in range(number):
                if Call.of(self.graphs, loop.condSubgraphIndex, state).results(self.interpreter)[0].all():
                    state = Call.of(self.graphs, loop.bodySubgraphIndex, state).results(self.interpreter)
            yield Call.of(self.graphs, loop.bodySubgraphIndex, state)

    def _branches(self, call: Call, op: Any) -> Iterator[Call]:
        """The branch that is taken, and recursively those inside it, since a `switch` becomes nested IFs."""
        if isinstance(branch := op.builtinOptions, schema.IfOptionsT):
            yield (taken := Call.of_branch(self.graphs, branch, tensors_of(self.interpreter, *call, op.inputs)))
            for inner in self.graphs.subgraphs[taken.binding.subgraph].operators:
                yield from self._branches(taken, inner)

    def _computed(self) -> set[Value]:
        """The values that depend on the inputs. A converter may have folded all others."""
        program = self.replay.entry.program
        return reachable(program.inputs.values(), program.users.__getitem__) - set(program.inputs.values())

    def _tensors(self) -> Iterator[Array]:
        for call in self._calls:
            graph = self.graphs.subgraphs[call.binding.subgraph]
            made = (i for op in graph.operators for i in op.outputs if type_of(graph.tensors[i]) in _READABLE)
            for batch in batches({i: size_of(graph.tensors[i]) for i in made}):
                yield from tensors_of(self.interpreter, *call, batch)


def _computes(op: str) -> bool:
    return op == "select" or not (op == "convert" or MOVING.fullmatch(op))


def _has_state(call: Call, state: Iterable[Array]) -> bool:
    """Compares only floats, since a converter may count iterations differently or carry less state."""
    held = _by_size(x for x in call.inputs.values() if x.dtype.kind == "f")
    sought = (x for x in state if x.dtype.kind not in "biu" and x.size in held)
    return all(any(distance(got, _profile(x)) < _SAME for got in held[x.size]) for x in sought)


def _by_size(tensors: Iterable[Array]) -> dict[int, list[Array]]:
    held = defaultdict(list)
    for x in tensors:
        held[x.size].append(_profile(x))
    return held


def _profile(x: Array) -> Array:
    """Quantiles of the values, which do not depend on the layout."""
    ordered = np.sort(x.real.astype(np.float64), axis=None)
    return ordered[np.linspace(0, x.size - 1, min(x.size, _QUANTILES)).astype(int)]
