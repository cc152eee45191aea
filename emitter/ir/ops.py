"""The ops of the graph: each one's type rule and, where it can be folded, its meaning in NumPy.

Here every op takes any type and rank, and NaN propagates. The passes narrow that to what TFLite's kernels do.
The caller guarantees what is marked "requires". Ops that take sizes accept the same as trailing tensors, which
`passes.sizes` adds for the kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import dims, dtypes
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import BOOL, C64, C128, F32, I32, DType
from jax2tflite.emitter.ir.graph import OPS, Array, Op, Value

Type = tuple[Shape, DType]


def _computable(x: Array) -> Array:
    """NumPy has few functions on the types of ml_dtypes."""
    if dtypes.is_narrow_float(x.dtype):
        return x.astype(F32)
    return x.astype(I32) if dtypes.bits(x.dtype) < 8 else x


def _elementwise(name: str, function: Callable[..., Any], result: Callable[[DType], DType] | None = None) -> None:
    def infer(*inputs: Value, **attrs: Any) -> Type:
        if len({x.dtype for x in inputs[name == "select" :]}) > 1:
            raise TypeError(f"{name} of {inputs}")
        dtype = attrs.get("dtype", inputs[-1].dtype)
        return dims.broadcast(*(x.shape for x in inputs)), result(dtype) if result else dtype

    def evaluate(*arrays: Array, activation: str | None = None, **attrs: Any) -> Any:
        return ACTIVATIONS[activation](function(*map(_computable, arrays), **attrs))

    OPS[name] = Op(infer, evaluate, elementwise=True)


def _divide(x: Array, y: Array) -> Array:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _cast(x: Array, dtype: DType) -> Array:
    """From float to integer it truncates and saturates, and NaN gives 0."""
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if x.dtype.kind != "f" or not dtypes.is_integer(dtype):
        return x.astype(dtype)
    low, high = dtypes.limits(dtype)
    x = np.nan_to_num(x.astype(np.float64))
    wide = np.dtype(np.uint64 if low == 0 else np.int64)
    return np.where(x >= high, wide.type(high), np.maximum(x, low).astype(wide)).astype(dtype)


def _gelu(x: Array, approximate: bool) -> Array:
    x = x.astype(np.float64)
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
}
"""What a kernel can apply to its own result, as its `activation`."""

_SAME_TYPE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "neg": np.negative,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": _gelu,
    "relu": ACTIVATIONS["relu"],
    "relu6": ACTIVATIONS["relu6"],
    "leaky_relu": lambda x, alpha: np.where(x < 0, x * alpha, x),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    # On integers these three require a divisor that is not 0, nor -1 under the least integer. `div` truncates.
    "div": _divide,
    "floor_div": np.floor_divide,
    "floor_mod": np.mod,
    "pow": np.power,
    "atan2": np.arctan2,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    # Shifts require an amount below the type's width. `shift_right` fills with the sign if the type has one.
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "shift_right_unsigned": lambda x, by: x.view(f"u{x.itemsize}") >> by.astype(f"u{x.itemsize}"),
    "select": np.where,
    "cast": _cast,
}
for _name, _function in _SAME_TYPE.items():
    _elementwise(_name, _function)
for _name in ("equal", "not_equal", "less", "less_equal"):
    _elementwise(_name, getattr(np, _name), lambda _: BOOL)
_elementwise("real", np.real, dtypes.part)
_elementwise("imag", np.imag, dtypes.part)
_elementwise(
    "complex",
    lambda real, imag: np.stack(np.broadcast_arrays(real, imag), -1).view(f"c{2 * real.itemsize}")[..., 0],
    lambda part: C64 if part == F32 else C128,
)


def _bitcast_type(x: Value, dtype: DType) -> Type:
    """A narrower type adds a last axis, and a wider one takes it away."""
    before, after = dtypes.bits(x.dtype), dtypes.bits(dtype)
    return x.shape if before == after else (*x.shape, before // after) if before > after else x.shape[:-1], dtype


def _bitcast(x: Array, dtype: DType) -> Array:
    if x.itemsize == dtype.itemsize:
        return x.view(dtype)
    x = x.copy()
    return x[..., None].view(dtype) if x.itemsize > dtype.itemsize else x.view(dtype)[..., 0]


def _slice_type(x: Value, *_: Value, start: Shape, stop: Shape, step: tuple[int, ...], end_mask: int = 0) -> Type:
    return tuple(dims.ceil_div(b - a, stride) for a, b, stride in zip(start, stop, step)), x.dtype


def _update_slice(x: Array, update: Array, start: Array) -> Array:
    result = x.copy()
    start = np.clip(start, 0, np.subtract(x.shape, update.shape))
    result[tuple(slice(a, a + size) for a, size in zip(start, update.shape))] = update
    return result


def _pad(x: Array, fill: Array, low: Shape, high: Shape) -> Array:
    return _update_slice(np.full(np.add(x.shape, low) + high, fill, x.dtype), x, np.array(low))


def _unchanged(x: Value, *_: Value, **__: Any) -> Type:
    return x.shape, x.dtype


def _reshaped(x: Value, *_: Value, shape: Shape) -> Type:
    return shape, x.dtype


OPS.update(
    sizes=Op(lambda sizes, shape, dtype: (shape, dtype)),
    shape=Op(lambda x: ((x.rank,), I32)),
    iota=Op(lambda *_, size: ((size,), I32), lambda size: np.arange(size)),
    bitcast=Op(_bitcast_type, _bitcast),
    reshape=Op(_reshaped, lambda x, *_, shape: x.reshape(shape)),
    # The operand is a scalar, or has the result's rank.
    broadcast=Op(_reshaped, lambda x, *_, shape: np.broadcast_to(x, shape)),
    # A broadcast of an operand that has the result's rank, by another kernel.
    tile=Op(_reshaped),
    transpose=Op(
        lambda x, order: (tuple(x.shape[axis] for axis in order), x.dtype), lambda x, order: x.transpose(order)
    ),
    reverse=Op(_unchanged, lambda x, axis: np.flip(x, axis)),
    slice=Op(_slice_type, lambda x, *_, start, stop, step: x[tuple(map(slice, start, stop, step))]),
    # Clamps `start`, a vector, so that the update fits.
    update_slice=Op(_unchanged, _update_slice),
    concatenate=Op(
        lambda *xs, axis: (dims.replaced(xs[0].shape, axis, sum(x.shape[axis] for x in xs)), xs[0].dtype),
        lambda *xs, axis: np.concatenate(xs, axis),
    ),
    pad=Op(
        lambda x, *_, low, high: (tuple(a + size + b for a, size, b in zip(low, x.shape, high)), x.dtype),
        lambda x, fill, *_, low, high: _pad(x, fill, low, high),
    ),
    # Requires indices in range.
    gather=Op(
        lambda x, index, axis: (dims.replaced(x.shape, axis, *index.shape), x.dtype),
        lambda x, index, axis: np.take(x, index, axis),
    ),
)

REDUCTIONS = {"sum": "add", "product": "mul", "max": "maximum", "min": "minimum", "any": "or", "all": "and"}
"""Each reduction, and the op that it repeats. Reduced axes stay, with size 1, until the passes that fit kernels."""


def identity(op: str, dtype: DType) -> Any:
    """The number that the binary `op` leaves its other operand unchanged with."""
    if op in ("maximum", "minimum"):
        return dtypes.limits(dtype)[op == "minimum"]
    return {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": np.array(-1).astype(dtype).item()}[op]


def _reduction(function: Callable[..., Any]) -> Op:
    def infer(x: Value, axes: tuple[int, ...], keepdims: bool = True) -> Type:
        sizes = (1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)
        return tuple(sizes), x.dtype

    return Op(infer, lambda x, axes, keepdims=True: function(_computable(x), axes, keepdims=keepdims))


def _segments(function: np.ufunc) -> Op:
    """Row i of the result combines the rows whose segment is i. Requires segments in range.

    A row that nothing falls in is 0 for a sum and 1 for a product, and is otherwise unspecified.
    """

    def evaluate(rows: Array, segments: Array, *_: Array, count: int) -> Array:
        rows = _computable(rows)
        result = np.full((count, *rows.shape[1:]), function.identity or 0, rows.dtype)
        if function.identity is None:
            result[segments] = rows
        function.at(result, segments, rows)
        return result

    return Op(lambda rows, *_, count: ((count, *rows.shape[1:]), rows.dtype), evaluate)


def _position(function: Callable[..., Any]) -> Op:
    """The index of the first extreme, or of the first NaN. The axis goes."""
    return Op(lambda x, axis: (dims.replaced(x.shape, axis), I32), lambda x, axis: function(_computable(x), axis))


def _top_k(x: Array, *_: Array, k: int) -> Array:
    ascending = np.argsort(np.flip(_computable(x), -1), kind="stable")
    return (x.shape[-1] - 1 - np.flip(ascending, -1))[..., :k]


def _matmul_type(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Type:
    batch = dims.broadcast(x.shape[:-2], y.shape[:-2])
    return (*batch, x.shape[-1 if transpose_x else -2], y.shape[-2 if transpose_y else -1]), x.dtype


def _matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    return _computable(x.mT if transpose_x else x) @ _computable(y.mT if transpose_y else y)


OPS.update(
    sum=_reduction(np.sum),
    product=_reduction(np.prod),
    max=_reduction(np.max),
    min=_reduction(np.min),
    any=_reduction(np.any),
    all=_reduction(np.all),
    mean=_reduction(np.mean),
    argmax=_position(np.argmax),
    argmin=_position(np.argmin),
    cumsum=Op(
        _unchanged,
        lambda x, axis, reverse: (
            np.flip(np.cumsum(np.flip(_computable(x), axis), axis), axis)
            if reverse
            else np.cumsum(_computable(x), axis)
        ),
    ),
    segment_sum=_segments(np.add),
    segment_product=_segments(np.multiply),
    segment_max=_segments(np.maximum),
    segment_min=_segments(np.minimum),
    # The indices of the k largest along the last axis, earlier ones first among equals. Requires no NaN.
    top_k=Op(lambda x, *_, k: ((*x.shape[:-1], k), I32), _top_k),
    # Along the last axis.
    softmax=Op(_unchanged),
    log_softmax=Op(_unchanged),
    # Both operands have one rank, and their batch axes broadcast.
    matmul=Op(_matmul_type, _matmul),
    # x @ weights.T + bias, for constant weights.
    dense=Op(lambda x, weights, bias, **_: ((*x.shape[:-1], weights.shape[0]), x.dtype)),
)


def windows_in(size: Dim, window: Dim, stride: int, dilation: int = 1, padding: str = "VALID") -> Dim:
    """How many windows fit along an axis. Requires that one does."""
    return dims.ceil_div(size, stride) if padding == "SAME" else (size - (window - 1) * dilation - 1) // stride + 1


def _windowed_type(
    x: Value, window: Shape, channels: Dim, strides: Shape, padding: str, dilations: Shape = (1, 1), **_: Any
) -> Type:
    sizes = (windows_in(*each, padding) for each in zip(x.shape[1:3], window, strides, dilations))
    return (x.shape[0], *sizes, channels), x.dtype


def _pool_type(x: Value, window: Shape, **attrs: Any) -> Type:
    return _windowed_type(x, window, x.shape[3], **attrs)


def _resized_type(x: Value, *_: Value, size: Shape, **__: Any) -> Type:
    return (x.shape[0], *size, x.shape[3]), x.dtype


# Images are [batch, height, width, channels], and filters [out, height, width, in].
OPS.update(
    conv=Op(lambda x, w, bias, **attrs: _windowed_type(x, w.shape[1:3], w.shape[0], **attrs)),
    # The filter is [1, height, width, out].
    depthwise_conv=Op(lambda x, w, bias, **attrs: _windowed_type(x, w.shape[1:3], w.shape[3], **attrs)),
    transposed_conv=Op(lambda x, w, *_, size, **__: ((x.shape[0], *size, w.shape[0]), x.dtype)),
    max_pool=Op(_pool_type),
    # With SAME padding, an average counts only the elements inside the image.
    average_pool=Op(_pool_type),
    # Stands for one of the next two, with any rank and layout, until `passes.resizing` has settled which axes change.
    resize=Op(lambda x, shape, method: (shape, x.dtype)),
    # Both sample at the centres of pixels.
    resize_bilinear=Op(_resized_type),
    resize_nearest=Op(_resized_type),
    depth_to_space=Op(
        lambda x, block: ((x.shape[0], x.shape[1] * block, x.shape[2] * block, x.shape[3] // block**2), x.dtype)
    ),
)


def _result_type(node: Value, index: int) -> Type:
    return _unchanged(node.inputs[index + (node.op == "if")])


# See `control` for the inputs of these. They have no value of their own: `result` picks each of theirs.
OPS.update({"while": Op(lambda *_: ((), BOOL)), "if": Op(lambda *_: ((), BOOL)), "result": Op(_result_type)})

MOVEMENT = {"reshape": 1, "broadcast": 1, "transpose": 1, "reverse": 1, "slice": 1, "gather": 1}
MOVEMENT |= {"update_slice": 2, "pad": 2, "concatenate": 1 << 30}
"""Ops that only move elements, and how many of their first inputs hold those."""
