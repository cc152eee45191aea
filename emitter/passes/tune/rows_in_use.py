"""Makes causal attention read only the rows of the KV cache that are in use, whatever the cache's length.

The number of those rows is a size that the model computes from the first token's position. A symbolic number of tokens
is also split into blocks, each of which stops at its own last row. That skips most of the scores above the diagonal.

Before: softmax(q @ keys.T + mask) @ values   After: softmax(q @ keys[:n].T + mask[:, :n]) @ values[:n]
"""

import dataclasses
from typing import NamedTuple

from jax2tflite.emitter.ir import F32, I32, Dim, Program, Rules, Value, b, dims, ops, rule, substitute
from jax2tflite.emitter.passes.tune.causality import Function, Indices
from jax2tflite.emitter.passes.tune.digits import (
    Digits,
    Untraceable,
    before_broadcast,
    before_views,
    by_axis,
    digits_of,
)

_BLOCKS = 4
_ROUNDED_TO = 16
"""The runtime prepares every op again when a size changes."""
_BLOCK_SIZE = "tokens_in_a_block"


class _Block(NamedTuple):
    tokens: Value
    """Their numbers. Past the last token, that one is repeated."""
    rows: Dim


class _Attention(NamedTuple):
    queries: Value
    """[heads, groups, tokens, width], where the groups are the query heads that share a head of the cache."""
    keys: Value
    values: Value
    """Both are [1, heads, rows, width]."""
    indices: Indices
    masked: Function
    """From a score to the input of the softmax."""
    weight: Function
    """From the result of the softmax to the weight of a row of values. Keras applies the mask there again."""
    inner_groups: int
    """How many of the groups lie between one token's row of the result and the next token's."""


def attend_to_rows_in_use(program: Program, positions: Value, context: Dim) -> Program:
    """`positions` is the input whose first element is the first token's position, in a cache of `context` rows."""
    count, first = positions.size, b.reshape(b.slice_axis(positions, 0, 0, 1), ())
    sizes, blocks, parts = {}, [], [(b.iota(count), b.as_value(count, I32))]
    if dims.is_symbolic(count):
        sizes[_BLOCK_SIZE] = size = (b.as_value(count, I32) + (_BLOCKS - 1)) // _BLOCKS
        numbers = b.iota(dims.variable(_BLOCK_SIZE))
        parts = [(b.minimum(numbers + size * i, count - 1), b.minimum(size * (i + 1), count)) for i in range(_BLOCKS)]
    for number, (tokens, end) in enumerate(parts):
        rounded = (first + end + (_ROUNDED_TO - 1)) // _ROUNDED_TO * _ROUNDED_TO
        sizes[name := f"rows_in_use_{number}"] = b.clip(rounded, 1, context)
        blocks.append(_Block(tokens, dims.variable(name)))
    found = Rules(_in_blocks, once=True)(program, positions=positions, context=context, first=first, blocks=blocks)
    return program if found is program else dataclasses.replace(found, computed_sizes=sizes)


