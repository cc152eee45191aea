"""Rotates the inputs of int4 layers by a small Hadamard matrix, and their weights alike, which keeps the product.

Neighbouring channels then have about the same energy, so no outlier decides a block's scale, and error feedback gains
more. A matrix of 16 does as well as a larger one, and adds 16 multiply-adds for each element of the input.

Before: dense(x, w)   After: dense(x @ H, w @ H), for H block diagonal and orthogonal
"""

from collections.abc import Container

from jax2tflite.emitter.ir import F32, Program, Rules, Value, b, constant, dims, ops, rule, with_origin
from jax2tflite.emitter.passes.quantize.statistics import ROTATION, Statistics


def rotate(program: Program, statistics: Statistics, layers: Container[Value]) -> Program:
    """`layers` are the weights that may change."""
    return Rules(_rotated, once=True)(program, statistics=statistics, layers=layers)


def can_rotate(layer: ops.Layer) -> bool:
    """XNNPACK does not reshape to two symbolic sizes."""
    is_plain = isinstance(layer, ops.Dense) and sum(map(dims.is_symbolic, layer.x.shape)) < 2
    return is_plain and layer.weights.shape[1] % len(ROTATION) == 0


@rule
def _rotated(node: ops.Dense, *, statistics: Statistics, layers: Container[Value]) -> Value | None:
    if node.weights not in layers:
        return None
    size = len(ROTATION)
    with with_origin(node.weights.origin):
        pieces = b.reshape(node.weights, (node.weights.size // size, size))
        weights = b.reshape(b.matmul(pieces, constant(ROTATION)), node.weights.shape)
    statistics.moments[weights] = [each.rotated() for each in statistics.moments[node.weights]]
    with with_origin(None):
        pieces = b.reshape(node.x, (node.x.size // size, size))
        x = b.reshape(ops.Dense(pieces, constant(ROTATION.T), constant([0] * size, F32)), node.x.shape)
    return node.replace(x=x, weights=weights)
