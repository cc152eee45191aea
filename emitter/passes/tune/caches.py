"""Lets a KV cache be stored with another layout, or in other parts, than the program uses, at no cost.

The program reads a view of what is stored. These rules move that view past each write, until it cancels against the
view that gives the result. A cache that stacks all layers is split into one for each layer in the same way.

Before: unview(update(view(stored), row))   After: update(stored, unview(row))
"""

from collections.abc import Sequence

from jax2tflite.emitter.ir import Value, b, dims, rule
from jax2tflite.emitter.ir.ops import Concatenate, Gather, Input, Reshape, Slice, Transpose, UpdateSlice


def is_cache(x: Value) -> bool:
    """Whether `x` is an input of more than two axes, or only moves and updates such inputs."""
    while isinstance(x, Reshape | Transpose | Slice | UpdateSlice):
        x = x.x
    return all(map(is_cache, x.parts)) if isinstance(x, Concatenate) else isinstance(x, Input) and x.rank > 2


def _kept_axes(node: Reshape) -> dict[int, int] | None:
    """For a reshape that only adds and drops axes of size 1: maps each other axis's new position to its old one."""
    old, new = ([axis for axis, size in enumerate(x.shape) if size != 1] for x in (node.x, node))
    return dict(zip(new, old)) if [node.x.shape[i] for i in old] == [node.shape[i] for i in new] else None


def _placed(items: Sequence[object], kept: dict[int, int], rank: int, fill: object) -> list[object]:
    by_old = {old: items[new] for new, old in kept.items()}
    return [by_old.get(axis, fill) for axis in range(rank)]


@rule
def update_under_a_view(node: UpdateSlice) -> Value | None:
    if not is_cache(node.x):
        return None
    start = b.unstack(node.start, 0)
    match node.x:
        case Transpose(x, order):
            back = b.inverse(order)
            return b.transpose(b.update_slice(x, b.transpose(node.update, back), [start[i] for i in back]), order)
        case Reshape(x) as view if kept := _kept_axes(view):
            update = b.reshape(node.update, _placed(node.update.shape, kept, x.rank, 1))
            return b.reshape(b.update_slice(x, update, _placed(start, kept, x.rank, 0)), node.shape)
        case Concatenate(parts, axis) if start[axis].scalar is not None and node.shape[axis] == len(parts):
            first = min(max(start[axis].scalar, 0), len(parts) - node.update.shape[axis])
            new, corner = list(parts), dims.replaced(tuple(start), axis, 0)
            for i in range(node.update.shape[axis]):
                new[first + i] = b.update_slice(parts[first + i], b.slice_axis(node.update, axis, i, i + 1), corner)
            return b.concatenate(new, axis)


@rule
def rows_under_a_view(node: Gather) -> Value | None:
    """`.at[].set` reads the row that it replaces."""
    if not is_cache(node.x) or node.index.rank != 1:
        return None
    match node.x:
        case Transpose(x, order):
            return b.transpose(b.gather(x, node.index, order[node.axis]), order)
        case Reshape(x) as view if node.axis in (kept := _kept_axes(view) or {}):
            return b.reshape(b.gather(x, node.index, kept[node.axis]), node.shape)
        case Concatenate(parts, axis) if axis != node.axis:
            return b.concatenate([node.replace(x=part) for part in parts], axis)


@rule
def stack_last(node: Reshape | Transpose | Slice) -> Value | None:
    if not isinstance(node.x, Concatenate) or not is_cache(node.x):
        return None
    parts, axis = node.x.parts, node.x.axis
    match node:
        case Transpose(order=order):
            return b.concatenate([b.transpose(part, order) for part in parts], order.index(axis))
        case Reshape() if kept := _kept_axes(node):
            place = next(new for new, old in kept.items() if old == axis)
            return b.concatenate([b.reshape(x, dims.replaced(node.shape, place, x.shape[axis])) for x in parts], place)
        case Slice(x, start, stop, step) if x.shape[axis] == len(parts):
            bounds = [dims.replaced(each, axis, one) for each, one in ((start, 0), (stop, 1), (step, 1))]
            return b.concatenate([b.slice_(x, *bounds) for x in parts[start[axis] : stop[axis] : step[axis]]], axis)


@rule
def one_transpose(node: Transpose) -> Value | None:
    """Sink a reshape that only adds or drops axes of size 1 below a transpose, so that transposes meet."""
    if not isinstance(view := node.x, Reshape) or not is_cache(view) or not (kept := _kept_axes(view)):
        return None
    moved = [kept[axis] for axis in node.order if axis in kept]
    order = list(range(view.x.rank))
    for place, axis in zip(sorted(moved), moved):
        order[place] = axis
    return b.reshape(b.transpose(view.x, order), node.shape)
