"""The plain TF ops for each kernel, chosen so that the converter makes that one builtin of them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from jax2tflite.emitter.ir import DType, Shape, Value, dims, ops
from jax2tflite.emitter.tflite import kernel_for

Tensor = Any
raw = tf.raw_ops


class Raw(Value):
    """`tf.raw_ops.<tf_op>`, for the formats that are no .tflite. No rewrite sees into it."""

    operands: tuple[Value, ...]
    keywords: tuple[str, ...]
    """Of the operands."""
    tf_op: str
    settings: tuple[tuple[str, Any], ...]
    shape: Shape
    dtype: DType


def is_parameter(node: Value, position: int) -> bool:
    """Whether the converter must see this input's value, if it is a constant: a size, a pad's fill or a bias."""
    if isinstance(node, ops.Pad | ops.Layer):
        return position >= (1 if isinstance(node, ops.Pad) else 2)
    return isinstance(node, ops.Sized) and position >= len(node.inputs) - len(node.size_operands)


def _image(pair: Sequence[int]) -> list[int]:
    return [1, *pair, 1]


def sliding(node: Any) -> dict[str, Any]:
    """The keywords of a TF convolution."""
    dilations = node.dilations if isinstance(node, ops.Windowed) else (1, 1)
    return {"strides": (1, *node.strides, 1), "padding": node.padding, "dilations": (1, *dilations, 1)}


def _plain(function: Callable[..., Tensor], *attributes: str) -> Callable[..., Tensor]:
    """A builder that passes `function` the inputs, and then these attributes of the node."""
    return lambda node, *inputs: function(*inputs, *(getattr(node, name) for name in attributes))


def _pool(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda node, x: function(x, _image(node.window), _image(node.strides), node.padding)


def _dense(node: ops.Dense, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Only a product of two matrices becomes FULLY_CONNECTED. Flattening is worth it while -1 can undo it."""
    rows = [-1 if size is None else size for size in x.shape[:-1]]
    if len(rows) > 1 and rows.count(-1) < 2:
        flat = _dense(node, tf.reshape(x, [-1, weights.shape[1]]), weights, bias)
        return tf.reshape(flat, [*rows, weights.shape[0]])
    return _activated(node, tf.matmul(x, weights, transpose_b=True) + bias)


def _activated(node: Value, x: Tensor) -> Tensor:
    activation = getattr(node, "activation", None)
    return getattr(tf.nn, activation.name)(x) if activation else x


