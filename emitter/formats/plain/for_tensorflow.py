"""The program for a SavedModel or a GraphDef. Of the ways to write an op, it takes one that tf2onnx also gets right."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from jax2tflite.emitter.backends.tensorflow.ops import Raw
from jax2tflite.emitter.formats.plain.layers import LAYERS
from jax2tflite.emitter.formats.plain.passes import PLAIN, corner, finished, raw
from jax2tflite.emitter.ir import Program, Rules, Value, b, constant, dtypes, ops, ranges, rule
from jax2tflite.emitter.ir.dtypes import F32, I32, U32
from jax2tflite.emitter.passes.legalize import float_bits


def adapt(program: Program) -> Program:
    steps = {"scatter": [_scatter], "write rows in place": [_rows_in_place], **PLAIN, **LAYERS, "cast bits": [_bitcast]}
    for_onnx = Rules(_floored, _select, _of_a_counted_loop, once=True)
    return finished(program, steps, last=partial(for_onnx, counted=cache(_counted)))


@rule
def _rows_in_place(node: ops.UpdateSlice) -> Value | None:
    """A scan writes one row per iteration. This op reuses its operand's memory, so that the other rows cost nothing."""
    x, update, start = node.inputs
    if update.shape[1:] != x.shape[1:] or update.shape[0] == x.shape[0]:
        return None
    rows = corner(x, update, start)[0] + b.iota(update.shape[0], 0, 2)
    return raw("TensorScatterUpdate", node, tensor=x, indices=rows, updates=update)


@rule
def _scatter(node: ops.SegmentSum | ops.SegmentMax | ops.SegmentMin) -> Value:
    """tf2onnx makes ScatterNd overwrite where it should add, and fails on UnsortedSegmentMax of integers."""
    start = b.full(node.shape, ops.identity(node.repeats, node.dtype), node.dtype)
    name = f"TensorScatter{node.repeats.__name__[:3]}"  # Add, Max or Min
    return raw(name, node, tensor=start, indices=b.expand_dims(node.segments, -1), updates=node.x)


@rule
def _bitcast(node: ops.Bitcast) -> Value | None:
    """tf2onnx has no Bitcast. These two ways around it are exact, and are all that random numbers need."""
    x, dtype = node.x, node.dtype
    if x.shape == node.shape and dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        return raw("Cast", node, x=x, DstT=dtype)
    word = x.inputs[0] if isinstance(x, Raw) and x.dtype == U32 else x
    return float_bits.from_bits(word) if (word.dtype, dtype) == (I32, F32) and float_bits.is_normal(word) else None


@rule
def _select(node: ops.Select) -> Value | None:
    """tf2onnx selects by multiplying, which spreads an unselected NaN, unless the condition is an IsNan."""
    condition, *choices = node.inputs
    has_special = any(x.is_constant and not np.isfinite(x.data).all() for x in choices)
    if node.dtype != F32 or has_special or condition.is_constant:
        return None
    return node.on((raw("IsNan", condition, x=b.where(condition, np.nan, 0)), *choices))


@rule
def _of_a_counted_loop(node: ops.Result, *, counted: Callable[[Value], Value]) -> Value | None:
    return ops.Result(counted(node.control), node.index + 2) if isinstance(node.control, ops.While) else None


def _counted(loop: ops.While) -> Value:
    """tf2onnx takes a loop's first two variables for the counter and the limit that `tf.while_loop` puts there."""
    extra, first = (ops.Variable((), I32), ops.Variable((), I32)), (constant(0, I32), constant(-1, I32))
    return ops.While(first + loop.initial, extra + loop.variables, loop.condition, extra + loop.following)


@rule
def _floored(node: ops.FloorDiv | ops.FloorMod) -> Value | None:
    """tf2onnx makes the FloorDiv and FloorMod of integers truncate."""
    if not dtypes.is_integer(node.dtype):
        return None
    (x, y), most = node.inputs, dtypes.limits(node.dtype)[1]
    if ranges.within(x, 0, most) and ranges.within(y, 0, most):
        return None
    truncated = raw("Div", node, x=x, y=y)
    rest = x - truncated * y
    overshot = b.cast(b.where(y < 0, rest > 0, rest < 0), node.dtype)
    return truncated - overshot if isinstance(node, ops.FloorDiv) else rest + overshot * y
