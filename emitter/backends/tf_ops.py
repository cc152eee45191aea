"""The plain TF op for each op of a finished program, chosen so that the converter makes one builtin of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from jax2tflite.emitter.ir.graph import Value

Tensor = Any
raw = tf.raw_ops


def is_parameter(node: Value, position: int) -> bool:
    """Whether the converter must see this input's value, if it is a constant: a size, a pad's fill or a bias."""
    return position >= _FIRST_PARAMETER.get(node.op, len(node.inputs))


_FIRST_PARAMETER = {
    "iota": 0,
    "bitcast": 2,
    **dict.fromkeys(("reshape", "broadcast", "tile", "slice", "pad", "top_k"), 1),
    **dict.fromkeys(("resize_bilinear", "resize_nearest"), 1),
    **dict.fromkeys(("segment_sum", "segment_product", "segment_max", "segment_min"), 2),
    **dict.fromkeys(("dense", "conv", "depthwise_conv", "transposed_conv"), 2),
}


def _image(pair: Sequence[int]) -> list[int]:
    return [1, *pair, 1]


def _ignoring_attributes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs, **_: function(*inputs)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims=True: function(x, axes, keepdims=keepdims)


def _pool(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, window, strides, padding: function(x, _image(window), _image(strides), padding)


def _dense(x: Tensor, weights: Tensor, bias: Tensor, activation: str | None = None) -> Tensor:
    """Only a product of two matrices becomes FULLY_CONNECTED. Flattening is worth it while -1 can undo it."""
    rows = [-1 if size is None else size for size in x.shape[:-1]]
    if len(rows) > 1 and rows.count(-1) < 2:
        flat = _dense(tf.reshape(x, [-1, weights.shape[1]]), weights, bias, activation)
        return tf.reshape(flat, [*rows, weights.shape[0]])
    return _activated(tf.matmul(x, weights, transpose_b=True) + bias, activation)


def _activated(x: Tensor, activation: str | None) -> Tensor:
    return TF_OPS[activation](x) if activation else x


def _conv(x: Tensor, filters: Tensor, bias: Tensor, strides: Any, dilations: Any, padding: str) -> Tensor:
    filters = tf.transpose(filters, [1, 2, 3, 0])
    return (
        raw.Conv2D(input=x, filter=filters, strides=_image(strides), padding=padding, dilations=_image(dilations))
        + bias
    )


def _depthwise(x: Tensor, filters: Tensor, bias: Tensor, strides: Any, dilations: Any, padding: str) -> Tensor:
    filters = tf.reshape(filters, [*filters.shape[1:3], x.shape[3], filters.shape[3] // x.shape[3]])
    sliding = {"strides": _image(strides), "padding": padding, "dilations": _image(dilations)}
    return raw.DepthwiseConv2dNative(input=x, filter=filters, **sliding) + bias


def _transposed(
    x: Tensor, filters: Tensor, bias: Tensor, shape: Tensor, strides: Any, padding: str, size: Any
) -> Tensor:
    sliding = {"strides": _image(strides), "padding": padding}
    return (
        raw.Conv2DBackpropInput(
            input_sizes=shape, filter=tf.transpose(filters, [1, 2, 0, 3]), out_backprop=x, **sliding
        )
        + bias
    )


def _pad(x: Tensor, fill: Tensor, amounts: Tensor, **_: Any) -> Tensor:
    known = tf.get_static_value(fill)
    is_zero = known is not None and not any(known.tobytes())
    return raw.Pad(input=x, paddings=amounts) if is_zero else raw.PadV2(input=x, paddings=amounts, constant_values=fill)


def _bitcast(x: Tensor, hidden_shape: Tensor | None = None, *, dtype: Any) -> Tensor:
    if hidden_shape is None:
        return tf.bitcast(x, dtype)
    result = tf.bitcast(tf.reshape(x, hidden_shape), dtype)
    return tf.reshape(result, []) if len(x.shape) == 1 else result


def _reshape(x: Tensor, sizes: Tensor, shape: Sequence[Any]) -> Tensor:
    """Of a computed shape, the converter sees the static sizes only in a `Pack`. Some ops convert only if it does."""
    static = [isinstance(size, int) for size in shape]
    if any(static) and static.count(False) > 1:
        sizes = tf.stack([size if static[axis] else sizes[axis] for axis, size in enumerate(shape)])
    return tf.reshape(x, sizes)


def _slice(
    x: Tensor, begin: Tensor, end: Tensor, start: Any, stop: Any, step: Sequence[int], end_mask: int = 0
) -> Tensor:
    if all(isinstance(size, int) for size in (*x.shape, *start, *stop)) and set(step) == {1}:
        return tf.slice(x, begin, [last - first for first, last in zip(start, stop)])
    return tf.strided_slice(x, begin, end, step, end_mask=end_mask)


TF_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(tf.math, name) for name in ("abs", "sign", "floor", "ceil", "round", "square", "sqrt", "rsqrt")},
    **{name: getattr(tf.math, name) for name in ("exp", "log", "sin", "cos", "tanh", "pow", "atan2", "real", "imag")},
    **{
        name: getattr(tf.math, name)
        for name in ("add", "maximum", "minimum", "equal", "not_equal", "less", "less_equal")
    },
    **{name: getattr(tf.nn, name) for name in ("relu", "relu6", "elu", "leaky_relu", "gelu", "softmax", "log_softmax")},
    "neg": tf.negative,
    "logistic": tf.sigmoid,
    "hard_swish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "sub": tf.subtract,
    "mul": tf.multiply,
    "div": lambda x, y: (raw.RealDiv if x.dtype.is_floating else raw.Div)(x=x, y=y),
    "floor_div": lambda x, y: raw.FloorDiv(x=x, y=y),
    "floor_mod": tf.math.floormod,
    "not": tf.logical_not,
    "and": tf.logical_and,
    "or": tf.logical_or,
    "xor": tf.bitwise.bitwise_xor,
    "shift_right": tf.bitwise.right_shift,
    "select": lambda condition, yes, no: raw.SelectV2(condition=condition, t=yes, e=no),
    "cast": lambda x, dtype: raw.Cast(x=x, DstT=dtype),
    "bitcast": _bitcast,
    "shape": lambda x: raw.Shape(input=x),
    "iota": lambda limit, size: tf.range(0, limit),
    "reshape": _reshape,
    "broadcast": _ignoring_attributes(tf.broadcast_to),
    "tile": _ignoring_attributes(tf.tile),
    # The converter breaks a loop by moving a transpose in it. It moves none past this op, which it later drops.
    "transpose": lambda x, order: tf.transpose(tf.stop_gradient(x), order),
    "reverse": lambda x, axis: tf.reverse(x, [axis]),
    "slice": _slice,
    # The only TF op that the converter turns into DYNAMIC_UPDATE_SLICE.
    "update_slice": gen_xla_ops.xla_dynamic_update_slice,
    "concatenate": lambda *parts, axis: tf.concat(parts, axis),
    "pad": _pad,
    "gather": lambda x, index, axis: raw.GatherV2(params=x, indices=index, axis=axis),
    "sum": _reduction(tf.reduce_sum),
    "product": _reduction(tf.reduce_prod),
    "max": _reduction(tf.reduce_max),
    "min": _reduction(tf.reduce_min),
    "any": _reduction(tf.reduce_any),
    "all": _reduction(tf.reduce_all),
    "mean": _reduction(tf.reduce_mean),
    "argmax": lambda x, axis: tf.argmax(x, axis, tf.int32),
    "argmin": lambda x, axis: tf.argmin(x, axis, tf.int32),
    "cumsum": lambda x, axis, reverse: tf.cumsum(x, axis, reverse=reverse),
    "segment_sum": lambda rows, segments, shape, count: tf.scatter_nd(segments, rows, shape),
    "segment_product": _ignoring_attributes(tf.math.unsorted_segment_prod),
    "segment_max": _ignoring_attributes(tf.math.unsorted_segment_max),
    "segment_min": _ignoring_attributes(tf.math.unsorted_segment_min),
    "top_k": lambda x, count, k: tf.math.top_k(x, count).indices,
    "matmul": lambda x, y, transpose_x=False, transpose_y=False: raw.BatchMatMulV2(
        x=x, y=y, adj_x=transpose_x, adj_y=transpose_y
    ),
    "dense": _dense,
    "conv": _conv,
    "depthwise_conv": _depthwise,
    "transposed_conv": _transposed,
    "max_pool": _pool(tf.nn.max_pool2d),
    "average_pool": _pool(tf.nn.avg_pool2d),
    "resize_bilinear": lambda x, sizes, size: raw.ResizeBilinear(images=x, size=sizes, half_pixel_centers=True),
    "resize_nearest": lambda x, sizes, size: raw.ResizeNearestNeighbor(images=x, size=sizes, half_pixel_centers=True),
    "depth_to_space": lambda x, block: tf.nn.depth_to_space(x, block),
}


def build(node: Value, inputs: Sequence[Tensor]) -> Tensor:
    attrs = dict(node.attrs)
    activation = None if node.op == "dense" else attrs.pop("activation", None)
    return _activated(TF_OPS[node.op](*inputs, **attrs), activation)
