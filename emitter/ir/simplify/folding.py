"""Constant folding, except where it would make the file much larger."""

from typing import cast

import numpy as np

from jax2tflite.emitter.ir import dims, ops
from jax2tflite.emitter.ir.builder import constant, reshape, slice_axis
from jax2tflite.emitter.ir.evaluation import compute
from jax2tflite.emitter.ir.ops import Broadcast, Concatenate, Constant, Reshape, Slice, Transpose
from jax2tflite.emitter.ir.rewrite import rule
from jax2tflite.emitter.ir.value import Array, Value

_View = Transpose | Slice | Reshape


@rule
def empty(node: Value) -> Value | None:
    return constant(np.zeros(node.shape, node.dtype)) if 0 in node.shape and dims.is_static(node.shape) else None


@rule
def empty_at_any_size(node: Value) -> Value | None:
    if 0 not in node.shape or isinstance(node, Broadcast):
        return None
    return Broadcast(constant(0, node.dtype), node.shape)


@rule
def fold_constant(node: Value) -> Value | None:
    if not node.is_fixed or not _has_constant_inputs(node):
        return None
    match node:
        case Broadcast():
            return None
        case ops.Iota():
            return constant(compute(node)) if node.is_small else None
        case ops.Max(x) | ops.Min(x) if x.size == 0:
            return None  # NumPy raises an error here, and `simplify_reduction` handles it
        case ops.Gather(x, index, axis) if index.size == 1 and not x.is_small and 0 <= index.scalar < x.shape[axis]:
            # A layer of an unrolled scan. As a slice it is a view, which is read without the rest of the stack.
            return reshape(slice_axis(x, axis, index.scalar, index.scalar + 1), node.shape)
        case Transpose() | Slice() | Reshape() if isinstance(node.x, Constant) and _is_uniform(node.x.source):
            # Apply the view before the lazy op, so that transposes cancel and a slice computes only its own part.
            source = cast(Value, node.x.source)
            moved = type(source)(*(node.replace(x=x) if x.rank else x for x in source.inputs), **source.attributes)
            is_foldable = isinstance(moved, ops.Elementwise) and all(x.is_constant for x in moved.inputs)
            return Constant(moved) if is_foldable else moved
    if node.is_small or _is_view(node):
        return constant(compute(node, *(x.data for x in node.inputs)))
    copies = isinstance(node, _View | ops.Reverse | Concatenate | ops.Gather)
    # Integers that feed arithmetic are packed or quantized weights, which are meant to stay small.
    inexact = all(not x.is_discrete or x.is_small for x in node.inputs)
    return Constant(node) if (copies or inexact) and node.size <= sum(x.size for x in node.inputs) else None


@rule
def materialize_filter(node: ops.Layer) -> Value | None:
    """A box filter comes as a broadcast, and only the slowest kernels take weights that are computed."""
    match node.weights:
        case Broadcast(Constant() as taps, shape) if node.weights.is_small:
            return node.replace(weights=constant(np.broadcast_to(taps.data, shape)))


def _has_constant_inputs(node: Value) -> bool:
    """Other rules sink a broadcast past most ops. They cannot for a concatenation, which therefore folds it."""
    takes_broadcasts = isinstance(node, Concatenate) and node.is_small
    return all((x.x if takes_broadcasts and isinstance(x, Broadcast) else x).is_constant for x in node.inputs)


def _is_uniform(source: Value | Array) -> bool:
    return isinstance(source, ops.Elementwise) and all(x.shape in ((), source.shape) for x in source.inputs)


def _is_view(node: Value) -> bool:
    """Whether NumPy computes `node` without a copy."""
    if not isinstance(node, _View) or not isinstance(node.x, Constant) or isinstance(node.x.source, Value):
        return False
    try:
        return not isinstance(node, Reshape) or node.x.data.reshape(node.shape, copy=False) is not None
    except ValueError:
        return False
