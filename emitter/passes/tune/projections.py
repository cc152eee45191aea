"""Reassociates attention of a few queries to many tokens, as for a class token, so that the tokens are not projected.

Before: q @ (x @ k).T and p @ (x @ v)   After: (q @ k.T) @ x.T and (p @ x) @ v
"""

from jax2tflite.emitter.ir import Dim, Shape, Value, b, dims, fusion
from jax2tflite.emitter.ir.ops import Dense, Matmul, MatmulTransposed, Reshape, Sum, Transpose

_LEAST_GAIN, _LEAST_PRODUCTS = 3, 1 << 20


@fusion
def tokens_on_the_right(node: Matmul) -> Value | None:
    layer = _layer_under(node.y, node)
    return layer and _by_queries(node.x, node.y, layer)


@fusion
def tokens_on_the_left(node: Matmul) -> Value | None:
    layer = _layer_under(node.x, node)
    product = layer and _by_queries(b.swap_last(node.y), b.swap_last(node.x), layer)
    return product and b.swap_last(product)


def _layer_under(x: Value, product: Value) -> Dense | None:
    """The dense layer that `x` is a view of. One outside the product's loop runs only once, and is left alone."""
    if x.shape[:-2] != product.shape[:-2]:
        return None
    while isinstance(x, Reshape | Transpose):
        x = x.x
    return x if isinstance(x, Dense) and not x.activation and x.rank > 1 and x.free == product.free else None


def _by_queries(rows: Value, projected: Value, layer: Dense) -> Value | None:
    """`rows @ projected`, reassociated, if `projected` is the layer's keys or values and that is far cheaper."""
    (x, weights, bias), (*batch, tokens, width) = layer.inputs, layer.x.shape
    heads = projected.shape[-3] if projected.rank > layer.rank else 1
    if dims.is_symbolic(heads) or layer.channels % heads:
        return None
    queries, depth = rows.shape[-2], layer.channels // heads
    before, after = heads * tokens * depth * (width + queries), heads * queries * width * (depth + tokens)
    if dims.estimate(before) < max(_LEAST_GAIN * dims.estimate(after), _LEAST_PRODUCTS):
        return None
    split, at = (*batch, tokens, heads, depth), len(batch)
    are_keys = _is_view(projected, layer, split, (*range(at), at + 1, at + 2, at))
    if not are_keys and not _is_view(projected, layer, split, (*range(at), at + 1, at, at + 2)):
        return None

    outer, by_head, merged = (*projected.shape[:-2], queries), (*batch, heads, queries), (*batch, heads * queries)
    rows = b.reshape(b.broadcast_to(rows, (*outer, rows.shape[-1])), (*by_head, rows.shape[-1]))
    weights = b.with_rank(b.reshape(weights, (heads, depth, width)), rows.rank)
    bias = b.reshape(bias, (heads, 1, depth))
    if are_keys:
        scores = b.matmul(b.reshape(b.matmul(rows, weights), (*merged, width)), b.swap_last(x))
        product = b.reshape(scores, (*by_head, tokens)) + b.reduce(Sum, rows * bias, [-1], keepdims=True)
    else:
        mixed = b.reshape(b.matmul(b.reshape(rows, (*merged, tokens)), x), (*by_head, width))
        product = MatmulTransposed(mixed, weights) + b.reduce(Sum, rows, [-1], keepdims=True) * bias
    return b.reshape(product, (*outer, projected.shape[-1]))


def _is_view(x: Value, of: Value, shape: Shape, order: Shape) -> bool:
    """Whether `x` is `of` reshaped to `shape` and transposed by `order`, ignoring axes of size 1."""

    def moved(sizes: Shape, axes: Shape) -> tuple[list[Dim], Shape]:
        return [size for size in sizes if size != 1], b.inverse([axis for axis in axes if sizes[axis] != 1])

    stored, own = (x.x, x.order) if isinstance(x, Transpose) else (x, tuple(range(x.rank)))
    is_alike = x.shape[-2:] == (shape[order[-2]], shape[order[-1]]) and moved(stored.shape, own) == moved(shape, order)
    return is_alike and b.reshape(stored, of.shape) is of
