"""Runs a float model on samples, one segment of its operators at a time.

XNNPACK packs a copy of the weights that it runs. With segments, neither that copy nor the float weights of a large
model are ever in memory whole. The tensors that later segments read are kept on the disk, in a file for each sample.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.pages import trim_heap
from jax2tflite.emitter.quantize.graph import Graph, Place
from jax2tflite.emitter.runtimes import interpreter_worker
from jax2tflite.emitter.tflite import Operator, shape_of, text_of
from jax2tflite.emitter.tflite.buffers import size_in_bytes
from jax2tflite.emitter.tflite.excerpts import Excerpts
from jax2tflite.files.scratch import scratch_folder

Inputs = Mapping[str, Array]
Samples = Mapping[str, Sequence[Inputs]]
"""For each signature."""
Progress = Callable[[str], None]

SEGMENT_BYTES = 256 << 20
"""The most weights in a segment, unless one operator has more."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One segment on one sample. It is valid until the next run is made."""

    places: Sequence[Place]
    """The watched tensors that this segment computes. The first segment has the signature's inputs too."""
    is_last: bool
    """Whether no later run has those tensors."""
    _read: Callable[[int], Array]

    def read(self, place: Place) -> Array | None:
        """None if the tensor is empty, or is not among `places`."""
        return array if place in self.places and (array := self._read(place[1])).size else None

    def __iter__(self) -> Iterator[tuple[Place, Array]]:
        return ((place, array) for place in self.places if (array := self._read(place[1])).size)


def runs(graph: Graph, watched: Collection[Place], samples: Samples, tell: Progress) -> Iterator[Run]:
    """For each signature and each of its segments, a run on every sample. Tensors inside loops are not watched."""
    subgraphs = {text_of(each.signatureKey): each.subgraphIndex for each in graph.model.signatures}
    for name, each in samples.items():
        if each and (places := [place for place in watched if place[0] == subgraphs[name]]):
            ports = graph.model.ports(name)[0]
            given = [{ports[key][1]: array for key, array in inputs.items()} for inputs in each]
            with scratch_folder() as folder:
                yield from _signature_runs(graph, places, given, folder, tell)


def _signature_runs(
    graph: Graph, places: Sequence[Place], samples: Sequence[Mapping[int, Array]], folder: Path, tell: Progress
) -> Iterator[Run]:
    segments = _split(graph, _needed(graph, places))
    written = {i: number for number, ops in enumerate(segments) for op in ops for i in op.raw.outputs}
    last_read = {i: number for number, ops in enumerate(segments) for op in ops for i in op.raw.inputs}
    for number, ops in enumerate(segments):
        own = [place for place in places if written.get(place[1], 0) == number]
        live = [i for i, at in written.items() if at <= number < last_read.get(i, 0)]
        outputs = [i for i in dict.fromkeys([*(i for _, i in own), *live]) if written.get(i) == number]
        segment = _Segment(graph, ops, outputs)
        for count, inputs in enumerate(samples, 1):
            part = f"segment {number + 1} of {len(segments)}, " * (len(segments) > 1)
            tell(f"{part}sample {count} of {len(samples)}")
            path = folder / f"{count}.npz"
            segment.run({**inputs, **(_loaded(path) if number else {})})
            if number + 1 < len(segments):
                np.savez(path, **{str(i): segment.read(i) for i in live})  # type: ignore[arg-type]
            yield Run(own, count == len(samples), segment.read)
        segment.close()
        trim_heap()


def _loaded(path: Path) -> dict[int, Array]:
    with np.load(path) as archive:
        return {int(key): array for key, array in archive.items()}


def _needed(graph: Graph, places: Iterable[Place]) -> list[Operator]:
    """The operators that the tensors depend on, in order. A language model's output layer is seldom among them."""
    wanted, found = set(places), []
    for op in reversed(graph.ops.values()):
        if any((op.subgraph, i) in wanted for i in op.raw.outputs):
            wanted.update((op.subgraph, i) for i in op.raw.inputs)
            found.append(op)
    return found[::-1]


def _split(graph: Graph, ops: Sequence[Operator]) -> list[list[Operator]]:
    segments, held = [list[Operator]()], dict[int, int]()
    for op in ops:
        new = {x.buffer: size_in_bytes(graph.model.buffers.contents[x.buffer]) for x in op.inputs if x.buffer}
        if held and not new.keys() <= held.keys() and sum((held | new).values()) > SEGMENT_BYTES:
            segments.append([])
            held.clear()
        segments[-1].append(op)
        held |= new
    return segments


class _Segment:
    """An interpreter for some operators. It takes and gives tensors by their indices in the whole model."""

    def __init__(self, graph: Graph, ops: Sequence[Operator], outputs: Sequence[int]) -> None:
        self._given: Mapping[int, Array] = {}
        self._interpreter = None
        if ops:
            excerpts = Excerpts(graph.model, graph.model.buffers.contents.__getitem__)
            shapes = list(map(shape_of, graph.model.subgraphs[ops[0].subgraph].tensors))
            _, self._inputs = excerpts.add(ops, shapes, outputs)
            self._outputs = dict(zip(outputs, excerpts.file.subgraphs[0].outputs))
            with scratch_folder() as folder:
                excerpts.file.write(path := folder / "segment.tflite")
                self._interpreter = interpreter_worker.load("ai_edge_litert", {"model": str(path), "mode": "xnnpack"})

    def run(self, given: Mapping[int, Array]) -> None:
        self._given = given
        if self._interpreter:
            self._interpreter.feed(0, {new: given[old] for old, new in self._inputs.items()})
            self._interpreter.invoke(0)

    def read(self, index: int) -> Array:
        if index in self._given:
            return self._given[index]
        assert self._interpreter
        return np.asarray(self._interpreter.read(0, self._outputs[index]))

    def close(self) -> None:
        """Frees the weights, though the caller may still hold a run."""
        self._interpreter = None
