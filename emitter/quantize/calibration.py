"""Runs a float model on samples, and collects statistics of its tensors."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jax2tflite.emitter.ir import Array, Value
from jax2tflite.emitter.ir.windows import Slide
from jax2tflite.emitter.passes.quantize.statistics import Moments
from jax2tflite.emitter.quantize import saturation
from jax2tflite.emitter.quantize.graph import Graph, Place, data_of, keeps_channels, place_of
from jax2tflite.emitter.quantize.segments import Inputs, Progress, Samples, runs
from jax2tflite.emitter.tflite import ModelFile, Operator, as_real, as_stored, shape_of, text_of
from jax2tflite.emitter.tflite.buffers import Spill
from jax2tflite.files.scratch import scratch_folder

_MOST_FOR_MOMENTS = 128
_MOST_ROWS = 512
"""How many rows of one sample go into a layer's moments."""
_KEPT_ELEMENTS, _KEPT_ROWS, _KEPT_EXTREMES = 1 << 15, 32, 256


def throttled(progress: Progress, stage: str) -> Progress:
    """Passes on at most one message in two seconds, and so none in a short run."""
    last = time.monotonic()

    def tell(text: str) -> None:
        nonlocal last
        if time.monotonic() > last + 2:
            last = time.monotonic()
            progress(f"{stage}: {text}")

    return tell


class Observer:
    """An interpreter of a whole model. With `keeps_all`, every tensor outlives a run, on the slow builtin kernels."""

    def __init__(self, model: ModelFile, keeps_all: bool = False) -> None:
        keeping: dict[str, Any] = {}
        self._model = model
        if keeps_all:
            kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            keeping = {"experimental_op_resolver_type": kernels, "experimental_preserve_all_tensors": True}
        with scratch_folder() as folder:
            model.write(path := Path(folder, "model.tflite"))
            self.size = path.stat().st_size
            self._interpreter = Interpreter(str(path), num_threads=1, **keeping)
        self._subgraphs = {text_of(each.signatureKey): each.subgraphIndex for each in model.signatures}

    def run(self, signature: str, inputs: Inputs) -> Mapping[str, Array]:
        return self._interpreter.get_signature_runner(signature)(**inputs)

    def run_real(self, signature: str, inputs: Inputs) -> Mapping[str, Array]:
        """Like `run`, but takes and gives real numbers where the model's inputs and outputs are quantized."""
        tensors = self._model.subgraphs[self._subgraphs[signature]].tensors
        given, taken = self._model.ports(signature)
        results = self.run(signature, {name: as_stored(x, tensors[given[name][1]]) for name, x in inputs.items()})
        return {name: as_real(x, tensors[taken[name][1]]) for name, x in results.items()}

    def read(self, subgraph: int, index: int) -> Array | None:
        """What a tensor holds after a run. None if it is empty, or in a block that did not run."""
        try:
            array = self._interpreter.get_tensor(index, subgraph)
        except ValueError:
            return None
        return np.asarray(array) if array.size else None


def moments_of(
    graph: Graph, layers: Iterable[Operator], samples: Samples, tell: Progress, with_products: bool = True
) -> dict[Place, Moments]:
    """By layer. Dense layers on one input share theirs."""
    found: dict[Place, Moments] = {}
    readers: dict[Place, list[Operator]] = {}
    for op in (x for x in layers if x.subgraph in graph.mains and keeps_channels(x) and x.name != "TRANSPOSE_CONV"):
        others = readers.setdefault(data_of(op), [])
        if twin := next((other for other in others if other.name == op.name == "FULLY_CONNECTED"), None):
            found[place_of(op)] = found[place_of(twin)]
            continue
        others.append(op)
        has_products = with_products and op.name != "DEPTHWISE_CONV_2D"
        found[place_of(op)] = Moments.empty(int(np.prod(shape_of(op.inputs[1])[1:])), has_products)
    samples, random = {name: each[:_MOST_FOR_MOMENTS] for name, each in samples.items()}, np.random.default_rng(0)
    size = sum(block.nbytes for ops in readers.values() for op in ops for block in found[place_of(op)].products)
    with Spill(size) as spill:
        for run in runs(graph, readers, samples, tell):
            for place, array in run:
                for op in readers[place]:
                    if len(rows := _rows(op, array, random)):
                        found[place_of(op)].add(rows)
            for each in (found[place_of(op)] for place in run.places if run.is_last for op in readers[place]):
                each.products[:] = map(spill.stored, each.products)
    return {place: each for place, each in found.items() if each.squares.any()}