def _depthwise(node: Value, x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    filters = tf.reshape(filters, [*filters.shape[1:3], x.shape[3], filters.shape[3] // x.shape[3]])
    return raw.DepthwiseConv2dNative(input=x, filter=filters, **sliding(node)) + bias


def _transposed(node: Value, x: Tensor, filters: Tensor, bias: Tensor, shape: Tensor) -> Tensor:
    filters = tf.transpose(filters, [1, 2, 0, 3])
    return raw.Conv2DBackpropInput(input_sizes=shape, filter=filters, out_backprop=x, **sliding(node)) + bias


def _bitcast(node: Value, x: Tensor, hidden_shape: Tensor | None = None) -> Tensor:
    if hidden_shape is None:
        return tf.bitcast(x, node.dtype)
    result = tf.bitcast(tf.reshape(x, hidden_shape), node.dtype)
    return tf.reshape(result, []) if len(x.shape) == 1 else result


def _reshape(node: Value, x: Tensor, sizes: Tensor) -> Tensor:
    """Of a computed shape, the converter sees the static sizes only in a `Pack`. Some ops convert only if it does."""
    static = [isinstance(size, int) for size in node.shape]
    if any(static) and static.count(False) > 1:
        sizes = tf.stack([size if static[axis] else sizes[axis] for axis, size in enumerate(node.shape)])
    return tf.reshape(x, sizes)


def _atan2(node: Value, y: Tensor, x: Tensor) -> Tensor:
    """The converter fails if it knows more sizes of one operand than of the other. Of two vectors it knows none."""
    if node.rank < 2 or dims.is_static(node.shape):
        return tf.atan2(y, x)
    return tf.reshape(tf.atan2(tf.reshape(y, [-1]), tf.reshape(x, [-1])), raw.Shape(input=y))


_NAMESAKES = (
    *("abs", "sign", "floor", "ceil", "round", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "pow"),
    *("real", "imag", "add", "maximum", "minimum", "equal", "not_equal", "less", "less_equal"),
    *("logical_not", "logical_and", "logical_or", "unsorted_segment_prod", "unsorted_segment_max"),
    "unsorted_segment_min",
)

TF_OPS: dict[str, Callable[..., Tensor]] = {
    **{name.upper(): _plain(getattr(tf.math, name)) for name in _NAMESAKES},
    **{name.upper(): _plain(getattr(tf.nn, name)) for name in ("relu", "relu6", "elu", "softmax", "log_softmax")},
    "NEG": _plain(tf.negative),
    "LOGISTIC": _plain(tf.sigmoid),
    "LEAKY_RELU": _plain(tf.nn.leaky_relu, "alpha"),
    "GELU": _plain(tf.nn.gelu, "approximate"),
    "HARD_SWISH": lambda _, x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "ATAN2": _atan2,
    "SUB": _plain(tf.subtract),
    "MUL": _plain(tf.multiply),
    "DIV": lambda _, x, y: (raw.RealDiv if x.dtype.is_floating else raw.Div)(x=x, y=y),
    "FLOOR_DIV": lambda _, x, y: raw.FloorDiv(x=x, y=y),
    "FLOOR_MOD": _plain(tf.math.floormod),
    "BITWISE_XOR": _plain(tf.bitwise.bitwise_xor),
    "RIGHT_SHIFT": _plain(tf.bitwise.right_shift),
    "SELECT_V2": lambda _, condition, yes, no: raw.SelectV2(condition=condition, t=yes, e=no),
    "CAST": lambda node, x: raw.Cast(x=x, DstT=node.dtype),
    "BITCAST": _bitcast,
    "SHAPE": lambda _, x: raw.Shape(input=x),
    "RANGE": lambda _, limit: tf.range(0, limit),
    "RESHAPE": _reshape,
    "BROADCAST_TO": _plain(tf.broadcast_to),
    "TILE": _plain(tf.tile),
    # The converter breaks a loop by moving a transpose in it. It moves none past this op, which it later drops.
    "TRANSPOSE": lambda node, x: tf.transpose(tf.stop_gradient(x), node.order),
    "REVERSE_V2": lambda node, x: tf.reverse(x, [node.axis]),
    "SLICE": lambda node, x, begin, _: tf.slice(x, begin, list(node.shape)),
    "STRIDED_SLICE": lambda node, x, begin, end: tf.strided_slice(x, begin, end, node.step, end_mask=node.end_mask),
    # The only TF op that the converter makes this of.
    "DYNAMIC_UPDATE_SLICE": _plain(gen_xla_ops.xla_dynamic_update_slice),
    "CONCATENATION": lambda node, *parts: tf.concat(parts, node.axis),
    "PAD": lambda _, x, fill, amounts: raw.Pad(input=x, paddings=amounts),
    "PADV2": lambda _, x, fill, amounts: raw.PadV2(input=x, paddings=amounts, constant_values=fill),
    "GATHER": lambda node, x, index: raw.GatherV2(params=x, indices=index, axis=node.axis),
    "SUM": _plain(tf.reduce_sum, "axes", "keepdims"),
    "MEAN": _plain(tf.reduce_mean, "axes", "keepdims"),
    **{
        name.upper(): _plain(getattr(tf, name), "axes", "keepdims")
        for name in ("reduce_prod", "reduce_max", "reduce_min", "reduce_any", "reduce_all")
    },
    "ARG_MAX": lambda node, x: tf.argmax(x, node.axis, tf.int32),
    "ARG_MIN": lambda node, x: tf.argmin(x, node.axis, tf.int32),
    "CUMSUM": lambda node, x: tf.cumsum(x, node.axis, reverse=node.reverse),
    "SCATTER_ND": lambda _, rows, segments, shape: tf.scatter_nd(segments, rows, shape),
    "TOPK_V2": lambda _, x, count: tf.math.top_k(x, count).indices,
    "BATCH_MATMUL": lambda node, x, y: raw.BatchMatMulV2(x=x, y=y, adj_y=isinstance(node, ops.MatmulTransposed)),
    "FULLY_CONNECTED": _dense,
    "CONV_2D": lambda node, x, w, bias: (
        raw.Conv2D(input=x, filter=tf.transpose(w, [1, 2, 3, 0]), **sliding(node)) + bias
    ),
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "MAX_POOL_2D": _pool(tf.nn.max_pool2d),
    "AVERAGE_POOL_2D": _pool(tf.nn.avg_pool2d),
    "RESIZE_BILINEAR": lambda _, x, size: raw.ResizeBilinear(images=x, size=size, half_pixel_centers=True),
    "RESIZE_NEAREST_NEIGHBOR": lambda _, x, size: raw.ResizeNearestNeighbor(
        images=x, size=size, half_pixel_centers=True
    ),
    "DEPTH_TO_SPACE": _plain(tf.nn.depth_to_space, "block"),
}
"""Each takes the value, and a tensor for each of its inputs."""


def build(node: Value, inputs: Sequence[Tensor]) -> Tensor:
    if isinstance(node, Raw):
        return getattr(raw, node.tf_op)(**dict(zip(node.keywords, inputs)), **dict(node.settings))
    kernel = kernel_for(node)
    assert kernel, node
    result = TF_OPS[kernel.name](node, *inputs)
    return result if isinstance(node, ops.Dense) else _activated(node, result)
