"""Finds how another converter's model differs from its artifact with no op at fault: quantization or weights."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array, Program, Value, dtypes, ops
from jax2tflite.emitter.tflite import ModelFile, StoredModel, is_quantized, type_of

_Linear = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Movement
_MERGED = 8
"""How many weights may be merged into one."""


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


def lacks_weights(
    model: StoredModel, graphs: ModelFile, program: Program, first_wrong: Value, reads: Sequence[Value]
) -> bool:
    """Whether the layer that computes `first_wrong` has weights which the model does not hold in any layout.

    `reads` are the operands of its op, which may be a loop. If a scale may have been folded into the weights, they
    count as missing only if the last layer's are missing too.
    """
    own = _weights([*reads, *first_wrong.inputs])
    around = list(_foldable(program, first_wrong))
    if all(_holds(model, graphs, x) for x in own + _weights(x for node in around for x in node.inputs)):
        return False
    if not any(isinstance(node, ops.Mul | ops.Div) for node in around):
        return bool(own)
    return not _holds(model, graphs, _weights(x for node in program.values for x in node.inputs)[-1])


def _foldable(program: Program, layer: Value) -> Iterator[Value]:
    """The arithmetic with constants before and after the layer, as far as nothing else reads what lies between."""

    def sources(node: Value) -> list[Value]:
        return [x for x in node.inputs if not x.is_fixed]

    for beside in (sources, program.users.__getitem__):
        node = layer
        while len(found := beside(node)) == 1 and isinstance(node := found[0], _Linear) and len(sources(node)) == 1:
            yield node


def _weights(operands: Iterable[Value]) -> list[Value]:
    values = (x.x if isinstance(x, ops.Broadcast) else x for x in operands)
    return [x for x in dict.fromkeys(values) if x.is_constant and x.size > 1 and dtypes.is_float(x.dtype)]


def _holds(model: StoredModel, graphs: ModelFile, weight: Value) -> bool:
    """Whether the model holds the weight, whole or split by layer as in an unrolled scan."""

    def has(numbers: Array) -> bool:
        held = (x for x in _constants(model, graphs) if numbers.size <= x.size <= _MERGED * numbers.size)
        sought = _sizes(numbers)
        return any(_includes(_sizes(x), sought) for x in held)

    return has(weight.data) or (weight.rank > 1 and all(map(has, weight.data)))


def _sizes(numbers: Array) -> Array:
    """The sorted magnitudes. Signs are ignored, since a subtraction becomes a bias."""
    return np.sort(np.abs(numbers[np.isfinite(numbers)].astype(np.float32)))


def _includes(held: Array, sought: Array) -> bool:
    """Multiset inclusion, since a large matrix that was trained in bfloat16 holds nearly every value somewhere."""
    places = np.searchsorted(held, sought) + np.arange(sought.size) - np.searchsorted(sought, sought)
    return bool((places < held.size).all()) and np.array_equal(held[places], sought)


def _constants(model: StoredModel, graphs: ModelFile) -> Iterator[Array]:
    buffers = {x.buffer for graph in graphs.subgraphs for x in graph.tensors if x.buffer and type_of(x) == "float32"}
    return (data[: data.size // 4 * 4].view(np.float32) for data in map(model.buffer, sorted(buffers)))