def _rows(op: Operator, data: Array, random: np.random.Generator) -> Array:
    if op.name == "FULLY_CONNECTED":
        rows = data.reshape(-1, data.shape[-1])
        return rows if len(rows) <= _MOST_ROWS else rows[random.choice(len(rows), _MOST_ROWS, replace=False)]
    options, window = op.options, shape_of(op.inputs[1])[1:3]
    strides, dilations = (options.strideH, options.strideW), (options.dilationHFactor, options.dilationWFactor)
    slides = [Slide(size, stride, dilation=step) for size, stride, step in zip(window, strides, dilations)]
    if options.padding == schema.Padding.SAME and window != (1, 1):
        padded = (slide.same(size) for slide, size in zip(slides, data.shape[1:3]))
        data = np.pad(data, [(0, 0), *((slide.low, slide.high) for slide in padded), (0, 0)])
    counts = [len(data), *(max(0, (size - x.extent) // x.stride + 1) for size, x in zip(data.shape[1:3], slides))]
    chosen = random.permutation(int(np.prod(counts)))[:_MOST_ROWS]
    image, *corner = np.unravel_index(chosen, counts)
    down, across = (at[:, None] * x.stride + np.arange(n) * x.dilation for at, x, n in zip(corner, slides, window))
    patches = data[image[:, None, None], down[:, :, None], across[:, None, :]]
    return patches.reshape(len(chosen), np.prod(patches.shape[1:]))


def elements_of(graph: Graph, values: Sequence[Value], samples: Samples, tell: Progress) -> dict[Value, Array]:
    """The distinct elements that values of the IR had, or an even selection of them that keeps the extremes."""
    places = {place: found for place, sources in graph.sources.items() if (found := sources.intersection(values))}
    parts: dict[Value, list[Array]] = {}
    for place, array in chain.from_iterable(runs(graph, places, samples, tell)):
        ordered = np.unique(array)
        for value in places[place]:
            parts.setdefault(value, []).extend([ordered[:: 1 + len(ordered) // _KEPT_EXTREMES], ordered[-1:]])
    return {value: np.concatenate(each) for value, each in parts.items()}


class Distribution:
    """What a tensor held: the greatest and least numbers of its most extreme rows, and some rows at random."""

    def __init__(self) -> None:
        self.nonzeros = 0
        self.highs = self.lows = np.zeros(1, np.float32)
        self.ends: list[tuple[float, float]] = []
        """The least and the greatest number of each sample."""
        self._rows: list[Array] = []

    def add(self, array: Array, samples: int, random: np.random.Generator) -> None:
        rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
        self.nonzeros += int(np.count_nonzero(array))
        lows, highs = rows.min(1), rows.max(1)
        self.ends.append((lows.min(), highs.max()))
        self.highs = np.sort(np.append(self.highs, highs))[-_KEPT_EXTREMES:]
        self.lows = -np.sort(-np.append(self.lows, lows))[-_KEPT_EXTREMES:]
        room = max(_KEPT_ELEMENTS // rows.shape[1], _KEPT_ROWS)
        if sum(map(len, self._rows)) < room:
            self._rows.append(rows[random.permutation(len(rows))[: -(-room // samples)]])

    @property
    def bounds(self) -> tuple[float, float]:
        """They include zero."""
        return float(np.minimum(self.lows[-1], 0)), float(np.maximum(self.highs[-1], 0))

    @property
    def rows(self) -> Array:
        """If the last axis is symbolic, they are cut to the shortest."""
        width = min(each.shape[1] for each in self._rows)
        return np.concatenate([each[:, :width] for each in self._rows])


def distributions_of(
    graph: Graph, places: Sequence[Place], samples: Samples, tell: Progress
) -> dict[Place, Distribution]:
    """Leaves out tensors that were always empty, and values at which all readers saturate."""
    found: dict[Place, Distribution] = {}
    random, count = np.random.default_rng(0), min(map(len, samples.values()), default=1)
    for run in runs(graph, places, samples, tell):
        for place, array in run:
            clipped = saturation.as_read(graph, place, array, run.read)
            found.setdefault(place, Distribution()).add(clipped, count, random)
    return found
