"""Recognizes a read-modify-write of a window, as in overlap-add, as a scatter that accumulates.

The loop then no longer reads its buffer, so the writes can sink out of it.
"""

from jax2tflite.emitter.ir import F32, I32, Dim, Value, b, constant, rule
from jax2tflite.emitter.ir.ops import Add, Gather, Maximum, Minimum, Reshape, Scatter, Slice, Sub, UpdateSlice
from jax2tflite.emitter.lowering.combiners import REPLACE
from jax2tflite.emitter.passes.loops.writes import as_scatter


@rule
def read_modify_write(node: UpdateSlice | Scatter) -> Value | None:
    write = as_scatter(node) if node.x.free and node.dtype in (F32, I32) else None
    if not write or write.combine is not REPLACE or write.fits.size != 1:
        return None
    if not isinstance(combined := _unshaped(write.updates), Add | Sub | Maximum | Minimum):
        return None
    for old, new in [combined.inputs] if isinstance(combined, Sub) else [combined.inputs, combined.inputs[::-1]]:
        if old.shape == combined.shape and _is_window_of(write, _unshaped(old)):
            combine, new = (Add, -new) if isinstance(combined, Sub) else (type(combined), new)
            updates = b.reshape(b.broadcast_to(new, combined.shape), write.updates.shape)
            return write.replace(updates=updates, combine=combine)
    return None


def _unshaped(x: Value) -> Value:
    return x.x if isinstance(x, Reshape) else x


def _is_window_of(write: Scatter, read: Value) -> bool:
    """Whether `read` holds the elements that `write` replaces, whenever that write is not dropped."""
    if read.shape != write.window:
        return False
    wanted = dict(zip(write.axes, write.starts))
    while read is not write.x:
        for axis, start in (found := run_starts(read)).items():
            room = write.shape[axis] - write.window[axis]
            if axis not in wanted or _unclamped(start, room) is not _unclamped(wanted.pop(axis), room):
                return False
        if not found:
            return False
        read = read.inputs[0]
    return not wanted


def run_starts(read: Value) -> dict[int, Value]:
    """For an op that cuts runs of neighbouring elements from some axes, where each run starts."""
    match read:
        case Slice(x, start, _, step) if set(step) == {1}:
            return {axis: constant(start[axis], I32) for axis, size in enumerate(x.shape) if size != read.shape[axis]}
        case Gather(_, index, axis) if index.shape == (1,):
            return {axis: index}
        case Gather(_, Add(start, offsets), axis) if start.size == 1 and offsets is b.iota(offsets.size):
            return {axis: start}
    return {}


def _unclamped(start: Value, room: Dim) -> Value:
    """Strips the clamps to [0, room]. Two starts in that range are equal if only such clamps tell them apart."""
    while True:
        match start:
            case Reshape(x):
                start = x
            case Maximum(x, limit) | Minimum(x, limit) if limit.known is not None:
                if limit.data.item() != (0 if isinstance(start, Maximum) else room):
                    return start
                start = x
            case _:
                return start
