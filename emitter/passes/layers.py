"""Folds what surrounds a layer into it: biases, batch norms, scales and activations.

Before: relu((conv(x, w) - mean) * scale + shift)   After: conv(x, w * scale, shift - mean * scale, activation=relu)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.graph import Array, Value, constant, on_behalf_of
from jax2tflite.emitter.ir.rewrite import Program, Uses, rebuild, translate
from jax2tflite.emitter.passes.sharing import Changeable

# For each layer, the axis of its weights that counts its outputs.
_OUTPUT_AXIS = {"dense": 0, "conv": 0, "depthwise_conv": 3, "transposed_conv": 0}
_TAKE_ACTIVATION = ("add", "sub", "mul", "div", *_OUTPUT_AXIS)
_MERGED_WEIGHTS, _MERGED_ROWS = 1 << 16, 8
PLAIN_WINDOWS = {"strides": (1, 1), "dilations": (1, 1), "padding": "VALID"}


def per_channel(x: Value, channels: dims.Dim) -> Array | None:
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
    shift = per_channel(node.inputs[1], layer.shape[-1])
    if shift is None:
        return None
    x, weights, old = layer.inputs
    return _absorbed(layer, [x, weights, constant(old.data + shift if node.op == "add" else old.data - shift)])


def output_scale(can_change: Changeable, node: Value, uses: Uses) -> Value | None:
    if node.op not in ("mul", "div") or node.attrs or not _open_layer(layer := node.inputs[0], uses):
        return None
    (x, weights, old), scale = layer.inputs, per_channel(node.inputs[1], layer.shape[-1])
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


def fused_activation(layer: Value) -> dict[str, str]:
    """As attributes, for the op that takes the layer's place."""
    return {name: layer.attrs[name] for name in layer.attrs.keys() & {"activation"}}


def is_pointwise(x: Value) -> bool:
    """Whether it is a layer that treats each pixel or token alone."""
    return x.op == "dense" or (x.op == "conv" and x.inputs[1].shape[1:3] == x.attrs["strides"] == (1, 1))


def pool_first(node: Value, uses: Uses) -> Value | None:
    """An average of a pointwise layer's results is that layer of the average, which has fewer pixels."""
    if node.op not in ("average_pool", "mean") or not is_pointwise(layer := node.inputs[0]):
        return None
    if not _open_layer(layer, uses) or node.rank - 1 in node.attrs.get("axes", ()) or node.shape == layer.shape:
        return None
    return _absorbed(layer, [rebuild(node, layer.inputs[:1]), *layer.inputs[1:]])


def enlarge_last(node: Value, uses: Uses) -> Value | None:
    """Likewise, such a layer comes before a resize that adds pixels."""
    if not is_pointwise(node) or (resized := node.inputs[0]).op not in ("resize_bilinear", "resize_nearest"):
        return None
    (x,) = resized.inputs
    if "activation" in node.attrs or uses(resized) > 1 or dims.roughly(x.size) >= dims.roughly(resized.size):
        return None
    return rebuild(resized, [rebuild(node, [x, *node.inputs[1:]])])


def merge_siblings(program: Program, can_change: Changeable) -> Program:
    """Small layers on one input, such as a recurrent cell's gates, become one layer and slices of its result.

    For large ones, or many rows outside a loop, the slices' copies cost more than the calls that are saved.
    """
    families = defaultdict(list)
    for node in program.values():
        is_small = node.op == "dense" and node.inputs[1].size <= _MERGED_WEIGHTS and can_change(node.inputs[1])
        if is_small and (node.free or dims.roughly(dims.product(node.shape[:-1])) <= _MERGED_ROWS):
            families[node.inputs[0], node.attrs.get("activation")].append(node)

    def visit(node: Value, inputs: list[Value]) -> Value:
        family = families[node.inputs[0], node.attrs.get("activation")] if node.op == "dense" else []
        if len(family) < 2 or node not in family:
            return rebuild(node, inputs)
        merged = rebuild(node, [inputs[0], *(b.concatenate([x.inputs[i] for x in family], 0) for i in (1, 2))])
        start = sum(x.shape[-1] for x in family[: family.index(node)])
        return b.slice_axis(merged, -1, start, start + node.shape[-1])

    return translate(program, visit)
