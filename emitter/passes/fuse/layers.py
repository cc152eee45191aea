"""Folds what surrounds a layer into it: biases, batch norms, scales and activations.

Before: relu((conv(x, w) - mean) * scale + shift)   After: conv(x, w * scale, shift - mean * scale, activation=relu)
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.ir import Array, Dim, Program, Rules, Value, b, constant, dims, fusion, ops, rule, with_origin
from jax2tflite.emitter.ir.ops import Add, Dense, Div, Layer, Mul, Sub
from jax2tflite.emitter.passes.fuse.sharing import can_change

_MERGED_WEIGHTS, _MERGED_ROWS = 1 << 16, 8


def per_channel(x: Value, channels: Dim) -> Array | None:
    """A finite constant that varies along the last axis at most, as a vector."""
    if not x.is_constant or dims.product(x.shape[:-1]) != 1 or dims.is_symbolic(channels):
        return None
    data = x.data.ravel()
    return np.broadcast_to(data, channels) if data.size in (1, channels) and np.isfinite(data).all() else None


def is_pointwise(x: Value) -> bool:
    """Whether `x` is a layer that treats each pixel or token independently."""
    return isinstance(x, Dense) or (isinstance(x, ops.Conv) and x.window == x.strides == (1, 1))


def _absorbed(layer: Value, **changes: object) -> Value:
    """The changed layer keeps its origin, so that users still know it by its name and source line."""
    with with_origin(layer.origin):
        return layer.replace(**changes)


@fusion
def bias(node: Add | Sub) -> Value | None:
    match node.x:
        case Layer(activation=None) as layer if (shift := per_channel(node.y, layer.channels)) is not None:
            return _absorbed(layer, bias=constant(node.evaluate(layer.bias.data, shift)))


@fusion
def output_scale(node: Mul | Div, *, program: Program) -> Value | None:
    match node.x:
        case Layer(_, weights, old, activation=None) as layer if can_change(weights, program):
            scale = per_channel(node.y, layer.channels)
            if scale is not None and (isinstance(node, Mul) or scale.all()):
                scaled = node.on([weights, b.place_axes(constant(scale), [layer.output_axis], weights.rank)])
                return _absorbed(layer, weights=scaled, bias=constant(node.evaluate(old.data, scale)))


@fusion
def activation(node: ops.Relu | ops.Relu6) -> Value | None:
    match node.x:
        case Layer(activation=None) as layer:
            return _absorbed(layer, activation=type(node))
        case ops.Arithmetic(x, y) as arithmetic:
            with with_origin(arithmetic.origin):
                return ops.Activated(x, y, type(arithmetic), type(node))


@fusion
def pool_first(node: ops.AveragePool | ops.Mean) -> Value | None:
    """Pool before a pointwise layer instead of after it. The two commute, and the layer then has fewer pixels."""
    match node.x:
        case Layer(x, activation=None) as layer if is_pointwise(layer) and node.shape != layer.shape:
            mixes_channels = isinstance(node, ops.Mean) and node.rank - 1 in node.axes
            return None if mixes_channels else _absorbed(layer, x=node.replace(x=x))


@fusion
def enlarge_last(node: Layer) -> Value | None:
    """Apply a pointwise layer before an upsampling instead of after it."""
    match node:
        case Layer(ops.ResizeImage(x) as resized, activation=None) if is_pointwise(node):
            enlarges = dims.estimate(x.size) < dims.estimate(resized.size)
            return resized.replace(x=node.replace(x=x)) if enlarges else None


def merge_siblings(program: Program) -> Program:
    """Horizontal fusion: small layers on one input, such as a cell's gates, become one layer and slices of it.

    For large layers, or many rows outside a loop, copying the slices costs more than the saved dispatches.
    """
    groups = defaultdict(list)
    for node in (x for x in program.values if isinstance(x, Dense)):
        is_small = node.weights.size <= _MERGED_WEIGHTS and can_change(node.weights, program)
        if is_small and (node.free or dims.estimate(dims.product(node.shape[:-1])) <= _MERGED_ROWS):
            groups[node.x, node.activation].append(node)
    siblings = {node: group for group in groups.values() if group[1:] for node in group}
    return Rules(_part_of_a_merged_layer, once=True)(program, siblings=siblings) if siblings else program


@rule
def _part_of_a_merged_layer(node: Dense, *, original: Dense, siblings: Mapping[Value, list[Dense]]) -> Value | None:
    if not (group := siblings.get(original)):
        return None
    weights, biases = b.concatenate([x.weights for x in group], 0), b.concatenate([x.bias for x in group], 0)
    start = sum(x.channels for x in group[: group.index(original)])
    return b.slice_axis(node.replace(weights=weights, bias=biases), -1, start, start + node.channels)
