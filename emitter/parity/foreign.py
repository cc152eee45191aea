"""The ways in which a model from elsewhere differs from its artifact without any op being wrong."""

from collections.abc import Iterator, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array, Program, Value, dtypes, ops
from jax2tflite.emitter.tflite import ModelFile, StoredModel, is_quantized, type_of

_HOPS, _SOUGHT, _MERGED = 3, 4096, 8
"""How many ops may be fused into one; how many of a weight's numbers are sought; how many weights may be merged."""


def quantization_of(graphs: ModelFile) -> str | None:
    """The value of `quantize` that makes such a model."""
    tensors = [tensor for graph in graphs.subgraphs for tensor in graph.tensors]
    computed = {type_of(x) for x in tensors if is_quantized(x) and not x.buffer}
    stored = {type_of(x) for x in tensors if x.buffer and (is_quantized(x) or type_of(x) == "float16")}
    modes = [
        ("int16x8", "int16" in computed),
        ("int8", bool(computed)),
        ("int4_weights", "int4" in stored),
        ("int8_weights", bool(stored - {"float16"})),
        ("float16", bool(stored)),
    ]
    return next((mode for mode, holds in modes if holds), None)


def lacks_weights(model: StoredModel, graphs: ModelFile, program: Program, first_wrong: Value) -> bool:
    """Whether the layer that starts with that value reads numbers which the model does not hold, in any layout.

    A scale may have been folded into them. Then that counts only if the model lacks the last layer's too.
    """
    layer = {first_wrong}
    for _ in range(_HOPS):
        layer |= {node for node in program.values if not layer.isdisjoint(node.inputs)}
    if not _weights([first_wrong]) or all(_holds(model, graphs, x) for x in _weights(list(layer))):
        return False
    is_scaled = any(
        isinstance(x, ops.Mul | ops.Div) and any(y.is_fixed for y in x.inputs) for x in layer - {first_wrong}
    )
    return not is_scaled or not _holds(model, graphs, _weights(program.values)[-1])


def _weights(readers: Sequence[Value]) -> list[Value]:
    operands = (x.x if isinstance(x, ops.Broadcast) else x for node in readers for x in node.inputs)
    return [x for x in operands if x.is_constant and x.size > 1 and dtypes.is_float(x.dtype)]


def _holds(model: StoredModel, graphs: ModelFile, weight: Value) -> bool:
    """Either sign will do, since a subtraction becomes a bias."""
    numbers = weight.data.ravel()
    sought = np.abs(numbers[:: -(-numbers.size // _SOUGHT)].astype(np.float32))
    sought = sought[np.isfinite(sought)]
    held = (x for x in _constants(model, graphs) if numbers.size <= x.size <= _MERGED * numbers.size)
    return any(np.isin(sought, np.abs(x)).all() for x in held)


def _constants(model: StoredModel, graphs: ModelFile) -> Iterator[Array]:
    buffers = {x.buffer for graph in graphs.subgraphs for x in graph.tensors if x.buffer and type_of(x) == "float32"}
    return (data[: data.size // 4 * 4].view(np.float32) for data in map(model.buffer, sorted(buffers)))
