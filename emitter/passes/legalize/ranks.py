"""Brings each op within its kernel's maximum rank, by merging adjacent axes that the op treats alike.

Past these ranks tflite-runtime 2.14 aborts the process.
"""

import itertools
from collections.abc import Hashable, Sequence

from jax2tflite.emitter.ir import Program, Rules, Shape, Value, b, dims, ops, rule
from jax2tflite.emitter.ir.ops import Concatenate, Cumsum, Gather, Position, Reverse

_BROADCASTING, _MOVING = 4, 5


def limit_ranks(program: Program, most: int = _MOVING) -> Program:
    """`most` limits the ops that do not broadcast. A device may take fewer axes than the CPU does."""
    return _LIMITED(program, most=most)


def limit_all_ranks(program: Program, most: int) -> Program:
    """Like `limit_ranks`, and also for the ops whose CPU kernels take any rank."""
    return Rules(_rowwise, _along_an_axis, once=True)(limit_ranks(program, most), most=most)


def _broadcast_to(x: Value, shape: Shape, most: int) -> Value:
    x = b.broadcast_to(x, shape)
    return _LIMITED.first(x, {"most": most}) or x


def _runs(shape: Shape, kinds: Sequence[Hashable]) -> list[list[int]]:
    """Groups of adjacent axes of the same kind. Axes of size 1 are left out."""
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(dims.product(shape[axis] for axis in run) for run in runs) if shape else ()


def _around(x: Value, axis: int) -> Value:
    return b.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


@rule
def _whole_operands(node: ops.Atan2, *, most: int) -> Value:
    """The ATAN2 kernel does not broadcast, and does not report an error either."""
    return node.on(_broadcast_to(x, node.shape, most) for x in node.inputs)


@rule
def _elementwise(node: ops.Binary | ops.Select, *, most: int) -> Value | None:
    if node.rank <= _BROADCASTING or isinstance(node, ops.Atan2):
        return None
    inputs = node.inputs

    def runs() -> list[list[int]]:
        return _runs(node.shape, list(zip(*([size == 1 for size in x.shape] for x in inputs if x.rank))))

    if len(runs()) > _BROADCASTING:
        inputs = tuple(_broadcast_to(x, node.shape, most) if x.rank else x for x in inputs)
    return b.reshape(node.on(b.reshape(x, _merged(x.shape, runs())) for x in inputs), node.shape)


@rule
def _broadcast(node: ops.Broadcast, *, most: int) -> Value | None:
    if node.rank <= most:
        return None
    runs = _runs(node.shape, [size == 1 for size in node.compact])
    x, shape = b.reshape(node.x, _merged(node.compact, runs)), _merged(node.shape, runs)
    if len(runs) <= most:
        return b.reshape(b.broadcast_to(x, shape), node.shape)
    for axis, size in enumerate(shape):
        if x.shape[axis] == 1:
            around = _around(x, axis)
            spread = b.broadcast_to(around, dims.replaced(around.shape, 1, size))
            x = b.reshape(spread, dims.replaced(x.shape, axis, size))
    return b.reshape(x, node.shape)


@rule
def _per_axis(node: ops.Slice | ops.Pad, *, most: int) -> Value | None:
    if node.rank <= most:
        return None
    x = node.x
    for axis in range(node.rank):
        if node.shape[axis] != x.shape[axis]:
            around = _around(x, axis)
            defaults, given = {"stop": around.shape, "step": (1, 1, 1)}, node.attributes.items()
            cut = {name: dims.replaced(defaults.get(name, (0, 0, 0)), 1, each[axis]) for name, each in given}
            x = b.reshape(node.replace(x=around, **cut), dims.replaced(x.shape, axis, node.shape[axis]))
    return x


