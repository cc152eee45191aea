"""Rewrites that every plain-TensorFlow format needs."""

from __future__ import annotations

import math
from typing import Any

from jax2tflite.emitter.formats.raw import Rules, raw
from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.graph import Value, apply
from jax2tflite.emitter.ir.rewrite import rebuild


def corner(x: Value, update: Value, start: Value) -> list[Value]:
    """Where an `update_slice` begins along each axis."""
    return [b.clip(first, 0, whole - part) for first, whole, part in zip(b.unstack(start, 0), x.shape, update.shape)]


def _update_slice(node: Value, x: Value, update: Value, start: Value) -> Value:
    """Only XLA has this op. Each element looks up whether the update covers it, and with what."""
    inside = None
    for axis, (first, whole, part) in enumerate(zip(corner(x, update, start), x.shape, update.shape)):
        if part != whole:
            position = b.iota(whole) - first
            nearest = b.clip(position, 0, part - 1)
            covered = b.place_axes(b.equal(position, nearest), [axis], x.rank)
            inside = inside & covered if inside else covered
            update = update if part == 1 else b.gather(update, nearest, axis)
    return b.where(inside, update, x) if inside else update


def _gelu(node: Value, x: Value, approximate: bool) -> Value:
    """`tf.nn.gelu` uses Erfc, which tf2onnx and TF.js lack."""
    if approximate:
        return x * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)
    return x * (raw("Erf", x, x=x * math.sqrt(0.5)) * 0.5 + 0.5)


def _unfused(node: Value, *inputs: Value, activation: str | None = None, **_: Any) -> Value | None:
    """So that a later rule for the op need not think of its activation."""
    return apply(activation, rebuild(node, inputs, activation=None)) if activation else None


PLAIN: Rules = {"update_slice": _update_slice, "gelu": _gelu, **dict.fromkeys(("add", "sub", "mul", "div"), _unfused)}
