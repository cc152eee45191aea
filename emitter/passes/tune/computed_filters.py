"""XNNPACK takes a convolution only if its filter is constant, but it takes a matrix product of any operands.

So a convolution with a computed filter, as are all of a training step's, becomes a gather of patches and a product.
The builtin kernel would make the same patches, and multiply them more slowly.
"""

from jax2tflite.emitter.ir import Value, apply, b, dims, ops, rule

_MOST_GATHERED = 1 << 27


@rule
def conv_as_product(node: ops.Conv) -> Value | None:
    x, filters, bias = node.inputs
    if filters.is_fixed or filters.shape[3] != x.shape[3] or not dims.is_static(x.shape[1:] + filters.shape):
        return None
    moves = [node.slide(axis) for axis in range(4)]
    if dims.estimate(dims.product(node.shape[:3])) * node.fan_in > _MOST_GATHERED:
        return None
    x = b.pad(x, [move.low for move in moves], [move.high for move in moves])
    rows, columns = (
        b.iota(node.shape[axis], axis - 1, 4) * move.stride + b.iota(move.size, axis + 1, 4) * move.dilation
        for axis, move in enumerate(moves[1:3], 1)
    )
    patches = b.regroup(b.gather_points(x, {1: rows, 2: columns}), [0, 1, 2], [3, 4, 5])
    result = b.reshape(b.matmul(patches, b.regroup(filters, [1, 2, 3], [0])), node.shape)
    result = result + bias if not bias.is_constant or bias.data.any() else result
    return apply(node.activation, result) if node.activation else result
