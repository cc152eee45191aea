"""Guards around kernels that treat NaN, infinity or zero in their own way. See docs/numerics.md."""

from __future__ import annotations

import math

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.dtypes import F32, I32
from jax2tflite.emitter.ir.graph import Value, make
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate

_EXTREMES = ("max", "min", "max_pool", "segment_max", "segment_min")
_LOSE_NAN = ("exp", "sign", "tanh", "logistic", "floor", "ceil", "round")


def add_guards(program: Program, strict: bool) -> Program:
    def visit(node: Value, inputs: list[Value]) -> Value:
        plain = rebuild(node, inputs)
        if plain.op != node.op or not inputs or inputs[0].dtype != F32:
            return plain
        return _strict(plain) if strict else _fast(plain)

    return translate(program, visit)


def _fast(node: Value) -> Value:
    """XNNPACK's RSQRT of 0 is NaN, which a later `minimum` or reciprocal would not make finite again.

    The TFLite converter makes an RSQRT of any division by a square root, unless an op stands between them.
    """
    root = node if node.op == "rsqrt" else node.inputs[-1]
    if node.op != "rsqrt" and (node.op, root.op) != ("div", "sqrt"):
        return node
    (x,) = root.inputs
    if x.op == "add" and (x.inputs[1].scalar or 0) > 0:  # an epsilon
        return node
    return 1 / abs(b.sqrt(x)) if node is root else rebuild(node, [node.inputs[0], abs(root)])


def _strict(node: Value) -> Value:
    x, y = node.inputs[0], node.inputs[-1]
    if node.op in ("maximum", "minimum"):
        return b.where(b.is_nan(x), x, b.where(b.is_nan(y), y, node))
    if node.op in _LOSE_NAN:
        return b.where(b.is_nan(x), x, node)
    if node.op in ("log", "sqrt", "rsqrt"):
        # XNNPACK's LOG and SQRT go wrong on the largest floats, so those are scaled down first.
        huge = x > 2.0**100
        scaled = b.where(huge, x * 2.0**-32, x)
        if node.op == "log":
            ordinary = b.log(scaled) + b.where(huge, 32 * math.log(2), 0)
        else:
            ordinary = b.sqrt(scaled) * b.where(huge, 2.0**16, 1)
        at_zero = -np.inf if node.op == "log" else x
        guarded = b.where(x > 0, b.where(x < np.inf, ordinary, x), b.where(b.equal(x, 0), at_zero, np.nan))
        return 1 / guarded if node.op == "rsqrt" else guarded
    if node.op in ("sin", "cos"):
        return b.where(abs(x) < np.inf, rebuild(node, [_within_one_turn(x)]), np.nan)
    if node.op in _EXTREMES:
        # The same op, on each element's class, tells when the answer is not finite.
        nan_class = -2 if "min" in node.op else 2
        classes = b.where(b.is_nan(x), nan_class, b.where(abs(x) < np.inf, 0, b.where(x > 0, 1, -1)))
        found = rebuild(node, [classes, *node.inputs[1:]])
        return b.where(
            b.equal(found, 0), node, b.where(b.equal(found, nan_class), np.nan, b.where(found > 0, np.inf, -np.inf))
        )
    if node.op in ("argmax", "argmin"):
        is_nan = b.is_nan(x)
        first_nan = make("argmax", b.cast(is_nan, I32), **node.attrs)
        return b.where(b.reduce("any", is_nan, [node.attrs["axis"]]), first_nan, node)
    return node


def _within_one_turn(angle: Value) -> Value:
    """XNNPACK reduces only moderate angles well. A float modulus is exact, and the rest of 2 pi is taken off after."""
    turn = float(np.float32(2 * math.pi))
    rest = abs(angle) % turn
    reduced = (rest - (abs(angle) - rest) * (2 * math.pi / turn - 1) % turn) * b.sign(angle)
    return b.where(abs(angle) < 1024, angle, reduced)
