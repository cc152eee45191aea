"""A finished model's inputs and outputs: its own names and types, with the artifact's symbolic shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax2tflite.emitter.frontend.entry import Entry, Port, variables_of
from jax2tflite.emitter.ir import Program, dims
from jax2tflite.emitter.runtimes.binding import Mismatch, bind
from jax2tflite.emitter.tflite import ModelFile, StoredModel, scale_of, shape_of, sizes_of, text_of, type_of
from jax2tflite.schemas.signature import RESET, ModelTensor, Signature


def of_tflite(entries: Sequence[Entry], stored: StoredModel, model: ModelFile) -> list[Signature]:
    """Omits a signature whose inputs and outputs differ from its artifact's. The parity check reports that."""
    signatures = []
    for whole in entries:
        entry = whole.external
        try:
            binding = bind(stored, entry)
        except Mismatch:
            continue
        subgraph, ((input_names, _), (output_names, _)) = stored.ports(entry.name)
        tensors = model.subgraphs[subgraph].tensors
        inputs = _side(entry, entry.inputs, binding.inputs, input_names, tensors)
        outputs = _side(entry, entry.outputs, binding.outputs, output_names, tensors)
        key, kept = stored.key_for(entry.name), [x.position for x in whole.outputs if x not in entry.outputs]
        signatures.append(Signature(name=key, inputs=list(inputs), outputs=list(outputs), kept_results=kept))
    if variables_of(entries) and RESET in stored.signature_keys:
        signatures.append(Signature(name=RESET, inputs=[], outputs=[]))
    return signatures


def of_plain_graph(entry: Entry, program: Program, output_names: Sequence[str]) -> Signature:
    """`program` is the one that was written, in the format's types."""
    inputs = [_described(port, entry, dtype=program.inputs[port.name].dtype.name) for port in entry.inputs]
    outputs = [
        _described(port, entry, name=name, dtype=program.outputs[port.name].dtype.name)
        for port, name in zip(entry.outputs, output_names, strict=True)
    ]
    return Signature(name=entry.name, inputs=inputs, outputs=outputs)


def _side(
    entry: Entry, ports: Sequence[Port], bound: Mapping[str, int], names: Mapping[str, int], tensors: Sequence[Any]
) -> Iterator[ModelTensor]:
    """Another converter's model has names of its own: its signature's, or else its tensors'."""
    by_index = {index: name for name, index in names.items()}
    for port in (port for port in ports if port.name in bound):
        index = bound[port.name]
        name = port.name if names.get(port.name) == index else by_index.get(index, text_of(tensors[index].name))
        yield _stored(port, entry, name, tensors[index])


def _described(port: Port, entry: Entry, **in_model: Any) -> ModelTensor:
    example = [max(0, dims.evaluate(size, entry.example)) for size in port.shape]
    return ModelTensor(**{**port.described().model_dump(), "example_shape": example, **in_model})


def _stored(port: Port, entry: Entry, name: str, tensor: Any) -> ModelTensor:
    described, sizes = _described(port, entry, name=name, dtype=type_of(tensor)), shape_of(tensor)
    if (declared := sizes_of(tensor)) != dims.declared(port.shape):  # as from another converter
        described.shape, described.example_shape = ["?" if size < 0 else size for size in declared], list(sizes)
    if (found := scale_of(tensor)) != (1, 0) or described.dtype != port.dtype.name:  # else JAX's own integers
        described.scale, described.zero_point = found
    return described
