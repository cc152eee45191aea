"""A finished .tflite from any converter: what its file declares, and its runs in the interpreter."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import Binding, Worker
from jax2tflite.emitter.runtimes.interpreter import Run
from jax2tflite.emitter.tflite import StoredModel, is_resizable, memory, scale_of, shape_of, sizes_of, text_of, type_of
from jax2tflite.emitter.tflite.variables import assigned_values
from jax2tflite.files import digests, file_types
from jax2tflite.schemas import InvalidModel, Limits
from jax2tflite.schemas.problem import concerning
from jax2tflite.schemas.release import DeclaredSignature, DeclaredTensor, ModelDescription


class Subject(contextlib.ExitStack):
    def __init__(self, path: Path, title: str, limits: Limits) -> None:
        """`title` names it in messages, as the subject of a sentence."""
        super().__init__()
        self.title, self._limits = title, limits
        with concerning(path):
            if not file_types.is_tflite(path):
                raise InvalidModel(
                    f"{title} is not a .tflite file. Give a converted model. If it is in Git LFS, run `git lfs pull`."
                )
            try:
                self.stored = StoredModel(path)
                self.graphs = self.stored.unpacked()
            except InvalidModel:
                raise InvalidModel(f"{title} is truncated or corrupted. Copy it again, as binary.") from None
        self.bindings = {key: self._binding(key) for key in self.stored.signature_keys}
        self.signatures = {key: self._declared(key, binding) for key, binding in self.bindings.items()}

    @cached_property
    def description(self) -> ModelDescription:
        return ModelDescription(
            **self.stored.facts.model_dump(),
            sha256=digests.of_a_file(self.stored.path),
            signatures=list(self.signatures.values()),
            metadata=self.stored.text_metadata(),
        )

    def tensor(self, signature: str, index: int) -> Any:
        return self.graphs.subgraphs[self.bindings[signature].subgraph].tensors[index]

    def run(self, signature: str, inputs: Mapping[str, Array], timing_seconds: float = 0) -> Run:
        """With XNNPACK. A quantized input or output is given as the real numbers that it stands for."""
        return self._worker.run(self.stored.path, self.bindings[signature], inputs, True, timing_seconds)

    def reset(self) -> None:
        """Returns any variables to their initial values."""
        if assigned_values(self.graphs):
            self.unload()

    def unload(self) -> None:
        """The next run starts a new process."""
        self._worker.stop()

    def is_resizable(self, signature: str) -> bool:
        return any(-1 in x.shape for x in self.signatures[signature].inputs)

    def peak_bytes(self, signature: str, inputs: Mapping[str, Array]) -> int:
        """The model runs only if some shape depends on the inputs."""
        binding, graphs = self.bindings[signature], self.graphs.subgraphs
        shapes: list[memory.Shapes] = [list(map(shape_of, graph.tensors)) for graph in graphs]
        if any(is_resizable(x) for graph in graphs for x in graph.tensors):
            shapes = self._worker.shapes_after(self.stored.path, binding, inputs, list(map(len, shapes)))
        variables = sum(memory.bytes_of(x, shape_of(x)) for x in assigned_values(self.graphs).values())
        return memory.peak_bytes(self.graphs, binding.subgraph, shapes) + variables

    @cached_property
    def _worker(self) -> Worker:
        """One for each model, so that both stay loaded while they are timed in turn."""
        return self.enter_context(contextlib.closing(Worker.current(self._limits.run_seconds)))

    def _binding(self, key: str) -> Binding:
        subgraph, sides = self.stored.ports(key)
        tensors = self.graphs.subgraphs[subgraph].tensors
        named = (names or {text_of(tensors[i].name) or str(i): i for i in in_order} for names, in_order in sides)
        return Binding(subgraph, *named)

    def _declared(self, key: str, binding: Binding) -> DeclaredSignature:
        def declared(name: str, index: int) -> DeclaredTensor:
            scale, zero = scale_of(x := self.tensor(key, index))
            return DeclaredTensor(name=name, dtype=type_of(x), shape=list(sizes_of(x)), scale=scale, zero_point=zero)

        inputs, outputs = ([declared(*each) for each in side.items()] for side in (binding.inputs, binding.outputs))
        return DeclaredSignature(name=key, inputs=inputs, outputs=outputs)