@rule
def _in_blocks(node: ops.Matmul, *, positions: Value, context: Dim, first: Value, blocks: list[_Block]) -> Value | None:
    try:
        attention = _traced(node, positions) if node.x.shape[-1] == context != 1 else None
    except Untraceable:
        return None
    if not attention or not attention.indices.is_causal(attention.masked, attention.weight):
        return None
    queries, inner = attention.queries, attention.inner_groups
    heads, groups, count, width = queries.shape
    if count == 1:  # the groups are the rows of one product
        rows = b.reshape(queries, (1, heads, groups, width))
        return b.reshape(_attended(attention, rows, first, *blocks), node.shape)
    if len(blocks) == 1:
        result = _attended(attention, queries, first, *blocks)
    else:
        parts = [_attended(attention, b.gather(queries, block.tokens, 2), first, block) for block in blocks]
        result = b.gather(b.concatenate(parts, 2), b.iota(count), 2)
    by_group = b.reshape(result, (heads, groups // inner, inner, *result.shape[2:]))
    return b.reshape(b.move_axis(by_group, 3, 2), node.shape)


def _attended(attention: _Attention, queries: Value, first: Value, block: _Block) -> Value:
    keys, values = (b.slice_axis(x, 2, 0, block.rows) for x in (attention.keys, attention.values))
    if queries.shape[0] != 1:
        keys, values = (b.reshape(x, (x.shape[1], 1, *x.shape[2:])) for x in (keys, values))
    indices: dict[Value, Value] = {
        attention.indices.first: first,
        attention.indices.token: b.place_axes(block.tokens, [2], 4),
        attention.indices.row: b.iota(block.rows, 3, 4),
    }

    def applied(function: Function, x: Value) -> Value:
        return substitute([function.result], {**indices, function.argument: x})[0]

    softmax = ops.Softmax(applied(attention.masked, b.matmul(queries, b.swap_last(keys))))
    return b.matmul(applied(attention.weight, softmax), values)


def _traced(node: ops.Matmul, positions: Value) -> _Attention | None:
    """Follows the weights of a product with the values back through the softmax and the masks, to the scores."""
    (weights, values), count = node.inputs, positions.size
    rows = (digits := digits_of(weights.shape))[-1]
    indices = Indices(positions, rows)
    weight, softmax, own = _function_of(ops.Softmax, weights, digits, indices)
    if by_axis(own, softmax.shape)[-1] != [rows]:
        return None
    masked, product, own = _function_of(ops.Matmul, softmax.inputs[0], own, indices)
    *batch, left, right = by_axis(own, product.shape)
    queries, keys = product.inputs[0], b.swap_last(product.inputs[1])
    if left == [rows]:
        left, right, queries, keys = right, left, keys, queries
    heads, of_heads = dims.product(node.shape[:-2]), [digit for axis in batch for digit in axis]
    if any(dims.product(x.shape[:-2]) != heads for x in (queries, keys, weights, values)):
        return None
    if right != [rows] or _in_order([*of_heads, *left])[: len(of_heads)] != of_heads:
        return None
    groups, inner = weights.shape[-2] // count, indices.tokens.stride // rows.size if indices.tokens else 1
    if not dims.is_static([groups, inner]) or groups * count != weights.shape[-2] or groups % inner:
        return None
    # The queries are put in the order of the weights' rows, and the tokens' digit then goes last.
    width = queries.shape[-1]
    split = b.reshape(queries, (heads, *(digit.size for digit in left), width))
    ordered = b.transpose(split, [0, *(1 + left.index(digit) for digit in _in_order(left)), split.rank - 1])
    grouped = b.move_axis(b.reshape(ordered, (heads, groups // inner, count, inner, width)), 2, 3)
    keys, values = (b.reshape(x, (1, heads, *x.shape[-2:])) for x in (keys, values))
    return _Attention(b.reshape(grouped, (heads, groups, count, width)), keys, values, indices, masked, weight, inner)


def _in_order(digits: Digits) -> Digits:
    """Each stride is a multiple of the next one, so their typical values are in their true order."""
    return sorted(digits, key=lambda digit: -dims.estimate(digit.stride))


def _function_of(op: type[Value], x: Value, digits: Digits, indices: Indices) -> tuple[Function, Value, Digits]:
    """An element of `x` as a function of an element of the `op` before it. Also returns that op, and its digits."""
    x, digits = before_views(x, digits)
    if isinstance(x, op):
        return Function(argument := ops.Variable((), F32), argument), x, digits
    if not isinstance(x, ops.Elementwise):
        raise Untraceable
    elements, found = {}, None
    for operand in dict.fromkeys(x.inputs):
        own = before_broadcast(operand.shape, x, digits)
        try:
            elements[operand] = indices.element(operand, own)
        except Untraceable:
            if found or operand.shape != x.shape:
                raise
            found = _function_of(op, operand, own, indices)
            elements[operand] = found[0].result
    if not found:
        raise Untraceable
    return found[0]._replace(result=x.on(elements[operand] for operand in x.inputs)), *found[1:]
