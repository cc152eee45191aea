"""Gather, in all its modes, as indexing by arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax2tflite.emitter.ir import I32, Shape, Value, b, dims, dtypes
from jax2tflite.emitter.lowering.registry import lowers, sizes_of


def as_index(x: Value) -> Value:
    """`x` as int32, saturating, so that an index out of range stays out of range."""
    low, high = dtypes.limits(x.dtype)
    return b.cast(b.clip(x, max(low, -(2**31)), min(high, 2**31 - 1)), I32)


def window_starts(
    indices: Value, vector_axis: int, indexed: Sequence[int], batched: Sequence[int], indices_batched: Sequence[int]
) -> tuple[dict[int, Value], Shape]:
    """The windows' start indices along each indexed or batched axis of the operand, and the shape of their grid."""
    if vector_axis == indices.rank:
        indices = b.expand_dims(indices, -1)
    grid = dims.replaced(indices.shape, vector_axis)
    starts = {axis: as_index(start) for axis, start in zip(indexed, b.unstack(indices, vector_axis))}
    for axis, own in zip(batched, indices_batched):
        own -= own > vector_axis
        starts[axis] = b.iota(grid[own], own, len(grid))
    return starts, grid


def index_axes(x: Value, indices: Mapping[int, Value]) -> Value:
    """NumPy's advanced indexing. The result has the indices' common shape, then the axes of `x` not indexed.

    Axes whose indices vary independently are gathered one after the other, so that no product of them is stored.
    """
    indices = {axis: b.broadcast_source(index) or index for axis, index in indices.items()}
    rank = next(iter(indices.values())).rank
    groups: list[tuple[set[int], list[int]]] = []
    for axis, index in indices.items():
        own = {i for i, size in enumerate(index.shape) if size != 1}
        linked = [group for group in groups if group[0] & own]
        groups = [group for group in groups if group not in linked]
        groups.append((own.union(*(group[0] for group in linked)), [axis, *(i for group in linked for i in group[1])]))

    # An axis is labelled by its place in the result, or while it awaits indexing by a negative number.
    rest = b.other_axes(x.rank, indices)
    labels = [~axis if axis in indices else rank + rest.index(axis) for axis in range(x.rank)]
    for varying, axes in groups:
        own_indices = {labels.index(~axis): b.squeeze(indices[axis], *b.other_axes(rank, varying)) for axis in axes}
        x, first = b.gather_points(x, own_indices), min(own_indices)
        labels = [label for i, label in enumerate(labels) if i not in own_indices]
        labels[first:first] = sorted(varying)
    return b.place_axes(x, labels, rank + len(rest))


@lowers("gather")
def gather(x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Shape) -> Value:
    numbers, batched = dimension_numbers, dimension_numbers.operand_batching_dims
    batching = batched, numbers.start_indices_batching_dims
    starts, grid = window_starts(indices, numbers.index_vector_dim, numbers.start_index_map, *batching)
    window_axes = b.other_axes(x.rank, numbers.collapsed_slice_dims, batched)
    places = [*b.other_axes(len(grid) + len(window_axes), numbers.offset_dims), *numbers.offset_dims]
    shape = (*grid, *(slice_sizes[axis] for axis in window_axes))
    if 0 in shape or 0 in x.shape:
        return b.place_axes(b.full(shape, 0, x.dtype), places, len(places))

    # A window that spans its axis cannot move.
    starts = {axis: start for axis, start in starts.items() if slice_sizes[axis] != x.shape[axis]}
    x = b.slice_(x, [0] * x.rank, (x.shape[axis] if axis in starts else slice_sizes[axis] for axis in range(x.rank)))
    sliding, still = [axis for axis in window_axes if axis in starts], b.other_axes(x.rank, starts)
    rank = len(grid) + len(sliding)
    positions = {}
    for axis, start in starts.items():
        start = b.reshape(b.clip(start, 0, x.shape[axis] - slice_sizes[axis]), start.shape + (1,) * len(sliding))
        inside = b.iota(slice_sizes[axis], len(grid) + sliding.index(axis), rank) if axis in sliding else 0
        positions[axis] = start + inside
    picked = index_axes(x, positions) if positions else b.reshape(x, (1,) * rank + x.shape)

    picked = b.squeeze(picked, *(rank + i for i, axis in enumerate(still) if axis not in window_axes))
    order = [*sliding, *(axis for axis in still if axis in window_axes)]
    picked = b.transpose(picked, [*range(len(grid)), *(len(grid) + order.index(axis) for axis in window_axes)])
    return b.place_axes(b.broadcast_to(picked, shape), places, len(places))


@lowers("dynamic_gather")
def gather_of_symbolic_size(x: Value, indices: Value, sizes: Value, *, dimension_numbers: Any) -> Value:
    return gather(x, indices, dimension_numbers=dimension_numbers, slice_sizes=sizes_of(sizes))
