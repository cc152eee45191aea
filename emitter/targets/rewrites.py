"""Writes the ops that a device lacks in terms of those that it has. What remains is reported, not rewritten."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import BOOL, F32, I32
from jax2tflite.emitter.ir.graph import OPS, Value, apply, constant, make
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate
from jax2tflite.emitter.passes.ranks import limit_ranks
from jax2tflite.emitter.targets import gpu, micro

Rewrite = Callable[[Value], Value | None]

_NORMAL_LOGIT = [3.6230638e-9, -2.6820982e-7, 7.9723221e-6, -1.1082766e-4, -6.4721815e-5, 0.072665786, 1.59577]


def fit_device(program: Program, target: str) -> Program:
    """Run it without simplification, which would undo it."""
    rules, most = (_FOR_GPU, gpu.MOST_AXES) if target == "gpu" else (_FOR_MICRO, micro.MOST_AXES)
    program = _applied(program, lambda node: rules[node.op](node) if node.op in rules else None)
    program = _applied(limit_ranks(program, most), partial(_with_fewer_axes, most))
    return _applied(_applied(program, _with_more_axes), _broadcast) if target == "gpu" else program


def flatten_products(program: Program) -> Program:
    """On data with more than two axes, the converter makes a BATCH_MATMUL of a layer, which quantizes worse and which
    the GPU delegate misreads. And on such int16 data, tflite-runtime 2.14 computes only part of a FULLY_CONNECTED."""
    return _applied(program, lambda node: _with_fewer_axes(2, node) if node.op == "dense" else None)


def _applied(program: Program, rule: Rewrite) -> Program:
    return translate(program, lambda node, inputs: rule(same := rebuild(node, inputs)) or same)


def _with_fewer_axes(most: int, node: Value) -> Value | None:
    """For the ops whose kernels on a CPU take any rank, so that `limit_ranks` leaves them alone."""
    if node.op not in OPS or max(x.rank for x in (node, *node.inputs)) <= most:
        return None
    if OPS[node.op].elementwise or node.op in ("softmax", "log_softmax", "dense"):
        x, *rest = node.inputs
        return b.reshape(rebuild(node, [b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])), *rest]), node.shape)
    if node.op in ("concatenate", "reverse", "cumsum", "argmax", "argmin", "gather"):
        axis = node.attrs["axis"]
        inputs = [
            b.reshape(x, (x.size,))
            if node.op == "gather" and position
            else b.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))
            for position, x in enumerate(node.inputs)
        ]
        return b.reshape(rebuild(node, inputs, axis=1), node.shape)
    return None


def _with_more_axes(node: Value) -> Value | None:
    """The GPU delegate slices, pads and chooses only in images."""
    least = {"slice": 3, "pad": 3, "softmax": 2, "select": 4}.get(node.op, 0)
    if node.dtype != F32 or not 0 < node.rank <= least:
        return None
    added = least - node.rank
    if node.op == "select":
        lifted = (_reshaped(x, (1,) * added + x.shape) if x.rank else x for x in node.inputs)
        return b.reshape(rebuild(node, lifted), node.shape)
    idle = {name: (int(name in ("stop", "step")),) * added + each for name, each in node.attrs.items()}
    x, *rest = node.inputs
    return b.reshape(make(node.op, b.reshape(x, (1,) * added + x.shape), *rest, **idle), node.shape)


def _reshaped(x: Value, shape: dims.Shape) -> Value:
    """A comparison is reshaped through its operands, since the delegate cannot reshape booleans."""
    inner = x.inputs[0] if x.op == "reshape" else x
    if inner.op not in ("equal", "not_equal", "less", "less_equal"):
        return b.reshape(x, shape)
    operands = (b.reshape(b.broadcast_to(y, inner.shape), shape) if y.rank else y for y in inner.inputs)
    return b.reshape(rebuild(inner, operands), shape)


def _unfused(x: Value) -> Value:
    """Keeps the converter from fusing the ops on either side into one that the delegate lacks."""
    return x * 1


def _whole_choices(node: Value) -> Value:
    condition, *choices = node.inputs
    return rebuild(node, [condition, *(b.broadcast_to(x, node.shape) if x.rank else x for x in choices)])


def _broadcast(node: Value) -> Value | None:
    """A product with ones, an axis at a time, so that the constants stay small."""
    if node.op != "broadcast" or node.dtype != F32 or not dims.is_static(node.shape):
        return None
    x = b.reshape(node.inputs[0], node.inputs[0].shape or (1,) * node.rank)
    if x.is_constant:  # the delegate takes no op on constants alone
        return constant(np.broadcast_to(x.data, node.shape))
    for axis, size in enumerate(node.shape):
        if x.shape[axis] != size:
            x = x * constant(np.ones(dims.replaced((1,) * x.rank, axis, size), F32))
    return x


def _plain_product(node: Value) -> Value | None:
    if node.dtype != F32:
        return None
    flags = (node.attrs.get("transpose_x"), node.attrs.get("transpose_y"))
    x, y = (b.swap_last(each) if flag else each for each, flag in zip(node.inputs, flags))
    if x.is_constant and dims.product(x.shape[:-2]) == 1:
        return b.swap_last(_dense(b.swap_last(y), x))
    if y.is_constant and dims.product(y.shape[:-2]) == 1:
        return _dense(x, b.swap_last(y))
    operands = (_unfused(each) if _is_transposed(each) else each for each in (x, y))
    return make("matmul", *(b.broadcast_to(each, node.shape[:-2] + each.shape[-2:]) for each in operands))


def _is_transposed(x: Value) -> bool:
    x = x.inputs[0] if x.op == "reshape" else x
    return x.op == "transpose" and x.attrs["order"][-1] != x.rank - 1


def _dense(x: Value, weights: Value) -> Value:
    return make("dense", x, b.reshape(weights, weights.shape[-2:]), constant(np.zeros(weights.shape[-2], F32)))


def _activation_apart(node: Value) -> Value | None:
    """Not RELU, which the converter would fuse again."""
    if not (activation := node.attrs.get("activation")):
        return None
    plain = make(node.op, *node.inputs, **{name: each for name, each in node.attrs.items() if name != "activation"})
    return b.maximum(plain, 0) if activation == "relu" else b.clip(plain, 0, 6)


def _reverse(node: Value) -> Value | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    return None if dims.is_symbolic(x.shape[axis]) else b.gather(x, b.vector(range(x.shape[axis])[::-1]), axis)


def _flat_indices(node: Value) -> Value:
    x, index = node.inputs
    return b.reshape(rebuild(node, [x, b.reshape(index, (index.size,))]), node.shape)


def _log_softmax(node: Value) -> Value:
    shifted = node.inputs[0] - b.reduce("max", node.inputs[0], [-1], keepdims=True)
    return shifted - b.log(_unfused(b.reduce("sum", b.exp(shifted), [-1], keepdims=True)))


def _gelu(node: Value) -> Value:
    """x * logistic(g(x)). For the exact one, g is a least-squares fit, and the error is under 1e-7 |x|."""
    (x,) = node.inputs
    if node.attrs["approximate"]:
        slope = math.sqrt(8 / math.pi)
        return x * apply("logistic", x * b.polynomial(x * x, [0.044715 * slope, slope]))
    near = b.clip(x, -6, 6)
    return x * apply("logistic", near * b.polynomial(near * near, _NORMAL_LOGIT))


def _sign(node: Value) -> Value:
    (x,) = node.inputs
    return b.cast(x > 0, x.dtype) - b.cast(x < 0, x.dtype)


def _power(node: Value) -> Value | None:
    """With a whole exponent the base could be negative, and those are products by now."""
    x, y = node.inputs
    is_plain = node.dtype == F32 and ((y.scalar is not None and y.scalar % 1) or (x.scalar or 0) > 0)
    return b.exp(b.log(x) * y) if is_plain else None


def _choice(node: Value) -> Value | None:
    """It has SELECT_V2 for floats only, and not SELECT, which the converter prefers where all shapes are equal."""
    condition, yes, no = node.inputs
    if node.dtype == F32 and condition.shape == yes.shape == no.shape:
        flat = [b.reshape(condition, (1, node.size)), b.reshape(yes, (node.size,)), b.reshape(no, (node.size,))]
        return b.reshape(rebuild(node, flat), node.shape)
    if node.dtype == BOOL:
        return (condition & yes) | (~condition & no)
    return no + b.cast(condition, I32) * (yes - no) if node.dtype == I32 else None


def _few_parts(node: Value) -> Value:
    parts, axis = list(node.inputs), node.attrs["axis"]
    while len(parts) > micro.MOST_PARTS:
        parts[: micro.MOST_PARTS] = [b.concatenate(parts[: micro.MOST_PARTS], axis)]
    return b.concatenate(parts, axis)


_FOR_GPU: dict[str, Rewrite] = {
    "ceil": lambda node: -b.floor(-node.inputs[0]),
    "gather": _flat_indices,
    "log_softmax": _log_softmax,
    "matmul": _plain_product,
    "reverse": _reverse,
    "select": _whole_choices,
    "transposed_conv": _activation_apart,
}
_FOR_MICRO: dict[str, Rewrite] = {
    "any": lambda node: ~make("all", ~node.inputs[0], **node.attrs),
    "concatenate": _few_parts,
    "gelu": _gelu,
    "pow": _power,
    "select": _choice,
    "sign": _sign,
}
