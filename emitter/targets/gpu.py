"""LiteRT's GPU delegate: what it takes, and how the ops that it lacks are written in those.

The facts are those of delegates/gpu/common/model_builder.cc and tools/versioning/gpu_compatibility.cc. They include
what the delegate accepts and then fails on or ignores, such as a matrix product's flags for transposition.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import F32, Rules, Value, b, constant, dims, ops, rule
from jax2tflite.emitter.passes import OPTIMIZED, Pass
from jax2tflite.emitter.passes.fuse.products import dense, is_weights
from jax2tflite.emitter.passes.legalize import ranks
from jax2tflite.emitter.runtimes import Runtime
from jax2tflite.emitter.targets import Misfits, Target
from jax2tflite.emitter.tflite import ModelFile, Operator, is_quantized, operators, shape_of, type_of
from jax2tflite.schemas import Limits, Report

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_SELECTS = ("SELECT", "SELECT_V2")
_ANY = 99

NEWEST_VERSIONS: dict[str, int] = {
    **dict.fromkeys(("ABS", "COS", "ELU", "EXP", "FLOOR", "GELU", "LOG", "LOGISTIC", "NEG", "RSQRT", "SIGN"), 2),
    **dict.fromkeys(("SIN", "SQRT", "SQUARE", "TANH", "ADD", "ADD_N", "DIV", "FLOOR_DIV", "FLOOR_MOD", "POW"), 2),
    **dict.fromkeys(("SUB", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "LOGICAL_AND", *COMPARISONS), 2),
    **dict.fromkeys(("RELU", "RELU6", "RELU_0_TO_1", "LEAKY_RELU", "SOFTMAX", "AVERAGE_POOL_2D", "MAX_POOL_2D"), 2),
    **dict.fromkeys(("CONCATENATION", "PAD", "PADV2", "MIRROR_PAD", "SLICE", "SPACE_TO_DEPTH", "QUANTIZE"), 2),
    **dict.fromkeys(("CUMSUM", "GATHER", "ONE_HOT", "PRELU", "RESHAPE", *_SELECTS), 1),
    **dict.fromkeys(("MUL", "DEQUANTIZE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE_CONV"), 3),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE"), 4),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), 6),
    "FULLY_CONNECTED": 9,
    **dict.fromkeys(("BATCH_MATMUL", "CAST", "DEPTH_TO_SPACE", "HARD_SWISH", "PACK", "RELU_N1_TO_1", "TILE"), _ANY),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), _ANY),
}
"""The delegate's ops, and the newest version of each that it takes."""

LEAST_RANKS = {"SLICE": 3, "STRIDED_SLICE": 3, "PAD": 3, "PADV2": 3, "TRANSPOSE": 2, "SOFTMAX": 2}
MOST_AXES = 4

