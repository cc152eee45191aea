"""Moves transposes and reshapes towards the outputs, where they meet and cancel.

Before: conv(T(relu(T'(conv(T(x))))))   After: conv(relu(conv(T(x))))
"""

from __future__ import annotations

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import CARRIERS
from jax2tflite.emitter.ir.graph import Value
from jax2tflite.emitter.ir.ops import REDUCTIONS
from jax2tflite.emitter.ir.rewrite import Uses, rebuild
from jax2tflite.emitter.passes.carriers import is_plain_elementwise

_PER_AXIS = {"slice": ("start", "stop", "step"), "pad": ("low", "high"), "resize": ("shape",)}


def transpose_after_elementwise(node: Value, _: Uses) -> Value | None:
    """The other operands must be cheap to transpose: constant, broadcast, or transposed alike."""
    if (not is_plain_elementwise(node) and node.op != "concatenate") or node.dtype not in CARRIERS:
        return None

    def is_full(x: Value) -> bool:
        return node.op == "concatenate" or x.shape == node.shape

    full = [x for x in node.inputs if is_full(x) and not x.is_fixed]
    order = next((x.attrs["order"] for x in full if x.op == "transpose"), None)
    # A transposed input of the model is most likely there already, for the first layer.
    if order is None or not all(x.attrs.get("order") == order or x.op == "input" for x in full):
        return None
    sources = [x.inputs[0] if x.op == "transpose" else x for x in full]
    if all(x.op == "input" for x in sources) and any(x.op == "input" for x in full):
        return None  # as in x + y.T, where this would only move it to the other input, and then back
    inputs = (b.transpose(x, b.inverse(order)) if x.rank else x for x in node.inputs)
    moved = {"axis": order[node.attrs["axis"]]} if node.op == "concatenate" else {}
    return b.transpose(rebuild(node, inputs, **moved), order)


def transpose_after_axis_op(node: Value, _: Uses) -> Value | None:
    if not node.inputs or node.inputs[0].op != "transpose":
        return None
    order, attrs = node.inputs[0].attrs["order"], node.attrs
    changes: dict[str, object]
    if node.op in _PER_AXIS:
        changes = {name: tuple(attrs[name][axis] for axis in b.inverse(order)) for name in _PER_AXIS[node.op]}
    elif node.op in REDUCTIONS or node.op == "mean":
        changes = {"axes": tuple(sorted(order[axis] for axis in attrs["axes"]))}
    elif node.op in ("softmax", "log_softmax") and order[-1] == node.rank - 1:
        changes = {}
    elif node.op in ("reverse", "cumsum") or (node.op == "gather" and node.inputs[1].rank == 1):
        changes = {"axis": order[attrs["axis"]]}
    else:
        return None
    return b.transpose(rebuild(node, [node.inputs[0].inputs[0], *node.inputs[1:]], **changes), order)


def transpose_after_reshape(node: Value, _: Uses) -> Value | None:
    """Possible when the axes that the reshape merges were neighbours before the transpose too."""
    if node.op != "reshape" or (x := node.inputs[0]).op != "transpose":
        return None
    (source,), order = x.inputs, x.attrs["order"]
    kept = [axis for axis, size in enumerate(source.shape) if size != 1]
    pieces = []
    for old, new in dims.reshape_groups(x.shape, node.shape):
        places = [kept.index(order[axis]) for axis in old]
        if not places or places != list(range(places[0], places[0] + len(places))):
            return None
        pieces.append((places[0], new))
    axes = [axis for _, new in sorted(pieces) for axis in new]
    axes = b.other_axes(node.rank, axes) + axes
    return b.transpose(b.reshape(source, (node.shape[axis] for axis in axes)), b.inverse(axes))


def reshape_after_elementwise(node: Value, uses: Uses) -> Value | None:
    """This brings a bias or an activation next to its layer, and gives a reduction its axes of size 1 back."""
    if not is_plain_elementwise(node):
        return None
    varying = [x for x in node.inputs if not x.is_constant and x.rank]
    if not varying or not all(x.op == "reshape" and x.shape == node.shape for x in varying):
        return None
    shape = varying[0].inputs[0].shape
    if len(shape) > max(4, node.rank) or any(x.inputs[0].shape != shape for x in varying):
        return None
    # If the reshape stays for another reader, the move adds one. That pays where it only splits axes or adds some.
    splits_only = all(len(old) == 1 for old, _ in dims.reshape_groups(shape, node.shape))
    if not splits_only and all(uses(x) > node.inputs.count(x) for x in varying):
        return None
    inputs = [b.reshape(b.broadcast_to(x, node.shape), shape) for x in node.inputs]
    if any(x.op == "reshape" and x.inputs[0].op == "broadcast" for x in inputs):
        return None
    return b.reshape(rebuild(node, inputs), node.shape)


def reshape_after_resize(node: Value, _: Uses) -> Value | None:
    if node.op != "resize" or (x := node.inputs[0]).op != "reshape":
        return None
    survivors = dims.surviving_axes(x.inputs[0].shape, x.shape)
    sizes = {survivors.get(axis): size for axis, size in enumerate(node.shape) if size != x.shape[axis]}
    if None in sizes:
        return None
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(x.inputs[0].shape))
    return b.reshape(rebuild(node, x.inputs, shape=shape), node.shape)


def one_concatenation(node: Value, uses: Uses) -> Value | None:
    """Padding by reflection adds one side at a time, and each would copy the whole."""
    if node.op != "concatenate":
        return None
    nested = [x.op == "concatenate" and x.attrs == node.attrs and uses(x) == 1 for x in node.inputs]
    parts = [part for x, is_nested in zip(node.inputs, nested) for part in (x.inputs if is_nested else [x])]
    return rebuild(node, parts) if any(nested) else None


RULES = (
    transpose_after_elementwise,
    transpose_after_axis_op,
    transpose_after_reshape,
    reshape_after_elementwise,
    reshape_after_resize,
)
