"""Identities of elementwise ops, applied as values are made. Each is exact, for NaN and infinity too."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import dims, dtypes, ranges
from jax2tflite.emitter.ir.builder import bitcast, broadcast_to, cast, full, reshape
from jax2tflite.emitter.ir.dtypes import BOOL, I32, I64
from jax2tflite.emitter.ir.graph import OPS, Value, constant, evaluate, is_discrete, make, simplifies
from jax2tflite.emitter.ir.ops import identity
from jax2tflite.emitter.ir.rewrite import rebuild

_ELEMENTWISE = [name for name, op in OPS.items() if op.elementwise]
_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "and", "or", "xor")


def _same(x: Value, node: Value) -> Value:
    return broadcast_to(x, node.shape)


def _compact(x: Value) -> Value:
    """The least that broadcasts to `x`."""
    if x.op == "broadcast":
        x = x.inputs[0]
    if x.is_constant and x.is_small and x.size > 1 and x.data.tobytes() == x.data.flat[:1].tobytes() * x.size:
        return constant(x.data.flat[0])
    return reshape(x, ()) if x.size == 1 and x.op in ("constant", "sizes") else x


@simplifies(*_ELEMENTWISE)
def broadcast_afterwards(node: Value) -> Value | None:
    """f(broadcast(x), y) is broadcast(f(x, y)), and that broadcast mostly has nothing left to do."""
    inputs = tuple(map(_compact, node.inputs))
    return _same(rebuild(node, inputs), node) if inputs != node.inputs else None


@simplifies(*_COMMUTATIVE, "equal", "not_equal")
def constant_last(node: Value) -> Value | None:
    x, y = node.inputs
    return rebuild(node, (y, x)) if x.is_constant and not y.is_constant else None


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_div": operator.floordiv,
    "floor_mod": operator.mod,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "cast": lambda size: size,
}


@simplifies(*_ON_SIZES)
def arithmetic_on_sizes(node: Value) -> Value | None:
    known = [x.known for x in node.inputs if x.is_small and x.dtype in (I32, I64)]
    if node.dtype not in (I32, I64) or len(known) < len(node.inputs) or any(x is None for x in known):
        return None
    if not dims.at_most(node.size, 64):
        return None
    sizes = np.empty(node.shape, object)
    operands = [np.broadcast_to(x.astype(object), node.shape) for x in known if x is not None]
    for at in np.ndindex(*node.shape):
        sizes[at] = _ON_SIZES[node.op](*(x[at] for x in operands))
    ones = dict.fromkeys(dims.variables(*sizes.flat), 1)
    return constant(sizes, node.dtype) if all(abs(dims.evaluate(x, ones)) < 2**31 for x in sizes.flat) else None


@simplifies(*_COMMUTATIVE, "sub", "div", "floor_div", "shift_left", "shift_right", "shift_right_unsigned")
def neutral_operand(node: Value) -> Value | None:
    x, y = node.inputs
    if y.scalar is None or node.attrs:
        return None
    neutral = identity(node.op, node.dtype) if node.op in _COMMUTATIVE else int("div" in node.op)
    if y.scalar == neutral and (node.op != "floor_div" or is_discrete(x)):
        return x
    absorbing = {"mul": 0, "and": 0, "or": identity("and", node.dtype)}.get(node.op) if is_discrete(x) else None
    return _same(y, node) if y.scalar == absorbing else None


@simplifies("neg", "not")
def twice(node: Value) -> Value | None:
    return node.inputs[0].inputs[0] if node.inputs[0].op == node.op else None


@simplifies("and", "or", "maximum", "minimum")
def with_itself(node: Value) -> Value | None:
    return node.inputs[0] if node.inputs[0] is node.inputs[1] else None


@simplifies("sub")
def cancelled_addend(node: Value) -> Value | None:
    total, part = node.inputs
    if not is_discrete(node):
        return None
    if total is part:
        return full(node.shape, 0, node.dtype)
    if total.op == "add" and part in total.inputs:
        return _same(total.inputs[total.inputs[0] is part], node)
    return None


@simplifies("select")
def settled_choice(node: Value) -> Value | None:
    condition, yes, no = node.inputs
    if condition.scalar is not None or yes is no:
        return _same(yes if condition.scalar else no, node)
    if condition.op == "not":
        return make("select", condition.inputs[0], no, yes)
    if node.dtype == BOOL and (yes.scalar is not None or no.scalar is not None):
        return _same((condition & yes) | (~condition & no), node)
    return None


@simplifies("less", "less_equal", "equal", "not_equal")
def settled_comparison(node: Value) -> Value | None:
    x, y = node.inputs
    if not is_discrete(x):
        return None
    if x is y:
        return full(node.shape, node.op in ("equal", "less_equal"), BOOL)
    if node.op in ("equal", "not_equal"):
        apart = ranges.never_above(x, y, 1) or ranges.never_above(y, x, 1)
        alike = ranges.never_above(x, y) and ranges.never_above(y, x)
        return full(node.shape, apart == (node.op == "not_equal"), BOOL) if apart or alike else None
    strict = node.op == "less"
    holds, fails = ranges.never_above(x, y, int(strict)), ranges.never_above(y, x, int(not strict))
    return full(node.shape, holds, BOOL) if holds or fails else None


@simplifies("maximum", "minimum")
def idle_clamp(node: Value) -> Value | None:
    for low, high in (node.inputs, node.inputs[::-1]) if is_discrete(node) else ():
        if ranges.never_above(low, high):
            return _same(high if node.op == "maximum" else low, node)
    return None


@simplifies("floor_mod")
def idle_modulus(node: Value) -> Value | None:
    x, y = node.inputs
    return _same(x, node) if is_discrete(x) and ranges.within(x, 0, ranges.bounds(y)[0] - 1) else None


@simplifies("shift_right", "shift_right_unsigned", "floor_div", "div")
def single_outcome(node: Value) -> Value | None:
    if not is_discrete(node):
        return None
    low, high = ranges.bounds(node)
    return full(node.shape, low, node.dtype) if low == high else None


@simplifies("cast")
def cast_of_exact_cast(node: Value) -> Value | None:
    (x,) = node.inputs
    if x.dtype == node.dtype:
        return x
    if x.op != "cast":
        return None
    (first,) = x.inputs
    if is_discrete(first) and is_discrete(x):
        exact = ranges.within(first, *dtypes.limits(x.dtype))
    else:
        exact = dtypes.is_float(first.dtype) and x.dtype in (dtypes.F32, dtypes.F64)
        exact = exact and dtypes.bits(first.dtype) < dtypes.bits(x.dtype)
    return cast(first, node.dtype) if exact else None


@simplifies("bitcast")
def bitcast_of_bitcast(node: Value) -> Value | None:
    (x,) = node.inputs
    if x.op == "broadcast" and x.shape == node.shape:
        return _same(bitcast(x.inputs[0], node.dtype), node)
    return x.inputs[0] if x.op == "bitcast" and x.inputs[0].dtype == node.dtype else None


@simplifies("real", "imag")
def part_of_pair(node: Value) -> Value | None:
    (x,) = node.inputs
    if not dtypes.is_complex(x.dtype):
        return x if node.op == "real" else full(x.shape, 0, x.dtype)
    return _same(x.inputs[node.op == "imag"], node) if x.op == "complex" else None


@simplifies("less", "less_equal", "equal", "not_equal", "cast")
def mask_tested_again(node: Value) -> Value | None:
    """Libraries pass masks around as numbers, and test them again: cast(mask) > 0 is the mask."""
    varying = [x for x in node.inputs if x.rank or not x.is_constant]
    if node.dtype != BOOL or len(varying) != 1 or varying[0].op != "cast" or varying[0].inputs[0].dtype != BOOL:
        return None
    (mask,) = varying[0].inputs
    if_false, if_true = evaluate([node], {varying[0]: np.array([0, 1]).astype(varying[0].dtype)})[0]
    return full(node.shape, if_true, BOOL) if if_true == if_false else mask if if_true else ~mask
