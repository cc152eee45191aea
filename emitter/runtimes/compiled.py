"""LiteRT's `CompiledModel` API, as a runtime of the parity check."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ai_edge_litert.schema_py_generated import TensorType

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.runtimes.interpreter import Worker
from jax2tflite.emitter.runtimes.runtime import RunFailed
from jax2tflite.emitter.tflite import ModelFile, as_real, as_stored, type_of
from jax2tflite.schemas.signature import RESET


@dataclasses.dataclass
class Compiled:
    """For a model that was made here, whose signatures have the artifact's names."""

    name: str
    worker: Worker
    model: ModelFile
    path: Path
    mode: str = "cpu"
    """The hardware that the model may run on and, for a GPU, the precision."""
    keeps_infinity: bool = True
    is_decisive: bool = True
    most_samples: int | None = 1

    @staticmethod
    def obstacle(model: ModelFile) -> str | None:
        """Why this API cannot load a model that the interpreter can."""
        if all(x.type != TensorType.COMPLEX128 for graph in model.subgraphs for x in graph.tensors):
            return None
        return (
            "LiteRT's CompiledModel loads no model with a complex128 tensor, so run this one with Interpreter, "
            "or have the function take and give complex64."
        )

    @property
    def description(self) -> str:
        return f"ai-edge-litert {self.worker.version} through CompiledModel"

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        graphs, ports = self.model.subgraphs, self.model.ports(entry.name)
        taken, given = ({name: graphs[at].tensors[i] for name, (at, i) in each.items()} for each in ports)
        sizes = entry.sizes_of([inputs[port.name] for port in entry.inputs])
        shapes = {port.name: [dims.evaluate(size, sizes) for size in port.shape] for port in entry.outputs}
        if not all(x.size for x in inputs.values()) or not all(map(all, shapes.values())):
            raise RunFailed("inconclusive", "takes or gives an empty tensor, for which this API has no buffer")
        results = self._exchange(
            [as_stored(inputs[name], tensor) for name, tensor in taken.items()],
            model=str(self.path),
            mode=self.mode,
            signature=entry.name,
            inputs=list(taken),
            outputs={name: (shapes[name], type_of(tensor)) for name, tensor in given.items()},
        )
        return {name: as_real(array, tensor) for (name, tensor), array in zip(given.items(), results)}

    def reset(self) -> None:
        self._exchange([], model=str(self.path), mode=self.mode, signature=RESET, inputs=[], outputs={})

    def _exchange(self, arrays: list[Array], **request: Any) -> list[Array]:
        return self.worker.exchange(arrays, **request)[0]
