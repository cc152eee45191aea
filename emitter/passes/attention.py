"""The products of attention, whose operands are both computed, and whose keys and values may be a large cache."""

from __future__ import annotations

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.graph import Value
from jax2tflite.emitter.ir.rewrite import Uses, rebuild
from jax2tflite.emitter.passes.products import is_float_product

_VECTOR = 16
"""Elementwise kernels are slow on rows shorter than this."""


def _is_flipped(x: Value) -> bool:
    """Whether a transpose has made the contiguous axis the last but one."""
    return x.op == "transpose" and x.attrs["order"][-2] == x.rank - 1


def smaller_operand_last(node: Value, _: Uses) -> Value | None:
    """`einsum` computes attention's weights @ values as (values' @ weights')'. That transposes the larger one."""
    if not is_float_product(node):
        return None
    x, y = node.inputs
    is_swapped = y.op == "transpose" and b.swap_last(y) is y.inputs[0]
    if is_swapped and not x.is_constant and (_is_flipped(x) or dims.roughly(y.size) > dims.roughly(x.size)):
        return b.swap_last(b.matmul(b.swap_last(y), b.swap_last(x)))
    return None


def shared_heads_as_rows(node: Value, _: Uses) -> Value | None:
    """Grouped queries repeat each head of the keys. Instead, a group's queries become rows of one product."""
    if not is_float_product(node) or node.rank < 3 or node.inputs[0].shape[-3] != node.shape[-3]:
        return None
    x, y = node.inputs
    order = y.attrs["order"] if y.op == "transpose" else range(y.rank)
    once = _without_repeats(y.inputs[0] if y.op == "transpose" else y, order[-3])
    if not once:
        return None
    heads = once.shape[order[-3]]
    rows = b.reshape(x, (*x.shape[:-3], heads, x.shape[-3] // heads * x.shape[-2], x.shape[-1]))
    return b.reshape(b.matmul(rows, b.transpose(once, order)), node.shape)


def _without_repeats(x: Value, axis: int) -> Value | None:
    """What `x` is a `numpy.repeat` of, along this axis."""
    if x.op != "reshape" or (spread := x.inputs[0]).op != "broadcast" or spread.inputs[0].rank != x.rank + 1:
        return None
    (source,), times = spread.inputs, spread.shape[axis + 1]
    once = dims.replaced(spread.shape, axis + 1)
    if source.shape != dims.replaced(spread.shape, axis + 1, 1) or not dims.is_static((times, once[axis])):
        return None
    return b.reshape(source, once) if x.shape == dims.replaced(once, axis, once[axis] * times) else None


def rows_in_stored_order(node: Value, _: Uses) -> Value | None:
    """A transpose that only reorders the rows of the scores reorders those of the smaller result instead."""
    if not is_float_product(node) or (x := node.inputs[0]).op != "reshape" or (moved := x.inputs[0]).op != "transpose":
        return None
    (source,), order, batch = moved.inputs, moved.attrs["order"], x.rank - 2
    same_batch = order[:batch] == tuple(range(batch)) and moved.shape[:batch] == x.shape[:-2] == node.shape[:-2]
    same_columns = order[-1] == moved.rank - 1 and moved.shape[-1] == x.shape[-1]
    if not same_batch or not same_columns or dims.roughly(node.size) > dims.roughly(x.size):
        return None
    product = b.reshape(b.matmul(b.reshape(source, x.shape), node.inputs[1]), (*source.shape[:-1], node.shape[-1]))
    return b.reshape(b.transpose(product, order), node.shape)


def scale_queries(node: Value, uses: Uses) -> Value | None:
    """(q @ k) / 8 is (q / 8) @ k, and from there the scale can join the queries' weights. Only one that shrinks."""
    if (
        node.op not in ("mul", "div")
        or node.attrs
        or not is_float_product(product := node.inputs[0])
        or uses(product) > 1
    ):
        return None
    (x, y), scale = product.inputs, node.inputs[1]
    if scale.rank or not scale.scalar or x.is_fixed or y.is_fixed or (abs(scale.scalar) < 1) != (node.op == "mul"):
        return None
    return rebuild(product, [rebuild(node, [x, scale]), y])


def single_row_in_place(node: Value, _: Uses) -> Value | None:
    """One query reads a cache as it lies, by a product and a sum. BATCH_MATMUL would transpose it, and then pack it."""
    if not is_float_product(node) or node.shape[-2] != 1 or (y := node.inputs[1]).op != "transpose" or y.is_fixed:
        return None
    order = y.attrs["order"]
    if node.shape[:-2] != y.shape[:-2]:
        return None
    if y.rank - 1 not in order[-2:] or not dims.at_most(_VECTOR, y.inputs[0].shape[-1]):
        return None
    column = b.transpose(b.swap_last(node.inputs[0]), b.inverse(order))
    return b.transpose(b.reduce("sum", y.inputs[0] * column, [order[-2]], keepdims=True), order)


def transposed_operand(node: Value, _: Uses) -> Value | None:
    """The kernel reads its right operand either way round, which leaves at most a transpose that moves whole rows."""
    if not is_float_product(node) or not _is_flipped(y := node.inputs[1]):
        return None
    return rebuild(node, [node.inputs[0], b.swap_last(y)], transpose_y=True)
