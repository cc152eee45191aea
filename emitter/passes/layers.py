"""Folds what surrounds a layer into it: biases, batch norms, scales and activations.

Before: relu((conv(x, w) - mean) * scale + shift)   After: conv(x, w * scale, shift - mean * scale, activation=relu)
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from emitter.ir import builder as b
from emitter.ir import dims
from emitter.ir.dtypes import F32
from emitter.ir.graph import Array, Value, constant, on_behalf_of
from emitter.ir.rewrite import Program, Uses, rebuild, translate
from emitter.passes.sharing import Changeable

# For each layer, the axis of its weights that counts its outputs.
_OUTPUT_AXIS = {"dense": 0, "conv": 0, "depthwise_conv": 3, "transposed_conv": 0}
_TAKE_ACTIVATION = ("add", "sub", "mul", "div", *_OUTPUT_AXIS)
_MERGED_WEIGHTS = 1 << 16


def _per_channel(x: Value, channels: dims.Dim) -> Array | None:
    """A finite constant that varies along the last axis at most, as a vector."""
    if not x.is_constant or dims.product(x.shape[:-1]) != 1 or dims.is_symbolic(channels):
        return None
    data = x.data.ravel()
    return np.broadcast_to(data, channels) if data.size in (1, channels) and np.isfinite(data).all() else None


def _open_layer(x: Value, uses: Uses) -> bool:
    return x.op in _OUTPUT_AXIS and "activation" not in x.attrs and uses(x) == 1


def _absorbed(layer: Value, inputs: Sequence[Value], **changes: object) -> Value:
    """The layer keeps its own name and line, by which users know it, whatever is folded into it."""
    with on_behalf_of(layer.origin):
        return rebuild(layer, inputs, **changes)


def bias(node: Value, uses: Uses) -> Value | None:
    if node.op not in ("add", "sub") or node.attrs or not _open_layer(layer := node.inputs[0], uses):
        return None
    shift = _per_channel(node.inputs[1], layer.shape[-1])
    if shift is None:
        return None
    x, weights, old = layer.inputs
    return _absorbed(layer, [x, weights, constant(old.data + shift if node.op == "add" else old.data - shift)])


def output_scale(can_change: Changeable, node: Value, uses: Uses) -> Value | None:
    if node.op not in ("mul", "div") or node.attrs or not _open_layer(layer := node.inputs[0], uses):
        return None
    (x, weights, old), scale = layer.inputs, _per_channel(node.inputs[1], layer.shape[-1])
    if scale is None or not can_change(weights) or (node.op == "div" and not scale.all()):
        return None
    factors = b.place_axes(constant(scale), [_OUTPUT_AXIS[layer.op]], weights.rank)
    scaled = old.data * scale if node.op == "mul" else old.data / scale
    return _absorbed(layer, [x, rebuild(node, [weights, factors]), constant(scaled)])


def activation(node: Value, uses: Uses) -> Value | None:
    if node.op not in ("relu", "relu6"):
        return None
    (x,) = node.inputs
    is_open = x.op in _TAKE_ACTIVATION and "activation" not in x.attrs and uses(x) == 1
    return _absorbed(x, x.inputs, activation=node.op) if is_open else None


def fold_norms_forward(program: Program, can_change: Changeable) -> Program:
    """The scale and shift that end a norm go into the next layers, if nothing else reads the norm.

    Only after a norm: a shift of data that is not centred would cancel digits if it came after the product.
    """
    uses = program.uses()
    readers = Counter(node.inputs[0] for node in program.values() if node.op == "dense" and can_change(node.inputs[1]))

    def visit(node: Value, inputs: list[Value]) -> Value:
        is_only_reader = node.op == "dense" and readers[node.inputs[0]] == uses[node.inputs[0]]
        if not is_only_reader or not (norm := _end_of_norm(inputs[0])):
            return rebuild(node, inputs)
        (normal, scale, shift), (_, weights, old) = norm, inputs
        return rebuild(node, [normal, weights * constant(scale), constant(old.data + weights.data @ shift)])

    return translate(program, visit)


def _end_of_norm(x: Value) -> tuple[Value, Array, Array] | None:
    """If `x` is normal * scale + shift, with or without the shift, those three."""
    scaled = x.inputs[0] if x.op == "add" else x
    if scaled.op != "mul" or "activation" in x.attrs | scaled.attrs:
        return None
    normal, channels = scaled.inputs[0], x.shape[-1]
    if normal.op != "mul" or normal.inputs[1].op != "rsqrt" or normal.shape != x.shape:
        return None
    scale = _per_channel(scaled.inputs[1], channels)
    shift = np.zeros(channels, F32) if scaled is x else _per_channel(x.inputs[1], channels)
    return None if scale is None or shift is None else (normal, scale, shift)


def merge_siblings(program: Program, can_change: Changeable) -> Program:
    """Small layers on one input, such as a recurrent cell's gates, become one layer and slices of its result.

    For large ones the slices' copies cost more than the calls that are saved.
    """
    families = defaultdict(list)
    for node in program.values():
        if node.op == "dense" and can_change(node.inputs[1]) and node.inputs[1].size <= _MERGED_WEIGHTS:
            families[node.inputs[0], node.attrs.get("activation")].append(node)

    def visit(node: Value, inputs: list[Value]) -> Value:
        family = families[node.inputs[0], node.attrs.get("activation")] if node.op == "dense" else []
        if len(family) < 2 or node not in family:
            return rebuild(node, inputs)
        merged = rebuild(node, [inputs[0], *(b.concatenate([x.inputs[i] for x in family], 0) for i in (1, 2))])
        start = sum(x.shape[-1] for x in family[: family.index(node)])
        return b.slice_axis(merged, -1, start, start + node.shape[-1])

    return translate(program, visit)
