"""Swaps ops that XNNPACK does not take for ones that it does, or failing that for faster builtins."""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import CARRIERS, F32
from jax2tflite.emitter.ir.graph import OPS, SMALL, Value, constant, make, on_behalf_of
from jax2tflite.emitter.ir.rewrite import Program, Uses, rebuild, translate


def stay_in_xnnpack(program: Program) -> Program:
    """Run it without simplification, which would take a product with ones for a broadcast."""

    def visit(node: Value, inputs: list[Value]) -> Value:
        node = rebuild(node, inputs)
        if node.dtype != F32 or node.op not in ("broadcast", "pad") or inputs[0].is_constant:
            return node
        return (_broadcast(node) if node.op == "broadcast" else _pad(node)) or node

    return translate(program, visit)


def tile_broadcasts(program: Program) -> Program:
    """BROADCAST_TO works out each element's place by division. TILE copies runs, and a constant's only once."""
    # These are for kernels that cannot broadcast, and the TFLite converter would drop a TILE there all the same.
    kept = {x for node in program.values() if node.op in OPS and OPS[node.op].elementwise for x in node.inputs}

    def visit(node: Value, inputs: list[Value]) -> Value:
        if node.op != "broadcast" or node.dtype not in CARRIERS or not node.rank or node in kept:
            return rebuild(node, inputs)
        return make("tile", b.reshape(inputs[0], inputs[0].shape or (1,) * node.rank), shape=node.shape)

    return translate(program, visit)


def reduce_without_reshape(node: Value, uses: Uses) -> Value | None:
    """The kernel can drop the axes itself, which spares a small model a percent or two."""
    if node.op != "reshape" or (reduced := node.inputs[0]).op not in ("sum", "mean") or uses(reduced) > 1:
        return None
    units = tuple(axis for axis, size in enumerate(reduced.shape) if size == 1)
    for axes in (reduced.attrs["axes"], units) if node.dtype == F32 and "keepdims" not in reduced.attrs else ():
        if node.shape == tuple(size for axis, size in enumerate(reduced.shape) if axis not in axes):
            with on_behalf_of(reduced.origin):
                return rebuild(reduced, reduced.inputs, axes=axes, keepdims=False)
    return None


def _is_small(shape: dims.Shape) -> bool:
    return dims.is_static(shape) and 0 < dims.product(shape) <= SMALL


def _broadcast(node: Value) -> Value | None:
    (x,) = node.inputs
    stretch = tuple(size if own == 1 else 1 for own, size in zip(x.shape or (1,) * node.rank, node.shape))
    return x * constant(np.ones(stretch, F32)) if _is_small(stretch) else None


def _pad(node: Value) -> Value | None:
    """Padding with anything but zeros is a concatenation with constants."""
    x, fill = node.inputs
    if not fill.scalar:
        return None
    for axis, amounts in enumerate(zip(node.attrs["low"], node.attrs["high"])):
        shapes = [dims.replaced(x.shape, axis, amount) for amount in amounts]
        if not all(_is_small(shape) or amount == 0 for shape, amount in zip(shapes, amounts)):
            return None
        low, high = ([constant(np.full(shape, fill.data))] if shape[axis] != 0 else [] for shape in shapes)
        x = b.concatenate([*low, x, *high], axis) if low or high else x
    return x
