"""Runs a model with every tensor kept, to see what each one holds."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.plan import Ranges
from jax2tflite.emitter.tflite import ModelFile, text_of, type_of

Inputs = Mapping[str, Array]
Samples = Mapping[str, Sequence[Inputs]]
"""For each signature."""


class Observer:
    def __init__(self, model: ModelFile, path: Path) -> None:
        model.write(path)
        self.model, kernels = model, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        keeping = {"experimental_op_resolver_type": kernels, "experimental_preserve_all_tensors": True}
        self.interpreter = Interpreter(str(path), **keeping)

    def run(self, signature: str, inputs: Inputs) -> Mapping[str, Array]:
        return self.interpreter.get_signature_runner(signature)(**inputs)

    def read(self, subgraph: int, index: int) -> Array | None:
        """What a tensor holds after a run. None if it is empty, or in a block that did not run."""
        try:
            array = self.interpreter.get_tensor(index, subgraph)
        except ValueError:
            return None
        return np.asarray(array) if array.size else None

    def floats(self, subgraph: int) -> Iterator[tuple[int, Array]]:
        for index, tensor in enumerate(self.model.subgraphs[subgraph].tensors):
            if type_of(tensor) == "float32" and not tensor.buffer and (array := self.read(subgraph, index)) is not None:
                yield index, array


def calibrate(model: ModelFile, samples: Samples, folder: Path) -> Ranges:
    """The extremes over all samples. litert-quantizer's own moving average depends on their order, and clips."""
    observer = Observer(model, folder / "float.tflite")
    ranges: dict[tuple[int, int], tuple[float, float]] = {}
    for signature in model.signatures:
        key, subgraph = text_of(signature.signatureKey), signature.subgraphIndex
        for inputs in samples[key]:
            observer.run(key, inputs)
            for index, array in observer.floats(subgraph):
                low, high = ranges.get((subgraph, index), (0.0, 0.0))
                ranges[subgraph, index] = float(array.min(initial=low)), float(array.max(initial=high))
    return ranges
