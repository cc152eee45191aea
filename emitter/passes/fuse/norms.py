"""Canonicalizes each library's decomposition of a normalization layer, to make the fewest passes over the data."""

from collections import Counter
from collections.abc import Set

import numpy as np

from jax2tflite.emitter.ir import F32, Analysis, Program, Rules, Shape, Value, b, constant, dims, fusion, ops, rule
from jax2tflite.emitter.ir.grids import is_from_integers
from jax2tflite.emitter.ir.ops import Add, Dense, Div, Mul, Reshape, Rsqrt, Sqrt
from jax2tflite.emitter.passes.fuse.layers import per_channel
from jax2tflite.emitter.passes.fuse.sharing import can_change

_MUCH_SMALLER = 8


def _is_much_smaller(shape: Shape, whole: Value) -> bool:
    return _MUCH_SMALLER * dims.estimate(dims.product(shape)) <= dims.estimate(whole.size)


@rule
def inverse_root_last(node: Mul | Div, *, facts: Analysis) -> Value | None:
    """x / sqrt(var + eps) and rsqrt(var + eps) * x are both x * rsqrt(var + eps)."""
    match node:
        case Mul(Rsqrt() as inverse, x) if not isinstance(x, Rsqrt) and not x.is_constant:
            return x * inverse
        case Div(x, Sqrt(variance)) if not facts(variance).may_be_zero:
            return x * Rsqrt(variance)


@fusion
def scale_last(node: Mul) -> Value | None:
    """Flax's norms have x * (rsqrt(var) * scale). As (x * rsqrt(var)) * scale, the scale can join the next layer."""
    match node:
        case Mul(x, Mul(Rsqrt() as inverse, scale, shape=node.shape)) if scale.is_constant:
            return x * inverse * scale


@rule
def whole_axes_first(node: ops.Sum | ops.Mean) -> Value | None:
    """A group norm reduces over the image and a few split channels. Reducing over the image first is faster."""
    if not isinstance(grouped := node.x, Reshape):
        return None
    survivors = dims.surviving_axes(grouped.x.shape, grouped.shape)
    whole = [axis for axis in node.axes if axis in survivors]
    if not whole or len(whole) == len(node.axes):
        return None
    reduced = b.reduce(type(node), grouped.x, (survivors[axis] for axis in whole), keepdims=True)
    return node.replace(x=b.reshape(reduced, (1 if axis in whole else n for axis, n in enumerate(grouped.shape))))


@rule
def groups_as_channels(node: ops.Arithmetic) -> Value | None:
    """Expand a group's statistic to all its channels. Broadcasting over a few at a time is ten times slower."""
    match node.inputs:
        case Reshape(x, node.shape), statistic if node.dtype == F32 and statistic.rank == node.rank >= 3:
            spread = (*statistic.shape[:-2], *node.shape[-2:])
            merged = (*node.shape[:-2], node.shape[-2] * node.shape[-1])
            if x.shape == merged and statistic.shape[-2:] != (1, 1) and _is_much_smaller(spread, node):
                by_channel = b.reshape(b.broadcast_to(statistic, spread), (*spread[:-2], merged[-1]))
                return b.reshape(node.on([x, by_channel]), node.shape)


@fusion
def small_factors_first(node: Mul) -> Value | None:
    """(x * a) * b is x * (a * b), if that product is small, as in a group norm."""
    match node:
        case Mul(Mul(x, inner), ops.Constant() as outer) if node.dtype == F32 and outer.rank and not inner.is_constant:
            is_small = x.shape == node.shape and _is_much_smaller(dims.broadcast(inner.shape, outer.shape), node)
            return x * (inner * outer) if is_small else None


def fold_norms_forward(program: Program) -> Program:
    """Fold a norm's final scale and shift into the dense layers after it, if those are its only users.

    This is safe only after a norm: on data that is not centred, shifting after the product would lose digits.
    """
    layers = (x for x in program.values if isinstance(x, Dense) and not is_from_integers(x.weights))
    users = Counter(x.x for x in layers if can_change(x.weights, program))
    return Rules(_norm_into_layer, once=True)(program, foldable={x for x, n in users.items() if n == program.uses[x]})


@rule
def _norm_into_layer(node: Dense, *, original: Dense, foldable: Set[Value]) -> Value | None:
    scaled, added = node.x.inputs if isinstance(node.x, Add) else (node.x, constant(0, F32))
    match scaled:
        case Mul(Mul(_, Rsqrt(), shape=node.x.shape) as normal, factor) if original.x in foldable:
            scale, shift = (per_channel(x, normal.shape[-1]) for x in (factor, added))
            if scale is not None and shift is not None:
                shifted = np.einsum("nk,k", node.weights.data, shift)  # `@` is slow on a view that is not aligned
                return node.on([normal, node.weights * constant(scale), constant(node.bias.data + shifted)])
