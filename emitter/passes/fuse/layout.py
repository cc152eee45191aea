"""Sinks transposes and reshapes towards the outputs, where they meet and cancel.

Before: conv(T(relu(T'(conv(T(x))))))   After: conv(relu(conv(T(x))))
"""

from jax2tflite.emitter.ir import Uses, Value, b, dims, ops, rule
from jax2tflite.emitter.ir.ops import Concatenate, Input, Reshape, Resize, Transpose
from jax2tflite.emitter.passes.legalize.carriers import is_in_carriers


@rule
def transpose_after_elementwise(node: ops.Elementwise | Concatenate) -> Value | None:
    """The other operands must be cheap to transpose: constant, broadcast, or transposed alike."""
    joins = isinstance(node, Concatenate)
    full = [x for x in node.inputs if (joins or x.shape == node.shape) and not x.is_fixed]
    orders = {x.order for x in full if isinstance(x, Transpose)}
    # The transpose of a model input most likely exists already, for the first layer.
    if len(orders) != 1 or not all(isinstance(x, Transpose | Input) for x in full) or not is_in_carriers(node):
        return None
    sources = [x.x if isinstance(x, Transpose) else x for x in full]
    if all(isinstance(x, Input) for x in sources) and any(isinstance(x, Input) for x in full):
        return None  # as in x + y.T, where this would only move it to the other input, and then back
    (order,) = orders
    moved = {"axis": order[node.axis]} if isinstance(node, Concatenate) else {}
    inputs = (b.transpose(x, b.inverse(order)) if x.rank else x for x in node.inputs)
    return b.transpose(node.on(inputs, **moved), order)


@rule
def transpose_after_axis_op(
    node: ops.Slice | ops.Pad | Resize | ops.Reduction | ops.AlongRows | ops.Reverse | ops.Cumsum | ops.Gather,
) -> Value | None:
    if not isinstance(node.x, Transpose):
        return None
    order, changes = node.x.order, node.attributes
    match node:
        case ops.Slice() | ops.Pad() | Resize():
            per_axis = {name: each for name, each in changes.items() if isinstance(each, tuple)}
            changes = {name: tuple(each[axis] for axis in b.inverse(order)) for name, each in per_axis.items()}
        case ops.Reduction(axes=axes):
            changes = {"axes": tuple(sorted(order[axis] for axis in axes))}
        case ops.Reverse(axis=axis) | ops.Cumsum(axis=axis) | ops.Gather(index=Value(rank=1), axis=axis):
            changes = {"axis": order[axis]}
        case _ if isinstance(node, ops.Gather) or order[-1] != node.rank - 1:
            return None
    return b.transpose(node.replace(x=node.x.x, **changes), order)


@rule
def transpose_after_reshape(node: Reshape) -> Value | None:
    """Possible when the axes that the reshape merges were neighbours before the transpose too."""
    if not isinstance(node.x, Transpose):
        return None
    source, order = node.x.x, node.x.order
    kept = [axis for axis, size in enumerate(source.shape) if size != 1]
    pieces = []
    for old, new in dims.reshape_groups(node.x.shape, node.shape):
        places = [kept.index(order[axis]) for axis in old]
        if not places or places != list(range(places[0], places[0] + len(places))):
            return None
        pieces.append((places[0], new))
    axes = [axis for _, new in sorted(pieces) for axis in new]
    axes = b.other_axes(node.rank, axes) + axes
    return b.transpose(b.reshape(source, (node.shape[axis] for axis in axes)), b.inverse(axes))


@rule
def reshape_after_elementwise(node: ops.Elementwise, *, uses: Uses) -> Value | None:
    """This brings a bias or an activation next to its layer, and gives a reduction its axes of size 1 back."""
    varying = [x for x in node.inputs if not x.is_constant and x.rank]
    if not varying or not all(isinstance(x, Reshape) and x.shape == node.shape for x in varying):
        return None
    shape = varying[0].inputs[0].shape
    if len(shape) > max(4, node.rank) or any(x.inputs[0].shape != shape for x in varying) or not is_in_carriers(node):
        return None
    # If the reshape has another user, sinking it adds a second one. That pays only where it splits or adds axes.
    splits_only = all(len(old) == 1 for old, _ in dims.reshape_groups(shape, node.shape))
    if not splits_only and all(uses(x) > node.inputs.count(x) for x in varying):
        return None
    inputs = [b.reshape(b.broadcast_to(x, node.shape), shape) for x in node.inputs]
    if any(isinstance(x, Reshape) and isinstance(x.x, ops.Broadcast) for x in inputs):
        return None
    return b.reshape(node.on(inputs), node.shape)


@rule
def reshape_after_resize(node: Resize) -> Value | None:
    if not isinstance(node.x, Reshape):
        return None
    source = node.x.x
    survivors = dims.surviving_axes(source.shape, node.x.shape)
    sizes = {survivors.get(axis): size for axis, size in enumerate(node.shape) if size != node.x.shape[axis]}
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(source.shape))
    return None if None in sizes else b.reshape(node.replace(x=source, shape=shape), node.shape)
