"""Keeps tensors that are empty at some symbolic sizes away from the kernels that would fail or crash on them.

Such an axis is padded, and the result cropped. A constraint on the export's sizes, such as `t >= 16`, avoids this.
"""

from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.ir import Analysis, Operand, Shape, Value, b, constant, dims, ops, rule
from jax2tflite.emitter.passes.legalize.integers import without_a_boolean_pad


def _empty_axes(x: Value, facts: Analysis) -> dict[int, int]:
    return {axis: 1 for axis, size in enumerate(x.shape) if dims.is_symbolic(size) and facts.may_be_empty(size)}


def _padded(x: Value, added: Mapping[int, int], fill: Operand = 0, in_front: Mapping[int, int] = {}) -> Value:
    low, high = ([side.get(axis, 0) for axis in range(x.rank)] for side in (in_front, added))
    return without_a_boolean_pad(b.pad(x, low, high, fill))


def _cropped(x: Value, shape: Shape) -> Value:
    return b.slice_(x, (0,) * x.rank, shape)


@rule
def reversal(node: ops.Reverse, *, facts: Analysis) -> Value | None:
    added = _empty_axes(node, facts)
    first = added.pop(node.axis, 0)
    longer = _padded(node.x, added, in_front={node.axis: first})
    return _cropped(node.replace(x=longer), node.shape) if added or first else None


@rule
def look_up(node: ops.Gather, *, facts: Analysis) -> Value | None:
    """No index into an empty axis is in range. What the gather reads there is masked, or never used."""
    added = {axis: 1 for axis in _empty_axes(node.x, facts) if axis >= node.axis}
    if node.x.shape[node.axis] in node.index.shape:  # then there is no index either
        added.pop(node.axis, None)
    index = b.maximum(node.index, 0) if node.axis in added else node.index
    return _cropped(node.on([_padded(node.x, added), index]), node.shape) if added else None


@rule
def product(node: ops.Matmul, *, facts: Analysis) -> Value | None:
    # Equal sizes may be written differently, so a shared axis is padded if it may be empty in either operand.
    x, y = node.inputs
    of_x, of_y, last = _empty_axes(x, facts), _empty_axes(y, facts), node.rank - 1
    if not of_x and not of_y:
        return None
    shared = [(axis, axis) for axis in range(last - 1) if 1 not in (x.shape[axis], y.shape[axis])]
    for axis, other in [*shared, (last, last - 1)]:
        if axis in of_x or other in of_y:
            of_x[axis] = of_y[other] = 1
    return _cropped(node.on([_padded(x, of_x), _padded(y, of_y)]), node.shape)


@rule
def softmax(node: ops.AlongRows, *, facts: Analysis) -> Value | None:
    if (last := node.rank - 1) not in _empty_axes(node, facts):
        return None
    return _cropped(node.on([_padded(node.x, {last: 1}, -np.inf)]), node.shape)


@rule
def images(node: ops.ResizeImage | ops.DepthToSpace, *, facts: Analysis) -> Value | None:
    added = _empty_axes(node.x, facts)
    return _cropped(node.replace(x=_padded(node.x, added)), node.shape) if added else None


@rule
def windows(node: ops.Convolution | ops.Pool, *, facts: Analysis) -> Value | None:
    """Pad by whole strides, so that the windows keep their positions."""
    added = _empty_axes(node, facts)
    for axis in added.keys() & {1, 2}:
        move = node.slide(axis)
        added[axis] = move.stride * (1 if node.padding == "SAME" else dims.ceil_div(move.extent, move.stride))
    x = _padded(node.x, added, -np.inf if isinstance(node, ops.MaxPool) and node.padding == "SAME" else 0)
    if isinstance(x, ops.Pad) and x.fill.scalar == 0 and _empty_axes(x.x, facts):
        x = x.replace(fill=constant(-0.0, x.dtype))  # XNNPACK would fuse a pad with +0 into the next kernel
    return _cropped(node.replace(x=x), node.shape)
