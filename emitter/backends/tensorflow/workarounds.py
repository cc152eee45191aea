"""Passes that keep the TFLite converter's own optimizer from undoing ours."""

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import Analysis, Rules, Value, b, dims, ops, rule
from jax2tflite.emitter.ir.dtypes import CARRIERS, F32
from jax2tflite.emitter.passes import OPTIMIZED, Pass
from jax2tflite.emitter.passes.legalize import ranks
from jax2tflite.emitter.targets.gpu import copies
from jax2tflite.schemas import Options


def _unfusable(x: Value) -> Value:
    """The converter does not fuse the ops on either side of this, since it does not know the factor."""
    return x * 1


@rule
def broadcast_before_the_edge(node: ops.Cast | ops.Bitcast) -> Value | None:
    """The converter would move the broadcast past the cast, to a type that the kernel does not take."""
    is_exposed = isinstance(node.x, ops.Broadcast) and node.dtype not in CARRIERS
    return node.replace(x=b.copy(node.x)) if is_exposed else None


@rule
def gather_behind_the_edge(node: ops.Gather) -> Value | None:
    """The converter would gather before the cast, in a type that the kernel does not take."""
    is_exposed = isinstance(node.x, ops.Cast) and node.x.x.dtype not in CARRIERS
    return node.replace(x=_unfusable(node.x)) if is_exposed else None


@rule
def gather_in_the_targets_type(node: ops.Gather, *, options: Options) -> Value | None:
    """The converter would gather before the cast, in a type that the target does not gather."""
    is_exposed = isinstance(node.x, ops.Cast) and not targets.named(options.target).has("GATHER", node.x.x.dtype.name)
    return node.replace(x=_unfusable(node.x)) if is_exposed else None


@rule
def division_by_a_root(node: ops.Div | ops.Activated, *, facts: Analysis) -> Value | None:
    """The converter would make an RSQRT, which `guards` avoids."""
    divides = isinstance(node, ops.Div) or node.arithmetic is ops.Div
    is_exposed = divides and isinstance(node.y, ops.Sqrt) and facts(node.y.x).may_be_zero
    return node.replace(y=_unfusable(node.y)) if is_exposed else None


@rule
def negated_order(node: ops.Not, *, facts: Analysis) -> Value | None:
    """The converter would turn `not x < y` into `x >= y`, which NaN fails too."""
    match node.x:
        case ops.Less(x, y) | ops.LessEqual(x, y) if x.dtype == F32 and (facts(x).may_be_nan or facts(y).may_be_nan):
            return node.replace(x=node.x | False)


@rule
def logarithm_of_a_sum(node: ops.Log, *, options: Options) -> Value | None:
    """The converter would make a LOG_SOFTMAX again."""
    match node.x:
        case ops.Sum(ops.Exp()) if options.is_calibrated or not targets.named(options.target).has("LOG_SOFTMAX"):
            return node.replace(x=_unfusable(node.x))


class _ChoiceInARow(ops.Select, infer=lambda node: (node.condition.shape, node.yes.dtype)):
    """Its condition has one more axis, of size 1, than its choices."""


@rule
def choice_of_equal_shapes(node: ops.Select, *, options: Options) -> Value | None:
    """The converter would make a SELECT, and not a SELECT_V2."""
    condition, yes, no = node.inputs
    if targets.named(options.target).has("SELECT") or node.dtype != F32 or not condition.shape == yes.shape == no.shape:
        return None
    flat = [b.reshape(condition, (1, node.size)), b.reshape(yes, (node.size,)), b.reshape(no, (node.size,))]
    return b.reshape(_ChoiceInARow(*flat), node.shape)


def _is_flipped(x: Value) -> bool:
    x = x.x if isinstance(x, ops.Reshape) else x
    return isinstance(x, ops.Transpose) and x.order[-1] != x.rank - 1


@rule
def transposed_operand(node: ops.Matmul, *, options: Options) -> Value | None:
    """The converter would merge the transpose into the product."""
    reads_either_way = targets.named(options.target).transposes_operands
    return None if reads_either_way else node.on(_unfusable(x) if _is_flipped(x) else x for x in node.inputs)