@rule
def _reduction(node: ops.Reduction, *, most: int) -> Value | None:
    if node.rank <= most:
        return None
    runs = _runs(node.x.shape, [axis in node.axes for axis in range(node.rank)])
    x, axes = b.reshape(node.x, _merged(node.x.shape, runs)), [i for i, run in enumerate(runs) if run[0] in node.axes]
    if x.rank <= most:
        return b.reshape(node.replace(x=x, axes=tuple(axes)), node.shape)
    for axis in axes:
        x = b.reshape(node.replace(x=_around(x, axis), axes=(1,)), dims.replaced(x.shape, axis, 1))
    return b.reshape(x, node.shape)


@rule
def _update(node: ops.UpdateSlice, *, most: int) -> Value | None:
    if node.rank <= most:
        return None
    x, update, start = node.inputs
    # An axis that the update spans joins the one before it.
    firsts = [axis for axis in range(node.rank) if not axis or update.shape[axis] != x.shape[axis]]
    runs = [range(first, last) for first, last in itertools.pairwise([*firsts, node.rank])]
    scales = b.vector(dims.product(x.shape[axis] for axis in run[1:]) for run in runs)
    limits = b.vector(x.shape[first] - update.shape[first] for first in firsts)
    corner = b.clip(b.gather(start, b.vector(firsts)), 0, limits) * scales
    merged = [b.reshape(each, _merged(each.shape, runs)) for each in (x, update)]
    return b.reshape(node.on([*merged, corner]), node.shape)


@rule
def _product(node: ops.MatrixProduct, *, most: int) -> Value | None:
    def flattened(x: Value) -> Value:
        if dims.product(x.shape[:-2]) != 1:
            x = _broadcast_to(x, node.shape[:-2] + x.shape[-2:], most)
        return b.reshape(x, (dims.product(x.shape[:-2]), *x.shape[-2:]))

    return b.reshape(node.on(map(flattened, node.inputs)), node.shape) if node.rank > most else None


@rule
def _transpose(node: ops.Transpose, *, most: int) -> Value | None:
    x = node.x
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    order = [kept.index(axis) for axis in node.order if axis in kept]
    if node.is_a_reshape:
        return b.reshape(x, node.shape)
    if node.rank <= _BROADCASTING:
        return None
    # Axes that stay neighbours move as one.
    runs = [[kept[axis] for _, axis in run] for _, run in itertools.groupby(enumerate(order), lambda at: at[1] - at[0])]
    now = sorted(runs)
    if len(runs) <= most:
        return b.reshape(b.transpose(b.reshape(x, _merged(x.shape, now)), map(now.index, runs)), node.shape)
    shape = x.shape
    for place, run in enumerate(runs):
        if (at := now.index(run)) != place:
            blocks = (now[:place], now[place:at], [run], now[at + 1 :])
            x = b.transpose(b.reshape(x, (dims.product(_merged(shape, block)) for block in blocks)), (0, 2, 1, 3))
            now.insert(place, now.pop(at))
    return b.reshape(x, node.shape)


_LIMITED = Rules(
    _whole_operands, _elementwise, _broadcast, _per_axis, _reduction, _update, _product, _transpose, once=True
)


@rule
def _rowwise(node: ops.Unary | ops.AlongRows | ops.Dense, *, most: int) -> Value | None:
    if node.rank <= most:
        return None
    rows = b.reshape(node.x, (dims.product(node.x.shape[:-1]), node.x.shape[-1]))
    return b.reshape(node.replace(x=rows), node.shape)


@rule
def flat_rows(node: ops.Dense) -> Value | None:
    return _rowwise.function(node, most=2)


@rule
def _along_an_axis(node: Concatenate | Reverse | Cumsum | Position | Gather, *, most: int) -> Value | None:
    if max(x.rank for x in (node, *node.inputs)) <= most:
        return None
    if isinstance(node, Gather):
        inputs = [_around(node.x, node.axis), b.reshape(node.index, (node.index.size,))]
    else:
        inputs = [_around(x, node.axis) for x in node.inputs]
    return b.reshape(node.on(inputs, axis=1), node.shape)
