"""Fuses the few ops that libraries write out into the kernels that do them at once. These assume finite results."""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.graph import Value, apply, make
from jax2tflite.emitter.ir.rewrite import Uses, rebuild
from jax2tflite.emitter.lowering.window import Slide


def _reduces(node: Value, op: str, x: Value) -> int | None:
    """The one axis along which `node` is that reduction of `x`."""
    return node.attrs["axes"][0] if node.op == op and node.inputs[0] is x and len(node.attrs["axes"]) == 1 else None


def _along(op: str, shifted: Value, axis: int | None) -> Value | None:
    """The kernel subtracts the maximum itself."""
    if axis is None or shifted.dtype != F32:
        return None
    is_centred = shifted.op == "sub" and _reduces(shifted.inputs[1], "max", shifted.inputs[0]) == axis
    x = shifted.inputs[0] if is_centred else shifted
    return b.move_axis(make(op, b.move_axis(x, axis, -1)), -1, axis)


def softmax(node: Value, _: Uses) -> Value | None:
    """e / sum(e), where e = exp(x - max(x))"""
    if node.op != "div" or (raised := node.inputs[0]).op != "exp":
        return None
    return _along("softmax", raised.inputs[0], _reduces(node.inputs[1], "sum", raised))


def log_softmax(node: Value, _: Uses) -> Value | None:
    """s - log(sum(exp(s))), where s = x - max(x)"""
    if node.op != "sub" or node.inputs[1].op != "log" or node.inputs[1].inputs[0].op != "sum":
        return None
    shifted, total = node.inputs[0], node.inputs[1].inputs[0]
    return _along("log_softmax", shifted, _reduces(total, "sum", b.exp(shifted)))


def mean(node: Value, _: Uses) -> Value | None:
    """sum(x) / count"""
    if node.op != "div" or node.dtype != F32:
        return None
    total = node.inputs[0].inputs[0] if node.inputs[0].op == "reshape" else node.inputs[0]
    if total.op != "sum":
        return None
    count = dims.product(total.inputs[0].shape[axis] for axis in total.attrs["axes"])
    is_count = node.inputs[1] is b.full((), count, F32)
    return b.reshape(make("mean", *total.inputs, **total.attrs), node.shape) if is_count else None


def square(node: Value, _: Uses) -> Value | None:
    return (
        apply("square", node.inputs[0])
        if node.op == "mul" and node.dtype == F32 and len(set(node.inputs)) == 1
        else None
    )


def _averaged(total: Value) -> Value | None:
    """The average pool of which `total`, a sum over windows, is a multiple."""
    pool = total.inputs[0] if total.op == "mul" else total
    is_sum = pool.op == "average_pool" and total.op == "mul"
    return pool if is_sum and total.inputs[1].scalar == dims.product(pool.attrs["window"]) else None


def average_pool(node: Value, _: Uses) -> Value | None:
    """A sum over windows, divided by their size or by the same sum over ones."""
    if node.op != "div" or not (pool := _averaged(node.inputs[0])):
        return None
    if node.inputs[1].scalar == dims.product(pool.attrs["window"]):
        return pool
    counter = _averaged(node.inputs[1])
    if not counter or counter.attrs != pool.attrs:
        return None
    padded, ones = pool.inputs[0], counter.inputs[0]
    if not (padded.op == ones.op == "pad" and padded.attrs == ones.attrs and ones.inputs[0].scalar == 1):
        return None
    is_zero = padded.inputs[1].scalar == ones.inputs[1].scalar == 0
    is_same = is_zero and _pads_as_same(padded, pool.attrs["window"], pool.attrs["strides"])
    return rebuild(pool, padded.inputs[:1], padding="SAME") if is_same else None


def max_pool_of_non_negatives(node: Value, _: Uses) -> Value | None:
    """After a ReLU, zeros pad as well as -inf does, and XNNPACK pads only with zeros."""
    if node.op != "max_pool" or (padded := node.inputs[0]).op != "pad" or padded.inputs[1].scalar != -np.inf:
        return None
    amounts = zip(padded.attrs["low"], padded.attrs["high"], (1, *node.attrs["window"], 1))
    never_empty = all(dims.at_most(low, size - 1) and dims.at_most(high, size - 1) for low, high, size in amounts)
    if padded.inputs[0].op not in ("relu", "relu6") or not never_empty:
        return None
    return rebuild(node, [b.pad(padded.inputs[0], padded.attrs["low"], padded.attrs["high"])])


def _is_product(x: Value) -> bool:
    """A matrix product, perhaps scaled, shifted or moved. Its elements are taken to be finite."""
    while x.op in ("reshape", "transpose", "add", "sub") or (x.op in ("mul", "div") and x.inputs[1].scalar):
        if x.op in ("add", "sub") and not (x.inputs[1].is_constant and np.isfinite(x.inputs[1].data).all()):
            return False
        x = x.inputs[0]
    return x.op == "matmul"


def mask_by_arithmetic(node: Value, _: Uses) -> Value | None:
    """where(mask, x, fill) with a small mask: XNNPACK has no select, and the builtin one is slow to broadcast."""
    if node.op != "select" or node.dtype != F32:
        return None
    mask, yes, no = node.inputs
    keep, x, fill = (mask, yes, no.scalar) if no.scalar is not None else (~mask, no, yes.scalar)
    if fill is None or x.shape != node.shape or (keep.shape == node.shape and not keep.is_constant):
        return None
    # NaN absorbs any number, and so does -1e30 any score.
    if np.isnan(fill) or (_is_product(x) and abs(fill) >= 1e30):
        return x + b.where(keep, -0.0, fill)
    return x * b.cast(keep, F32) + b.where(keep, 0, fill) if _is_product(x) else None


def same_padding(node: Value, _: Uses) -> Value | None:
    """Keras pads in a layer of its own."""
    if node.op not in ("conv", "depthwise_conv") or node.attrs["padding"] != "VALID":
        return None
    padded, filters, bias = node.inputs
    if padded.op != "pad" or padded.inputs[1].scalar != 0:
        return None
    is_same = _pads_as_same(padded, filters.shape[1:3], node.attrs["strides"], node.attrs["dilations"])
    return rebuild(node, [padded.inputs[0], filters, bias], padding="SAME") if is_same else None


def _pads_as_same(padded: Value, window: dims.Shape, strides: dims.Shape, dilations: dims.Shape = (1, 1)) -> bool:
    moves = map(Slide, (1, *window, 1), (1, *strides, 1), padded.attrs["low"], padded.attrs["high"], (1, *dilations, 1))
    return all(map(Slide.is_same, moves, padded.inputs[0].shape))


RULES = (softmax, log_softmax, mean, square, mask_by_arithmetic)
ON_IMAGES = (average_pool, max_pool_of_non_negatives, same_padding)
"""These wait until no transpose stands between the ops."""
