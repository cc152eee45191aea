"""Rotates the inputs of some layers by a small Hadamard matrix, and their weights alike, which keeps the product.

Neighbouring channels then have about the same energy, so no outlier decides a scale, and error feedback gains more.
A matrix of 16 does as well as a larger one, and adds 16 multiply-adds for each element of the input.

Before: dense(x, w)   After: dense(x @ H, w @ H), for H block diagonal and orthogonal
"""

from collections.abc import Container, Sequence

from jax2tflite.emitter.ir import F32, Program, Rules, Value, b, constant, dims, ops, rule, with_origin
from jax2tflite.emitter.passes.quantize.statistics import ROTATION, Statistics

_SPIKY, _MOST_WORK = 10, 1 / 400
"""In int8: the kurtosis from which an input is rotated, and the share of the multiply-adds that rotations may add."""


def rotate(program: Program, statistics: Statistics, layers: Container[Value]) -> Program:
    """`layers` are the weights that may change."""
    return Rules(_rotated, once=True)(program, statistics=statistics, layers=layers)


def worth_rotating(layers: Sequence[ops.Layer], statistics: Statistics) -> set[Value]:
    """The weights of all int4 layers. Of int8 layers, those whose inputs have the worst outliers."""
    unfit = {x.weights for x in layers if not _can_rotate(x)}
    fit = [x for x in layers if x.weights in statistics.dynamic and x.weights not in unfit]
    found = {x.weights for x in fit if statistics.dynamic[x.weights] == "int4"}
    kurtosis = {x: max(each.kurtosis for each in statistics.moments[x.weights]) for x in fit}
    room = _MOST_WORK * sum(dims.estimate(x.size * x.fan_in) for x in layers)
    for layer in sorted((x for x in fit if kurtosis[x] > _SPIKY), key=kurtosis.__getitem__, reverse=True):
        cost = len(ROTATION) * sum(dims.estimate(x.x.size) for x in fit if x.weights is layer.weights)
        if layer.weights not in found and cost <= room:
            found.add(layer.weights)
            room -= cost
    return found


def _can_rotate(layer: ops.Layer) -> bool:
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
