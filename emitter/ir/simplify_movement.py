"""Identities of the ops that move elements, applied as values are made. Broadcasts go last, to end up implicit."""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.builder import (
    broadcast_to,
    cast,
    concatenate,
    full,
    gather,
    reshape,
    reverse,
    slice_,
    slice_axis,
    transpose,
)
from jax2tflite.emitter.ir.control import Branch
from jax2tflite.emitter.ir.graph import OPS, Value, constant, make, simplifies
from jax2tflite.emitter.ir.ops import REDUCTIONS, identity
from jax2tflite.emitter.ir.rewrite import rebuild


def _before_broadcast(x: Value) -> Value | None:
    """What `x` is a broadcast of, at the same rank."""
    return reshape(x.inputs[0], x.inputs[0].shape or (1,) * x.rank) if x.op == "broadcast" else None


@simplifies("reshape", "transpose", "slice", "concatenate", "reverse")
def moved_sizes(node: Value) -> Value | None:
    evaluate = OPS[node.op].evaluate
    if not (evaluate and node.is_small and node.size <= 64 and all(x.is_small for x in node.inputs)):
        return None
    known = [x.known for x in node.inputs]
    if not any(x is not None and x.dtype == object for x in known) or any(x is None for x in known):
        return None
    return constant(evaluate(*(x.astype(object) for x in known if x is not None), **node.attrs), node.dtype)


@simplifies("reshape", always=True)
def plain_reshape(node: Value) -> Value | None:
    x, *size_operands = node.inputs
    if size_operands:
        return None
    if x.shape == node.shape:
        return x
    return reshape(x.inputs[0], node.shape) if x.op == "reshape" else None


@simplifies("reshape")
def reshape_of_broadcast(node: Value) -> Value | None:
    (x,) = node.inputs
    if not (source := _before_broadcast(x)):
        return None
    shape = list(node.shape)
    for old, new in dims.reshape_groups(x.shape, node.shape):
        repeated = [source.shape[axis] == 1 for axis in old]
        if any(repeated) and not all(repeated):
            return None
        for axis in new if all(repeated) else ():
            shape[axis] = 1
    return broadcast_to(reshape(source, shape), node.shape)


@simplifies("broadcast")
def plain_broadcast(node: Value) -> Value | None:
    (x,) = node.inputs
    if x.op == "broadcast":
        return broadcast_to(x.inputs[0], node.shape)
    stretched = [size != 1 and own == 1 for own, size in zip(x.shape or (1,) * node.rank, node.shape)]
    if not any(stretched):
        return x if x.rank else reshape(x, node.shape)
    return broadcast_to(reshape(x, ()), node.shape) if x.rank and x.size == 1 and x.is_constant else None


@simplifies("transpose")
def plain_transpose(node: Value) -> Value | None:
    (x,), order = node.inputs, node.attrs["order"]
    if list(order) == sorted(order):
        return x
    if x.op == "transpose":
        return transpose(x.inputs[0], (x.attrs["order"][axis] for axis in order))
    if sum(size != 1 for size in x.shape) <= 1:
        return reshape(x, node.shape)
    return (source := _before_broadcast(x)) and broadcast_to(transpose(source, order), node.shape)


@simplifies("reverse")
def plain_reverse(node: Value) -> Value | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    if x.shape[axis] == 1:
        return x
    if x.op == "reverse" and x.attrs == node.attrs:
        return x.inputs[0]
    return (source := _before_broadcast(x)) and broadcast_to(reverse(source, axis), node.shape)


@simplifies("slice")
def plain_slice(node: Value) -> Value | None:
    (x,), start, stop, step = node.inputs, node.attrs["start"], node.attrs["stop"], node.attrs["step"]
    if node.shape == x.shape:
        return x
    if any(size == 1 and stride != 1 for size, stride in zip(node.shape, step)):
        cuts = [(a + 1, 1) if size == 1 else (b, stride) for a, b, stride, size in zip(start, stop, step, node.shape)]
        return slice_(x, start, *zip(*cuts))
    if x.op == "slice":
        first = [a + b * stride for a, b, stride in zip(x.attrs["start"], start, x.attrs["step"])]
        strides = [a * b for a, b in zip(x.attrs["step"], step)]
        last = [a + (size - 1) * stride + 1 for a, size, stride in zip(first, node.shape, strides)]
        return slice_(x.inputs[0], first, last, strides)
    if source := _before_broadcast(x):
        kept = [(0, 1, 1) if size == 1 else cut for size, cut in zip(source.shape, zip(start, stop, step))]
        return broadcast_to(slice_(source, *zip(*kept)), node.shape)
    return None


@simplifies("slice")
def slice_of_one_part(node: Value) -> Value | None:
    (x,), start, stop = node.inputs, node.attrs["start"], node.attrs["stop"]
    if x.op != "concatenate":
        return None
    axis, offset = x.attrs["axis"], 0
    for part in x.inputs:
        first, last = start[axis] - offset, stop[axis] - offset
        if dims.at_most(0, first) and dims.at_most(last, part.shape[axis]):
            return slice_(part, dims.replaced(start, axis, first), dims.replaced(stop, axis, last), node.attrs["step"])
        offset += part.shape[axis]
    return None


