"""The program for a SavedModel or a GraphDef. Of the ways to write an op, it takes one that tf2onnx also gets right."""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.formats import float_bits
from jax2tflite.emitter.formats.layers import LAYERS
from jax2tflite.emitter.formats.plain import PLAIN, corner
from jax2tflite.emitter.formats.raw import Rules, finished, raw
from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dtypes, ranges
from jax2tflite.emitter.ir.control import Loop
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import F32, I32, U32, DType
from jax2tflite.emitter.ir.graph import Value, constant, make, placeholder
from jax2tflite.emitter.ir.ops import identity
from jax2tflite.emitter.ir.rewrite import Program, rebuild


def adapt(program: Program) -> Program:
    return finished(program, _SCATTERS, _IN_PLACE, PLAIN, *LAYERS, {"bitcast": _bitcast}, last=[_FOR_TF2ONNX])


def _rows_in_place(node: Value, x: Value, update: Value, start: Value) -> Value | None:
    """A scan writes one row a trip. This op reuses its operand's memory, so that the other rows cost nothing."""
    if update.shape[1:] != x.shape[1:] or update.shape[0] == x.shape[0]:
        return None
    rows = corner(x, update, start)[0] + b.iota(update.shape[0], 0, 2)
    return raw("TensorScatterUpdate", node, tensor=x, indices=rows, updates=update)


def _scatter(node: Value, rows: Value, segments: Value, count: Dim) -> Value:
    """tf2onnx makes ScatterNd overwrite where it should add, and fails on UnsortedSegmentMax of integers."""
    name, combine = _COMBINED[node.op]
    start = b.full(node.shape, identity(combine, node.dtype), node.dtype)
    return raw(name, node, tensor=start, indices=b.expand_dims(segments, -1), updates=rows)


def _bitcast(node: Value, x: Value, dtype: DType) -> Value | None:
    """tf2onnx has no Bitcast. These two ways around it are exact, and are all that random numbers need."""
    if x.shape == node.shape and dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        return raw("Cast", node, x=x, DstT=dtype)
    word = x.inputs[0] if (x.op, x.dtype) == ("raw", U32) else x
    return float_bits.from_bits(word) if (word.dtype, dtype) == (I32, F32) and float_bits.is_normal(word) else None


def _select(node: Value, condition: Value, *choices: Value) -> Value | None:
    """tf2onnx selects by multiplying, so that a NaN which was not chosen spreads, unless it sees that NaN is about."""
    has_special = any(x.is_constant and not np.isfinite(x.data).all() for x in choices)
    if node.dtype != F32 or has_special or condition.is_constant:
        return None
    return rebuild(node, (raw("IsNan", condition, x=b.where(condition, np.nan, 0)), *choices))


def _counted(node: Value, *inputs: Value) -> Value:
    """tf2onnx takes a loop's first two variables for the counter and the limit that `tf.while_loop` puts there."""
    loop, extra = Loop.of(inputs), [placeholder("variable", (), I32) for _ in range(2)]
    initial = (constant(0, I32), constant(-1, I32), *loop.initial)
    return make("while", *initial, *extra, *loop.variables, loop.condition, *extra, *loop.following)


def _floored(node: Value, x: Value, y: Value) -> Value | None:
    """tf2onnx makes the FloorDiv and FloorMod of integers truncate."""
    if not dtypes.is_integer(node.dtype):
        return None
    most = dtypes.limits(node.dtype)[1]
    if ranges.within(x, 0, most) and ranges.within(y, 0, most):
        return None
    truncated = raw("Div", node, x=x, y=y)
    rest = x - truncated * y
    overshot = b.cast(b.where(y < 0, rest > 0, rest < 0), node.dtype)
    return truncated - overshot if node.op == "floor_div" else rest + overshot * y


_COMBINED = {
    "segment_sum": ("TensorScatterAdd", "add"),
    "segment_max": ("TensorScatterMax", "maximum"),
    "segment_min": ("TensorScatterMin", "minimum"),
}
_SCATTERS: Rules = dict.fromkeys(_COMBINED, _scatter)
_IN_PLACE: Rules = {"update_slice": _rows_in_place}
_FOR_TF2ONNX: Rules = {
    "floor_div": _floored,
    "floor_mod": _floored,
    "select": _select,
    "while": _counted,
    "result": lambda node, loop, index: make("result", loop, index=index + 2) if loop.op == "while" else None,
}