_TAKE_SIZES = ("RESHAPE", "SLICE", "STRIDED_SLICE", "PAD", "PADV2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_CASTS = {("bool", "float32"), ("float32", "bool"), ("int32", "float32"), ("float32", "int32")}


def _misfits(model: ModelFile) -> Misfits:
    """Each operator that the delegate would leave to the CPU, and why."""
    checker = _Checker(model)
    for op in operators(model):
        if not checker.is_constant(op.outputs[0]) and (reason := next(checker.reasons(op), None)):
            yield op, reason


class _Checker:
    def __init__(self, model: ModelFile) -> None:
        self.readers: dict[Any, list[Operator]] = defaultdict(list)
        self.halves = set()
        for op in operators(model):
            for x in op.inputs:
                self.readers[x].append(op)
            if op.name == "DEQUANTIZE" and type_of(op.inputs[0]) == "float16" and op.inputs[0].buffer:
                self.halves.add(op.outputs[0])

    def is_constant(self, tensor: Any) -> bool:
        """The delegate reads float16 weights through their DEQUANTIZE."""
        return bool(tensor.buffer) or tensor in self.halves

    def reasons(self, op: Operator) -> Iterator[str]:
        if op.name not in NEWEST_VERSIONS:
            yield "The GPU delegate has no such op."
            return
        computed = [x for x in (*op.inputs, *op.outputs) if not self.is_constant(x)]
        if (rank := max(len(shape_of(x)) for x in (*op.inputs, *op.outputs))) > MOST_AXES:
            yield f"The GPU delegate takes up to {MOST_AXES} axes, and this has {rank}."
        if op.name in _TAKE_SIZES and not all(map(self.is_constant, op.inputs[1:])):
            yield "The GPU delegate needs constant sizes here. Pin symbolic dimensions with `dims`."
        for x in computed:
            if type_of(x) != "float32" and not (is_quantized(x) and type_of(x) == "int8") and not _is_special(op, x):
                yield f"The GPU delegate does not compute this on {type_of(x)}."
        if op.version > NEWEST_VERSIONS[op.name]:
            yield f"The GPU delegate takes this op up to version {NEWEST_VERSIONS[op.name]}, not {op.version}."
        least = LEAST_RANKS.get(op.name, 1)
        if any(len(shape_of(x)) < least for x in computed):
            yield f"The GPU delegate needs at least {least} axes here." if least > 1 else _SCALAR
        yield from self._reasons_of_its_own(op)

    def _reasons_of_its_own(self, op: Operator) -> Iterator[str]:
        first, last = op.inputs[0], op.inputs[-1]
        if op.name in COMPARISONS:
            readers = [(each.name, type_of(each.outputs[0])) for each in self.readers[op.outputs[0]]]
            if readers not in ([(name, "float32")] for name in ("CAST", *_SELECTS)):
                yield "The GPU delegate takes a comparison only if one cast to float or one choice reads it."
        elif op.name in _SELECTS:
            shape, choices = shape_of(op.outputs[0]), op.inputs[1:]
            if any(shape_of(x) not in ((), (1,), shape) for x in choices):
                yield "The GPU delegate does not broadcast the two choices."
            if len(shape) == 2 and not all(map(self.is_constant, choices)):
                yield "The GPU delegate does not choose between matrices."
        elif op.name == "CAST" and (type_of(first), type_of(op.outputs[0])) not in _CASTS:
            yield f"The GPU delegate does not cast {type_of(first)} to {type_of(op.outputs[0])}."
        elif op.name == "GATHER" and (self.is_constant(first) or len(shape_of(last)) != 1):
            yield "The GPU delegate gathers only from a computed tensor, by a vector of indices."
        elif op.name == "BATCH_MATMUL":
            yield from self._product_reasons(op)

    def _product_reasons(self, op: Operator) -> Iterator[str]:
        x, y = op.inputs
        if op.options.adjX or op.options.adjY:
            yield "The GPU delegate ignores that an operand is transposed."
        if self.is_constant(x) or (self.is_constant(y) and len(shape_of(y)) != 2):
            yield "The GPU delegate takes a constant only as a matrix on the right."
        if not self.is_constant(y) and shape_of(x)[:-2] != shape_of(y)[:-2]:
            yield "The GPU delegate does not broadcast batch axes."


_SCALAR = "The GPU delegate has no scalar tensors. Give such an input or result the shape (1,)."


def _is_special(op: Operator, tensor: Any) -> bool:
    """Whether this is one of the few places where the delegate takes booleans or integers."""
    if type_of(tensor) == "bool":
        is_condition = op.name in _SELECTS and tensor is op.inputs[0]
        is_answer = op.name in COMPARISONS and tensor is op.outputs[0]
        return is_condition or is_answer or op.name in ("CAST", "LOGICAL_AND")
    is_index = op.name in ("GATHER", "ONE_HOT") and tensor in op.inputs
    return type_of(tensor) == "int32" and (is_index or op.name == "CAST")


@rule
def _ceil(node: ops.Ceil) -> Value:
    return -b.floor(-node.x)


@rule
def _flat_indices(node: ops.Gather) -> Value:
    return b.reshape(node.replace(index=b.reshape(node.index, (node.index.size,))), node.shape)


@rule
def _log_softmax(node: ops.LogSoftmax) -> Value:
    shifted = node.x - b.reduce(ops.Max, node.x, [-1], keepdims=True)
    return shifted - b.log(b.reduce(ops.Sum, b.exp(shifted), [-1], keepdims=True))


@rule
def _plain_product(node: ops.MatrixProduct) -> Value:
    x, y = node.x, b.swap_last(node.y) if isinstance(node, ops.MatmulTransposed) else node.y
    if is_weights(x):
        return b.swap_last(dense(b.swap_last(y), x))
    if is_weights(y):
        return dense(x, b.swap_last(y))
    return ops.Matmul(*(b.broadcast_to(each, node.shape[:-2] + each.shape[-2:]) for each in (x, y)))


@rule
def _reverse(node: ops.Reverse) -> Value | None:
    length = node.shape[node.axis]
    return None if dims.is_symbolic(length) else b.gather(node.x, b.vector(range(length)[::-1]), node.axis)


@rule
def _whole_choices(node: ops.Select) -> Value:
    return node.on([node.condition, *(b.broadcast_to(x, node.shape) if x.rank else x for x in (node.yes, node.no))])


@rule
def _activation_apart(node: ops.TransposedConv) -> Value | None:
    """Not as a RELU, which could be fused again."""
    if not node.activation:
        return None
    plain = node.replace(activation=None)
    return b.maximum(plain, 0) if node.activation is ops.Relu else b.clip(plain, 0, 6)


@rule
def _with_more_axes(node: ops.Slice | ops.Pad | ops.Softmax) -> Value | None:
    """It slices, pads and chooses only in images."""
    least = 2 if isinstance(node, ops.Softmax) else 3
    if node.dtype != F32 or not 0 < node.rank < least:
        return None
    added = least - node.rank
    idle = {name: (int(name in ("stop", "step")),) * added + each for name, each in node.attributes.items()}
    return b.reshape(node.replace(x=b.with_rank(node.x, least), **idle), node.shape)


@rule
def _choice_in_an_image(node: ops.Select) -> Value | None:
    if node.dtype != F32 or not 0 < node.rank <= MOST_AXES:
        return None
    return b.reshape(node.on(_as_image(x) if x.rank else x for x in node.inputs), node.shape)


def _as_image(x: Value) -> Value:
    """A comparison is reshaped through its operands, since the delegate cannot reshape booleans."""
    shape, inner = (1,) * (MOST_AXES - x.rank) + x.shape, x.x if isinstance(x, ops.Reshape) else x
    if isinstance(inner, ops.Comparison):
        x = inner.on(b.reshape(b.broadcast_to(y, inner.shape), shape) if y.rank else y for y in inner.inputs)
    return b.reshape(x, shape)


@rule
def _broadcast(node: ops.Broadcast) -> Value | None:
    """A product with ones, an axis at a time, so that the constants stay small."""
    if node.dtype != F32 or not dims.is_static(node.shape):
        return None
    if node.x.is_constant:  # the delegate takes no op on constants alone
        return constant(node.data)
    x = b.reshape(node.x, node.compact)
    for axis, times in enumerate(node.repeats):
        x = x * constant(np.ones(dims.replaced((1,) * x.rank, axis, times), F32)) if times != 1 else x
    return x


def _runtimes(model: ModelFile, path: Path, limits: Limits, report: Report) -> list[Runtime]:
    report.notes.append("The model was held to the GPU delegate's list of ops, and run on the CPU only.")
    return []


_MISSING = (_ceil, _flat_indices, _log_softmax, _plain_product, _reverse, _whole_choices, _activation_apart)

TARGET = Target(
    "The GPU delegate",
    fitting=[
        Pass("write out what the gpu lacks", OPTIMIZED, Rules(*_MISSING, once=True)),
        Pass("limit ranks", OPTIMIZED, partial(ranks.limit_all_ranks, most=MOST_AXES)),
        Pass("make images", OPTIMIZED, Rules(_with_more_axes, _choice_in_an_image, once=True)),
        Pass("broadcast by products", OPTIMIZED, Rules(_broadcast, once=True)),
        Pass("limit the ranks of those", OPTIMIZED, ranks.limit_ranks),
    ],
    kernels=dict.fromkeys(NEWEST_VERSIONS),
    misfits=_misfits,
    way_out="Write that line another way, or pass cpu_fallback=true to run it on the CPU.",
    transposes_operands=False,
    widens_weights=False,
    runtimes=_runtimes,
)