@simplifies("concatenate")
def plain_concatenation(node: Value) -> Value | None:
    axis = node.attrs["axis"]
    parts = [x for x in node.inputs if x.shape[axis] != 0] or [node.inputs[0]]
    if len(parts) == 1:
        return parts[0]
    return concatenate(parts, axis) if len(parts) < len(node.inputs) else None


@simplifies("pad")
def plain_pad(node: Value) -> Value | None:
    x, fill = node.inputs
    if node.shape == x.shape:
        return x
    if x.size == 0 or (x.scalar is not None and x.scalar == fill.scalar):
        return broadcast_to(fill, node.shape)
    if x.op == "pad" and x.inputs[1] is fill:
        amounts = {side: tuple(a + b for a, b in zip(x.attrs[side], node.attrs[side])) for side in ("low", "high")}
        return make("pad", *x.inputs, **amounts)
    return None


@simplifies("update_slice")
def whole_or_no_update(node: Value) -> Value | None:
    x, update, _ = node.inputs
    return update if update.shape == x.shape else x if update.size == 0 else None


@simplifies("update_slice")
def update_of_a_fill(node: Value) -> Value | None:
    """An unrolled scan writes its results into zeros, one after the other. That is one concatenation."""
    x, update, start = node.inputs
    axes = [axis for axis, size in enumerate(x.shape) if size != update.shape[axis]]
    if len(axes) != 1 or not start.is_constant or dims.is_symbolic(x.shape[axes[0]] - update.shape[axes[0]]):
        return None
    (axis,) = axes
    at = min(max(int(start.data[axis]), 0), x.shape[axis] - update.shape[axis])
    parts = x.inputs if x.op == "concatenate" and x.attrs["axis"] == axis else (x,)
    for i, part in enumerate(parts):
        end = at + update.shape[axis]
        if part.op == "broadcast" and dims.at_most(0, at) and dims.at_most(end, part.shape[axis]):
            around = slice_axis(part, axis, 0, at), update, slice_axis(part, axis, end, part.shape[axis])
            return concatenate([*parts[:i], *around, *parts[i + 1 :]], axis)
        at -= part.shape[axis]
    return None


@simplifies("gather")
def gather_of_repeats(node: Value) -> Value | None:
    (x, index), axis = node.inputs, node.attrs["axis"]
    if (row := _before_broadcast(x) or x).shape[axis] == 1:
        return broadcast_to(reshape(row, dims.replaced(row.shape, axis, *(1,) * index.rank)), node.shape)
    if source := _before_broadcast(index):
        return broadcast_to(gather(x, source, axis), node.shape)
    if source := _before_broadcast(x):
        return broadcast_to(gather(source, index, axis), node.shape)
    if x.op == "cast" and x.inputs[0].is_constant and x.inputs[0].dtype.name in ("int8", "uint8", "int16"):
        return cast(gather(x.inputs[0], index, axis), x.dtype)
    return None


@simplifies("gather")
def gather_of_a_range(node: Value) -> Value | None:
    """Evenly spaced indices are a slice."""
    (x, index), axis = node.inputs, node.attrs["axis"]
    found = _progression(index)
    if found is None:
        return None
    start, step = found
    end = start + (index.size - 1) * step
    if step < 0:
        return reshape(reverse(slice_axis(x, axis, end, start + 1, -step), axis), node.shape)
    return reshape(slice_axis(x, axis, start, end + 1, step), node.shape)


def _progression(index: Value) -> tuple[dims.Dim, int] | None:
    """The first of the flattened indices and the step between them, if there is one."""
    if index.op == "reshape":
        index = index.inputs[0]
    if index.op == "iota":
        return 0, 1
    if index.op == "add" and index.inputs[0].op == "iota" and not index.inputs[1].rank:
        offset = index.inputs[1].known
        return None if offset is None else (offset.item(), 1)
    if index.op == "sizes" and index.size == 1:
        return index.attrs["sizes"][0], 1
    if not index.is_constant:
        return None
    flat = index.data.ravel()
    steps = np.unique(np.diff(flat)).tolist() or [1]
    return (int(flat[0]), steps[0]) if len(steps) == 1 and steps[0] else None


@simplifies(*REDUCTIONS, "mean")
def plain_reduction(node: Value) -> Value | None:
    (x,) = node.inputs
    axes = tuple(axis for axis in node.attrs["axes"] if x.shape[axis] != 1)
    if not axes:
        return x
    if x.size == 0 and node.op != "mean":
        return full(node.shape, identity(REDUCTIONS[node.op], x.dtype), x.dtype)
    source = _before_broadcast(x)
    if source and (node.op not in ("sum", "product") or all(source.shape[axis] != 1 for axis in axes)):
        return broadcast_to(rebuild(node, [source]), node.shape)
    return rebuild(node, [x], axes=axes) if axes != node.attrs["axes"] else None


@simplifies("matmul")
def degenerate_product(node: Value) -> Value | None:
    x, y = node.inputs
    if node.attrs:
        return None
    if x.shape[-1] == 0:
        return full(node.shape, 0, node.dtype)
    return x * y if x.shape[-1] == 1 else None


@simplifies("result")
def settled_branch(node: Value) -> Value | None:
    if node.inputs[0].op != "if":
        return None
    branch, index = Branch.of(node.inputs[0].inputs), node.attrs["index"]
    if branch.condition.scalar is None and branch.if_true[index] is not branch.if_false[index]:
        return None
    return (branch.if_true if branch.condition.scalar else branch.if_false)[index]
