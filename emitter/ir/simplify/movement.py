"""Identities of data movement ops. Broadcasts sink towards the outputs, to end up implicit."""

import operator

import numpy as np

from jax2tflite.emitter.ir import builder as b, dims, ops
from jax2tflite.emitter.ir.builder import constant
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.ops import Broadcast, Concatenate, Gather, Reshape, Reverse, Slice, Transpose
from jax2tflite.emitter.ir.rewrite import rule
from jax2tflite.emitter.ir.value import Value


@rule
def moved_sizes(node: Reshape | Transpose | Slice | Concatenate | Reverse) -> Value | None:
    if not (node.is_small and node.size <= 64 and all(x.is_small and x.known is not None for x in node.inputs)):
        return None
    if not any(x.data.dtype == object for x in node.inputs):
        return None
    return constant(node.evaluate(*(x.data.astype(object) for x in node.inputs)), node.dtype)


@rule
def simplify_reshape(node: Reshape) -> Value | None:
    if node.size_operands:
        return None
    if node.x.shape == node.shape:
        return node.x
    return b.reshape(node.x.x, node.shape) if isinstance(node.x, Reshape) else None


@rule
def reshape_of_broadcast(node: Reshape) -> Value | None:
    if not (source := b.broadcast_source(node.x)):
        return None
    shape = list(node.shape)
    for old, new in dims.reshape_groups(node.x.shape, node.shape):
        repeated = [source.shape[axis] == 1 for axis in old]
        if any(repeated) and not all(repeated):
            return None
        for axis in new if all(repeated) else ():
            shape[axis] = 1
    return b.broadcast_to(b.reshape(source, shape), node.shape)


@rule
def simplify_broadcast(node: Broadcast) -> Value | None:
    x = node.x
    if isinstance(x, Broadcast):
        return b.broadcast_to(x.x, node.shape)
    if all(times == 1 for times in node.repeats):
        return x if x.rank else b.reshape(x, node.shape)
    return b.broadcast_to(b.reshape(x, ()), node.shape) if x.rank and x.size == 1 and x.is_constant else None


@rule
def simplify_transpose(node: Transpose) -> Value | None:
    x, order = node.x, node.order
    if list(order) == sorted(order):
        return x
    if isinstance(x, Transpose):
        return b.transpose(x.x, (x.order[axis] for axis in order))
    if sum(size != 1 for size in x.shape) <= 1:
        return b.reshape(x, node.shape)
    return (source := b.broadcast_source(x)) and b.broadcast_to(b.transpose(source, order), node.shape)


@rule
def simplify_reverse(node: Reverse) -> Value | None:
    match node.x:
        case x if x.shape[node.axis] == 1:
            return x
        case Reverse(x, node.axis):
            return x
    return (source := b.broadcast_source(node.x)) and b.broadcast_to(b.reverse(source, node.axis), node.shape)


@rule
def simplify_slice(node: Slice) -> Value | None:
    x, start, stop, step = node.x, node.start, node.stop, node.step
    if node.shape == x.shape:
        return x
    if any(size == 1 and stride != 1 for size, stride in zip(node.shape, step)):
        cuts = [(a + 1, 1) if size == 1 else (z, stride) for a, z, stride, size in zip(start, stop, step, node.shape)]
        return b.slice_(x, start, *zip(*cuts))
    if isinstance(x, Slice):
        first = [inner + outer * stride for inner, outer, stride in zip(x.start, start, x.step)]
        strides = [inner * outer for inner, outer in zip(x.step, step)]
        last = [a + (size - 1) * stride + 1 for a, size, stride in zip(first, node.shape, strides)]
        return b.slice_(x.x, first, last, strides)
    if source := b.broadcast_source(x):
        kept = [(0, 1, 1) if size == 1 else cut for size, cut in zip(source.shape, zip(start, stop, step))]
        return b.broadcast_to(b.slice_(source, *zip(*kept)), node.shape)
    return None


@rule
def slice_of_one_part(node: Slice) -> Value | None:
    if not isinstance(node.x, Concatenate):
        return None
    axis, offset = node.x.axis, 0
    for part in node.x.parts:
        first, last = node.start[axis] - offset, node.stop[axis] - offset
        if dims.at_most(0, first) and dims.at_most(last, part.shape[axis]):
            return Slice(part, dims.replaced(node.start, axis, first), dims.replaced(node.stop, axis, last), node.step)
        offset += part.shape[axis]
    return None


@rule
def simplify_concatenation(node: Concatenate) -> Value | None:
    parts = tuple(x for x in node.parts if x.shape[node.axis] != 0) or node.parts[:1]
    return parts[0] if len(parts) == 1 else node.replace(parts=parts)


