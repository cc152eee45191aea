"""Rewrites attention's matrix products, in which neither operand is constant and one may be a large KV cache."""

from jax2tflite.emitter.ir import Value, b, dims, fusion, rule
from jax2tflite.emitter.ir.ops import (
    Broadcast,
    Div,
    Matmul,
    MatmulTransposed,
    Mul,
    Reshape,
    Slice,
    Sum,
    Transpose,
    UpdateSlice,
)

_FEW_ROWS = 4
_VECTOR = 16
"""Elementwise kernels are slow on rows shorter than this."""


def _is_flipped(x: Value) -> bool:
    """Whether `x` is a transpose that moves the contiguous axis to the second-to-last position."""
    return isinstance(x, Transpose) and x.order[-2] == x.rank - 1


@rule
def smaller_operand_last(node: Matmul) -> Value | None:
    """`einsum` computes attention's weights @ values as (values.T @ weights.T).T, transposing the larger one."""
    x, y = node.inputs
    is_swapped = isinstance(y, Transpose) and b.swap_last(y) is y.x
    if is_swapped and not x.is_constant and (_is_flipped(x) or dims.estimate(y.size) > dims.estimate(x.size)):
        return b.swap_last(b.matmul(b.swap_last(y), b.swap_last(x)))
    return None


@rule
def shared_heads_as_rows(node: Matmul) -> Value | None:
    """Grouped-query attention repeats each key head. Instead, make each group's queries the rows of one product."""
    x, y = node.inputs
    if node.rank < 3 or x.shape[-3] != node.shape[-3]:
        return None
    stored, order = (y.x, y.order) if isinstance(y, Transpose) else (y, range(y.rank))
    if not (once := _without_repeats(stored, order[-3])):
        return None
    heads = once.shape[order[-3]]
    rows = b.reshape(x, (*x.shape[:-3], heads, x.shape[-3] // heads * x.shape[-2], x.shape[-1]))
    return b.reshape(b.matmul(rows, b.transpose(once, order)), node.shape)


def _without_repeats(x: Value, axis: int) -> Value | None:
    """What `x` is a `numpy.repeat` of, along this axis."""
    match x:
        case Reshape(Broadcast(source, spread)) if source.rank == x.rank + 1:
            times, once = spread[axis + 1], dims.replaced(spread, axis + 1)
            if source.shape == dims.replaced(spread, axis + 1, 1) and dims.is_static((times, once[axis])):
                is_repeat = x.shape == dims.replaced(once, axis, once[axis] * times)
                return _squeezed(source, axis + 1) if is_repeat else None


def _squeezed(x: Value, axis: int) -> Value:
    """A transpose stays outermost, so that it can cancel against the product's."""
    if not isinstance(x, Transpose):
        return b.squeeze(x, axis)
    dropped = x.order[axis]
    return b.transpose(b.squeeze(x.x, dropped), [i - (i > dropped) for i in x.order if i != dropped])


@rule
def cache_in_its_own_rank(node: Matmul) -> Value | None:
    """Some models merge a batch of 1 with the heads. That reshape would copy the updated cache, which is an output."""
    views = [b.swap_last(x) if isinstance(x, Transpose) else x for x in node.inputs]
    if not any(isinstance(x, Reshape) and isinstance(x.x, UpdateSlice) and x.x.shape == (1, *x.shape) for x in views):
        return None
    x, y = (
        b.expand_dims(view, 0) if view is x else b.swap_last(b.expand_dims(view, 0))
        for x, view in zip(node.inputs, views)
    )
    return b.reshape(b.matmul(x, y), node.shape)


@rule
def rows_in_stored_order(node: Matmul) -> Value | None:
    """Sink a transpose that only reorders the rows of the scores below the product, whose result is no larger."""
    match node:
        case Matmul(Reshape(Transpose(source, order) as moved) as x, y):
            batch = x.rank - 2
            same_batch = order[:batch] == tuple(range(batch)) and moved.shape[:batch] == x.shape[:-2] == node.shape[:-2]
            same_columns = order[-1] == moved.rank - 1 and moved.shape[-1] == x.shape[-1]
            if same_batch and same_columns and dims.estimate(node.size) <= dims.estimate(x.size):
                product = b.reshape(b.matmul(b.reshape(source, x.shape), y), (*source.shape[:-1], node.shape[-1]))
                return b.reshape(b.transpose(product, order), node.shape)


@fusion
def scale_queries(node: Mul | Div) -> Value | None:
    """(q @ k) / 8 is (q / 8) @ k, so that the scale can fold into the query weights. Not for factors above 1."""
    match node.inputs:
        case Matmul(x, y), scale if not scale.rank and scale.scalar and not x.is_fixed and not y.is_fixed:
            shrinks = (abs(scale.scalar) < 1) == isinstance(node, Mul)
            is_cache = dims.estimate(x.size) > _VECTOR * dims.estimate(y.size)
            if shrinks:
                return Matmul(x, node.replace(x=y)) if is_cache else Matmul(node.replace(x=x), y)


@rule
def single_row_in_place(node: Matmul) -> Value | None:
    """For one query, multiply and sum over the cache in its own layout. BATCH_MATMUL would transpose and pack it."""
    match node:
        case Matmul(query, Transpose(cache, order) as y) if node.shape[:-1] == (*y.shape[:-2], 1) and not y.is_fixed:
            if y.rank - 1 in order[-2:] and dims.at_most(_VECTOR, cache.shape[-1]):
                column = b.transpose(b.swap_last(query), b.inverse(order))
                return b.transpose(b.reduce(Sum, cache * column, [order[-2]], keepdims=True), order)


@rule
def keys_on_the_left(node: Matmul) -> Value | None:
    """XNNPACK packs the right operand on each call, and reads the left one where it lies."""
    match node:
        case Matmul(queries, Transpose(UpdateSlice() | Slice(UpdateSlice()) as keys) as y) if y is b.swap_last(keys):
            is_few = dims.at_most(queries.shape[-2], _FEW_ROWS) and dims.estimate(keys.shape[-2]) > 4 * _FEW_ROWS
            return b.swap_last(Matmul(keys, b.swap_last(queries))) if is_few else None


@rule
def transposed_operand(node: Matmul) -> Value | None:
    """Fold a transpose of the right operand into BATCH_MATMUL's `adj_y`. Any transpose left moves whole rows."""
    return MatmulTransposed(node.x, b.swap_last(node.y)) if _is_flipped(node.y) else None
