"""Brings each library's spelling of a norm to one form, with as few passes over the data as it can have."""

from __future__ import annotations

from collections import Counter

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.graph import Array, Value, apply, constant
from jax2tflite.emitter.ir.rewrite import Program, Uses, rebuild, translate
from jax2tflite.emitter.passes.layers import per_channel
from jax2tflite.emitter.passes.sharing import Changeable

_MUCH_SMALLER = 8


def _is_much_smaller(shape: dims.Shape, whole: Value) -> bool:
    return _MUCH_SMALLER * dims.roughly(dims.product(shape)) <= dims.roughly(whole.size)


def inverse_root_last(node: Value, _: Uses) -> Value | None:
    """x / sqrt(var + eps) and rsqrt(var + eps) * x are both x * rsqrt(var + eps)."""
    if node.op not in ("mul", "div") or node.dtype != F32:
        return None
    x, y = node.inputs
    if node.op == "mul":
        return y * x if x.op == "rsqrt" and y.op != "rsqrt" and not y.is_constant else None
    has_epsilon = y.op == "sqrt" and y.inputs[0].op == "add" and (y.inputs[0].inputs[1].scalar or 0) > 0
    return x * apply("rsqrt", y.inputs[0]) if has_epsilon else None


def scale_last(node: Value, uses: Uses) -> Value | None:
    """Flax's norms have x * (rsqrt(var) * scale). As (x * rsqrt(var)) * scale, the scale can join the next layer."""
    if node.op != "mul" or (factor := node.inputs[1]).op != "mul" or uses(factor) > 1 or factor.shape != node.shape:
        return None
    inverse, scale = factor.inputs
    return node.inputs[0] * inverse * scale if inverse.op == "rsqrt" and scale.is_constant else None


def whole_axes_first(node: Value, _: Uses) -> Value | None:
    """A group norm splits the channels, and reduces over the image and a few of them. The image alone is faster."""
    if node.op not in ("sum", "mean") or (x := node.inputs[0]).op != "reshape":
        return None
    survivors = dims.surviving_axes(x.inputs[0].shape, x.shape)
    whole = [axis for axis in node.attrs["axes"] if axis in survivors]
    if not whole or len(whole) == len(node.attrs["axes"]):
        return None
    reduced = b.reduce(node.op, x.inputs[0], (survivors[axis] for axis in whole), keepdims=True)
    return rebuild(node, [b.reshape(reduced, (1 if axis in whole else size for axis, size in enumerate(x.shape)))])


def groups_as_channels(node: Value, _: Uses) -> Value | None:
    """A group's statistic is repeated for each of its channels. Spread over a few at a time, it is ten times slower."""
    if node.op not in ("add", "sub", "mul", "div") or node.dtype != F32 or node.rank < 3:
        return None
    grouped, statistic = node.inputs
    if grouped.op != "reshape" or grouped.shape != node.shape or statistic.rank != node.rank:
        return None
    spread = (*statistic.shape[:-2], *node.shape[-2:])
    merged = (*node.shape[:-2], node.shape[-2] * node.shape[-1])
    if grouped.inputs[0].shape != merged or statistic.shape[-2:] == (1, 1) or not _is_much_smaller(spread, node):
        return None
    by_channel = b.reshape(b.broadcast_to(statistic, spread), (*spread[:-2], merged[-1]))
    return b.reshape(rebuild(node, [grouped.inputs[0], by_channel]), node.shape)


def small_factors_first(node: Value, uses: Uses) -> Value | None:
    """(x * a) * b is x * (a * b), if that product is small, as in a group norm."""
    if node.op != "mul" or node.dtype != F32 or (first := node.inputs[0]).op != "mul" or uses(first) > 1:
        return None
    (x, inner), outer = first.inputs, node.inputs[1]
    is_norm = outer.is_constant and outer.rank and not inner.is_constant and not node.attrs and not first.attrs
    is_small = x.shape == node.shape and _is_much_smaller(dims.broadcast(inner.shape, outer.shape), node)
    return x * (inner * outer) if is_norm and is_small else None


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
        shifted = np.einsum("nk,k", weights.data, shift)  # `@` is slow on a view of the file, which is not aligned
        return rebuild(node, [normal, weights * constant(scale), constant(old.data + shifted)])

    return translate(program, visit)


def _end_of_norm(x: Value) -> tuple[Value, Array, Array] | None:
    """If `x` is normal * scale + shift, with or without the shift, those three."""
    scaled = x.inputs[0] if x.op == "add" else x
    if scaled.op != "mul" or "activation" in x.attrs | scaled.attrs:
        return None
    normal, channels = scaled.inputs[0], x.shape[-1]
    if normal.op != "mul" or normal.inputs[1].op != "rsqrt" or normal.shape != x.shape:
        return None
    scale = per_channel(scaled.inputs[1], channels)
    shift = np.zeros(channels, F32) if scaled is x else per_channel(x.inputs[1], channels)
    return None if scale is None or shift is None else (normal, scale, shift)
