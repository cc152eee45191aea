"""Keeps attention's scores in the shape of their product, where both the query and key lengths are symbolic.

A reshape to two symbolic sizes has a run-time shape. XNNPACK does not delegate it, so the scores would be copied.

Before: reshape(softmax(reshape(q @ k) + mask)) @ v   After: softmax(q @ k + reshape(mask)) @ v
"""

from jax2tflite.emitter.ir import Value, b, dims, rule
from jax2tflite.emitter.ir.ops import Add, MatrixProduct, Reshape, Select, Softmax


def _scores_under(x: Value) -> Value | None:
    """The scores that `x` reshapes to two symbolic sizes, if the reshape keeps each row whole."""
    if not isinstance(x, Reshape) or x.x.shape[-1:] != x.shape[-1:] or sum(map(dims.is_symbolic, x.shape)) < 2:
        return None
    return x.x if isinstance(x.x, MatrixProduct | Add | Select | Softmax) else None


def _beside(mask: Value, view: Value, scores: Value) -> Value:
    """The mask in the shape of `scores`, repeated only along the axes that are merged there."""
    if not mask.rank:
        return mask
    spread, shape = list(mask.shape), [1] * scores.rank
    for merged, parted in dims.reshape_groups(scores.shape, view.shape):
        if any(mask.shape[axis] != 1 for axis in parted):
            for axis in parted:
                spread[axis] = view.shape[axis]
            for axis in merged:
                shape[axis] = scores.shape[axis]
    return b.reshape(b.broadcast_to(mask, spread), shape)


@rule
def mask_before_reshape(node: Add | Select) -> Value | None:
    views = [x for x in node.inputs if x.shape == node.shape and _scores_under(x)]
    if len(views) != 1 or not (scores := _scores_under(view := views[0])):
        return None
    operands = [scores if x is view else _beside(x, view, scores) for x in node.inputs]
    if any(x.shape == scores.shape and _scores_under(x) for x in operands):  # the mask would match as scores, and loop
        return None
    return b.reshape(node.on(operands), node.shape)


@rule
def softmax_before_reshape(node: Softmax) -> Value | None:
    return (scores := _scores_under(node.x)) and b.reshape(Softmax(scores), node.shape)