@rule
def transposed_batch(node: ops.MatrixProduct) -> Value | None:
    """The converter would merge the transpose, and tflite-runtime 2.14 gets that wrong if the product broadcasts."""
    x, y = node.inputs
    return node.on([_unfusable(x), y]) if _is_flipped(x) and x.shape[:-2] != y.shape[:-2] else None


@rule
def operand_with_added_axes(node: ops.Binary | ops.Select, *, options: Options) -> Value | None:
    """The converter would leave it to broadcasting to add them."""
    if targets.named(options.target).reads_any_rank or sum(bool(x.rank) for x in node.inputs) < 2:
        return None
    has_array = isinstance(node, ops.Select) or any(x.is_constant for x in node.inputs)

    def is_exposed(x: Value) -> bool:
        is_raised = isinstance(x, ops.Reshape) and x.x.rank < x.rank and b.with_rank(x.x, x.rank) is x
        return is_raised and (has_array or not x.inputs[0].rank)

    return node.on(copies.copied(x) if is_exposed(x) else x for x in node.inputs)


@rule
def product_of_two_matrices(node: ops.MatmulTransposed) -> Value | None:
    """The converter would make a FULLY_CONNECTED on computed weights, which leaves XNNPACK and clamps infinity."""
    return b.reshape(node.on(b.expand_dims(x, 0) for x in node.inputs), node.shape) if node.rank == 2 else None


@rule
def activation_of_a_product(node: ops.Relu | ops.Relu6 | ops.Maximum | ops.Minimum) -> Value | None:
    """The converter would fuse it into a FULLY_CONNECTED, and then drop it as it makes a BATCH_MATMUL of that."""
    x = node.x
    while isinstance(x, ops.Reshape):
        x = x.x
    is_clamp = all(y.is_constant for y in node.inputs[1:])
    return node.replace(x=_unfusable(node.x)) if isinstance(x, ops.MatrixProduct) and is_clamp else None


@rule
def operands_of_many_axes(node: ops.Binary) -> Value | None:
    """The converter would move the op ahead of both reshapes, to a rank at which it takes only static shapes."""
    match node.inputs:
        case ops.Reshape(x), ops.Reshape(y) if min(x.rank, y.rank) > 4 and not dims.is_static(x.shape):
            return node.replace(x=b.copy(node.x))


def _is_used(options: Options) -> bool:
    return options.backend == "tf"


def _needs_layers(options: Options) -> bool:
    """The converter makes BATCH_MATMUL of a layer on over two axes. That quantizes worse, and devices misread it."""
    is_sensitive = options.quantize in ("int8", "int4_weights") or targets.named(options.target).kernels is not None
    return _is_used(options) and is_sensitive


_EDGES = Rules(broadcast_before_the_edge, gather_behind_the_edge, division_by_a_root, negated_order, once=True)
_FUSIONS = Rules(logarithm_of_a_sum, choice_of_equal_shapes, transposed_operand, gather_in_the_targets_type, once=True)
_BATCHES = Rules(transposed_batch, activation_of_a_product, once=True)
_RANKS = Rules(product_of_two_matrices, operands_of_many_axes, once=True)

BEFORE_THE_TARGET = [Pass("block the converter's rewrites of casts and roots", OPTIMIZED, _EDGES, when=_is_used)]
AFTER_THE_TARGET = [
    Pass("block fusions that the target lacks", OPTIMIZED, _FUSIONS, when=_is_used),
    Pass("block faulty fusions into products", OPTIMIZED, _BATCHES, when=_is_used),
    Pass("block the converter's rank changes", OPTIMIZED, _RANKS, when=_is_used),
    Pass("flatten rows for the converter", OPTIMIZED, Rules(ranks.flat_rows, once=True), when=_needs_layers),
    Pass("block implicit broadcasts", OPTIMIZED, Rules(operand_with_added_axes, once=True), when=_is_used),
]
