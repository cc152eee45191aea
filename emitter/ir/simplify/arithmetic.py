"""Algebraic identities of elementwise ops. Each is exact, for NaN and infinity too."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import builder as b, dims, dtypes, ops, ranges
from jax2tflite.emitter.ir.builder import constant
from jax2tflite.emitter.ir.dtypes import BOOL, I32, I64
from jax2tflite.emitter.ir.evaluation import evaluate
from jax2tflite.emitter.ir.ops import Add, Broadcast, Cast, Maximum, Minimum, Mul, Neg, Sub
from jax2tflite.emitter.ir.rewrite import rule
from jax2tflite.emitter.ir.value import Value


def _broadcast_like(x: Value, node: Value) -> Value:
    return b.broadcast_to(x, node.shape)


def _compact(x: Value) -> Value:
    """The smallest value that broadcasts to `x`."""
    if isinstance(x, Broadcast):
        x = x.x
    if x.is_constant and x.is_small and x.size > 1 and x.data.tobytes() == x.data.flat[:1].tobytes() * x.size:
        return constant(x.data.flat[0])
    return b.reshape(x, ()) if isinstance(x, ops.Constant | ops.Sizes) and x.size == 1 else x


@rule
def sink_broadcast(node: ops.Elementwise) -> Value | None:
    """f(broadcast(x), y) is broadcast(f(x, y)). The outer broadcast usually turns out to be redundant."""
    inputs = tuple(map(_compact, node.inputs))
    return _broadcast_like(node.on(inputs), node) if inputs != node.inputs else None


@rule
def constant_last(node: ops.Binary) -> Value | None:
    x, y = node.inputs
    return node.on((y, x)) if node.is_commutative and x.is_constant and not y.is_constant else None


_ON_SIZES: dict[type[Value], Callable[..., Any]] = {
    **{Add: operator.add, Sub: operator.sub, Mul: operator.mul, Neg: operator.neg, Cast: lambda size: size},
    **{ops.FloorDiv: operator.floordiv, ops.FloorMod: operator.mod, Maximum: dims.maximum, Minimum: dims.minimum},
}


@rule
def arithmetic_on_sizes(node: ops.Elementwise) -> Value | None:
    if type(node) not in _ON_SIZES or node.dtype not in (I32, I64):
        return None
    if not all(x.dtype in (I32, I64) and x.is_small and x.known is not None for x in node.inputs):
        return None
    if not dims.at_most(node.size, 64):
        return None
    sizes = np.empty(node.shape, object)
    operands = [np.broadcast_to(x.data.astype(object), node.shape) for x in node.inputs]
    for at in np.ndindex(*node.shape):
        sizes[at] = _ON_SIZES[type(node)](*(x[at] for x in operands))
    ones = dict.fromkeys(dims.variables(*sizes.flat), 1)
    return constant(sizes, node.dtype) if all(abs(dims.evaluate(x, ones)) < 2**31 for x in sizes.flat) else None


@rule
def identity_operand(node: ops.Binary) -> Value | None:
    x, number = node.x, node.y.scalar
    match node:
        case _ if number is None:
            return None
        case Sub() | ops.ShiftLeft() | ops.ShiftRight() | ops.ShiftRightUnsigned() if number == 0:
            return x
        case ops.Div() | ops.FloorDiv(is_discrete=True) if number == 1:
            return x
    return x if isinstance(node, ops.Monoid) and number == ops.identity(type(node), node.dtype) else None


@rule
def absorbing_operand(node: Mul | ops.And | ops.Or) -> Value | None:
    absorbing = ops.identity(ops.And, node.dtype) if isinstance(node, ops.Or) else 0
    return _broadcast_like(node.y, node) if node.is_discrete and node.y.scalar == absorbing else None


@rule
def double_negation(node: Neg | ops.Not) -> Value | None:
    return node.x.inputs[0] if type(node.x) is type(node) else None


@rule
def idempotent(node: ops.And | ops.Or | Maximum | Minimum) -> Value | None:
    return node.x if node.x is node.y else None


@rule
def cancelled_addend(node: Sub) -> Value | None:
    match node:
        case Sub(x, y, is_discrete=True) if x is y:
            return b.full(node.shape, 0, node.dtype)
        case Sub(Add(x, y), part, is_discrete=True) if part in (x, y):
            return _broadcast_like(y if part is x else x, node)


@rule
def constant_select(node: ops.Select) -> Value | None:
    condition, yes, no = node.inputs
    if condition.scalar is not None or yes is no:
        return _broadcast_like(yes if condition.scalar else no, node)
    if isinstance(condition, ops.Not):
        return ops.Select(condition.x, no, yes)
    if node.dtype == BOOL and (yes.scalar is not None or no.scalar is not None):
        return _broadcast_like((condition & yes) | (~condition & no), node)
    return None


@rule
def constant_comparison(node: ops.Comparison) -> Value | None:
    x, y = node.inputs
    if not x.is_discrete:
        return None
    if x is y:
        return b.full(node.shape, isinstance(node, ops.Equal | ops.LessEqual), BOOL)
    if isinstance(node, ops.Equal | ops.NotEqual):
        apart = ranges.never_above(x, y, 1) or ranges.never_above(y, x, 1)
        alike = ranges.never_above(x, y) and ranges.never_above(y, x)
        return b.full(node.shape, apart == isinstance(node, ops.NotEqual), BOOL) if apart or alike else None
    strict = isinstance(node, ops.Less)
    holds, fails = ranges.never_above(x, y, int(strict)), ranges.never_above(y, x, int(not strict))
    return b.full(node.shape, holds, BOOL) if holds or fails else None


@rule
def redundant_clamp(node: Maximum | Minimum) -> Value | None:
    for low, high in (node.inputs, node.inputs[::-1]) if node.is_discrete else ():
        if ranges.never_above(low, high):
            return _broadcast_like(high if isinstance(node, Maximum) else low, node)
    return None


@rule
def redundant_modulus(node: ops.FloorMod) -> Value | None:
    x, y = node.inputs
    return _broadcast_like(x, node) if x.is_discrete and ranges.within(x, 0, ranges.bounds(y)[0] - 1) else None


@rule
def constant_by_range(node: ops.ShiftRight | ops.ShiftRightUnsigned | ops.FloorDiv | ops.Div) -> Value | None:
    if not node.is_discrete:
        return None
    low, high = ranges.bounds(node)
    return b.full(node.shape, low, node.dtype) if low == high else None


@rule
def cast_of_exact_cast(node: Cast) -> Value | None:
    match node.x:
        case x if x.dtype == node.dtype:
            return x
        case Cast(first, between, is_discrete=True) if first.is_discrete:
            return b.cast(first, node.dtype) if ranges.within(first, *dtypes.limits(between)) else None
        case Cast(first, dtypes.F32 | dtypes.F64 as between) if dtypes.is_float(first.dtype):
            return b.cast(first, node.dtype) if dtypes.bits(first.dtype) < dtypes.bits(between) else None


@rule
def bitcast_of_bitcast(node: ops.Bitcast) -> Value | None:
    match node.x:
        case Broadcast(x, node.shape):
            return _broadcast_like(b.bitcast(x, node.dtype), node)
        case ops.Bitcast(x) if x.dtype == node.dtype:
            return x


@rule
def part_of_pair(node: ops.Part) -> Value | None:
    x, is_real = node.x, isinstance(node, ops.Real)
    if not dtypes.is_complex(x.dtype):
        return x if is_real else b.full(x.shape, 0, x.dtype)
    return _broadcast_like(x.x if is_real else x.y, node) if isinstance(x, ops.Complex) else None


@rule
def mask_tested_again(node: ops.Comparison | Cast) -> Value | None:
    """Libraries pass masks around as numbers, and test them again: cast(mask) > 0 is the mask."""
    match [x for x in node.inputs if x.rank or not x.is_constant]:
        case [Cast(mask) as numbers] if node.dtype == mask.dtype == BOOL:
            if_false, if_true = evaluate([node], {numbers: np.array([0, 1]).astype(numbers.dtype)})[0]
            return b.full(node.shape, if_true, BOOL) if if_true == if_false else mask if if_true else ~mask