@rule
def simplify_pad(node: ops.Pad) -> Value | None:
    match node.x:
        case x if x.shape == node.shape:
            return x
        case x if x.size == 0 or (x.scalar is not None and x.scalar == node.fill.scalar):
            return b.broadcast_to(node.fill, node.shape)
        case ops.Pad(x, node.fill, low, high):
            low, high = tuple(map(operator.add, low, node.low)), tuple(map(operator.add, high, node.high))
            return ops.Pad(x, node.fill, low, high)


@rule
def whole_or_no_update(node: ops.UpdateSlice) -> Value | None:
    x, update = node.sources
    return update if update.shape == x.shape else x if update.size == 0 else None


@rule
def update_of_a_fill(node: ops.UpdateSlice) -> Value | None:
    """An unrolled scan writes its results into zeros, one after the other. That is one concatenation."""
    x, update, start = node.inputs
    axes = [axis for axis, size in enumerate(x.shape) if size != update.shape[axis]]
    if len(axes) != 1 or not start.is_constant or dims.is_symbolic(x.shape[axes[0]] - update.shape[axes[0]]):
        return None
    (axis,) = axes
    at = min(max(int(start.data[axis]), 0), x.shape[axis] - update.shape[axis])
    parts = x.parts if isinstance(x, Concatenate) and x.axis == axis else (x,)
    for i, part in enumerate(parts):
        end = at + update.shape[axis]
        if isinstance(part, Broadcast) and dims.at_most(0, at) and dims.at_most(end, part.shape[axis]):
            around = b.slice_axis(part, axis, 0, at), update, b.slice_axis(part, axis, end, part.shape[axis])
            return b.concatenate([*parts[:i], *around, *parts[i + 1 :]], axis)
        at -= part.shape[axis]
    return None


@rule
def gather_of_repeats(node: Gather) -> Value | None:
    x, index, axis = node.x, node.index, node.axis
    if (row := b.broadcast_source(x) or x).shape[axis] == 1:
        return b.broadcast_to(b.reshape(row, dims.replaced(row.shape, axis, *(1,) * index.rank)), node.shape)
    if source := b.broadcast_source(index):
        return b.broadcast_to(node.replace(index=source), node.shape)
    if source := b.broadcast_source(x):
        return b.broadcast_to(node.replace(x=source), node.shape)
    if isinstance(x, ops.Cast) and x.x.is_constant and x.x.dtype.name in ("int8", "uint8", "int16"):
        return b.cast(node.replace(x=x.x), x.dtype)
    return None


@rule
def gather_of_a_range(node: Gather) -> Value | None:
    """Evenly spaced indices are a slice."""
    if not (found := _progression(node.index)):
        return None
    (start, step), x, axis = found, node.x, node.axis
    end = start + (node.index.size - 1) * step
    if step < 0:
        return b.reshape(b.reverse(b.slice_axis(x, axis, end, start + 1, -step), axis), node.shape)
    return b.reshape(b.slice_axis(x, axis, start, end + 1, step), node.shape)


def _progression(index: Value) -> tuple[Dim, int] | None:
    """The first of the flattened indices and the step between them, if there is one."""
    match index.x if isinstance(index, Reshape) else index:
        case ops.Iota():
            return 0, 1
        case ops.Add(ops.Iota(), offset) if not offset.rank and offset.known is not None:
            return offset.data.item(), 1
        case ops.Sizes([first]):
            return first, 1
        case ops.Constant(data=data):
            steps = np.unique(np.diff(data.ravel())).tolist() or [1]
            return (int(data.flat[0]), steps[0]) if len(steps) == 1 and steps[0] else None


@rule
def simplify_reduction(node: ops.Reduction) -> Value | None:
    x = node.x
    axes = tuple(axis for axis in node.axes if x.shape[axis] != 1)
    if not axes:
        return x
    if x.size == 0 and node.repeats:
        return b.full(node.shape, ops.identity(node.repeats, x.dtype), x.dtype)
    source, counts_repeats = b.broadcast_source(x), isinstance(node, ops.Sum | ops.Product)
    if source and (not counts_repeats or all(source.shape[axis] != 1 for axis in axes)):
        return b.broadcast_to(node.replace(x=source), node.shape)
    return node.replace(axes=axes)


@rule
def degenerate_product(node: ops.Matmul) -> Value | None:
    if node.x.shape[-1] == 0:
        return b.full(node.shape, 0, node.dtype)
    return node.x * node.y if node.x.shape[-1] == 1 else None


@rule
def constant_condition(node: ops.Result) -> Value | None:
    match node:
        case ops.Result(ops.If(condition, yes, no), i) if condition.scalar is not None or yes[i] is no[i]:
            return yes[i] if condition.scalar else no[i]


@rule
def slice_of_padding(node: ops.Slice) -> Value | None:
    match node:
        case ops.Slice(ops.Pad(x, low=low), start, _, step) if (start, node.shape) == (low, x.shape):
            return x if set(step) == {1} else None
