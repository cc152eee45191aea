"""Brings each op within the rank that its kernel takes, by merging neighbouring axes that it treats alike.

Past these ranks tflite-runtime 2.14 aborts the process.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Shape
from jax2tflite.emitter.ir.graph import OPS, Value, make
from jax2tflite.emitter.ir.ops import REDUCTIONS
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate

BROADCASTING = 4
_MOVING = 5


def limit_ranks(program: Program, most: int = _MOVING) -> Program:
    """`most` is for the ops that do not broadcast. A device may take fewer axes than the CPU does."""
    return translate(program, lambda node, inputs: _limited(rebuild(node, inputs), most))


def _limited(node: Value, most: int) -> Value:
    if node.op == "atan2":  # its kernel does not broadcast, and does not say so
        return rebuild(node, (_limited(b.broadcast_to(x, node.shape), most) for x in node.inputs))
    if node.op == "transpose":
        return _transpose(node, most)
    if node.op in OPS and OPS[node.op].elementwise and len(node.inputs) > 1 and node.rank > BROADCASTING:
        return _elementwise(node, most)
    limited = dict.fromkeys((*REDUCTIONS, "mean"), _reduction) | {
        "broadcast": _broadcast,
        "slice": _per_axis,
        "pad": _per_axis,
        "update_slice": _update,
        "matmul": _matmul,
    }
    return limited[node.op](node, most) if node.op in limited and node.rank > most else node


def _runs(shape: Shape, kinds: Sequence[Hashable]) -> list[list[int]]:
    """Neighbouring axes of one kind. Those of size 1 are left out."""
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(dims.product(shape[axis] for axis in run) for run in runs) if shape else ()


def _elementwise(node: Value, most: int) -> Value:
    inputs = node.inputs

    def runs() -> list[list[int]]:
        return _runs(node.shape, list(zip(*([size == 1 for size in x.shape] for x in inputs if x.rank))))

    if len(runs()) > BROADCASTING:
        inputs = tuple(_limited(b.broadcast_to(x, node.shape), most) if x.rank else x for x in inputs)
    return b.reshape(rebuild(node, (b.reshape(x, _merged(x.shape, runs())) for x in inputs)), node.shape)


def _broadcast(node: Value, most: int) -> Value:
    x = b.reshape(node.inputs[0], node.inputs[0].shape or (1,) * node.rank)
    runs = _runs(node.shape, [size == 1 for size in x.shape])
    x, shape = b.reshape(x, _merged(x.shape, runs)), _merged(node.shape, runs)
    if len(runs) <= most:
        return b.reshape(b.broadcast_to(x, shape), node.shape)
    for axis, size in enumerate(shape):
        around = _around(x, axis)
        if x.shape[axis] == 1:
            x = b.reshape(
                b.broadcast_to(around, dims.replaced(around.shape, 1, size)), dims.replaced(x.shape, axis, size)
            )
    return b.reshape(x, node.shape)


def _around(x: Value, axis: int) -> Value:
    return b.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


def _per_axis(node: Value, _: int) -> Value:
    x, *rest = node.inputs
    for axis in range(node.rank):
        if node.shape[axis] != x.shape[axis]:
            around = _around(x, axis)
            idle = {"stop": around.shape, "step": (1, 1, 1)}
            attrs = {name: dims.replaced(idle.get(name, (0, 0, 0)), 1, each[axis]) for name, each in node.attrs.items()}
            x = b.reshape(make(node.op, around, *rest, **attrs), dims.replaced(x.shape, axis, node.shape[axis]))
    return x


def _reduction(node: Value, most: int) -> Value:
    (x,), axes = node.inputs, node.attrs["axes"]
    runs = _runs(x.shape, [axis in axes for axis in range(x.rank)])
    x, merged_axes = b.reshape(x, _merged(x.shape, runs)), tuple(i for i, run in enumerate(runs) if run[0] in axes)
    if x.rank <= most:
        return b.reshape(make(node.op, x, axes=merged_axes), node.shape)
    for axis in merged_axes:
        x = b.reshape(make(node.op, _around(x, axis), axes=(1,)), dims.replaced(x.shape, axis, 1))
    return b.reshape(x, node.shape)


def _update(node: Value, _: int) -> Value:
    x, update, start = node.inputs
    # An axis that the update spans joins the one before it.
    firsts = [axis for axis in range(node.rank) if not axis or update.shape[axis] != x.shape[axis]]
    runs = [range(first, last) for first, last in itertools.pairwise([*firsts, node.rank])]
    scales = b.vector(dims.product(x.shape[axis] for axis in run[1:]) for run in runs)
    limits = b.vector(x.shape[first] - update.shape[first] for first in firsts)
    corner = b.clip(b.gather(start, b.vector(firsts)), 0, limits) * scales
    merged = (b.reshape(each, _merged(each.shape, runs)) for each in (x, update))
    return b.reshape(make("update_slice", *merged, corner), node.shape)


def _matmul(node: Value, most: int) -> Value:
    batch = node.shape[:-2]

    def flattened(x: Value) -> Value:
        if dims.product(x.shape[:-2]) != 1:
            x = _limited(b.broadcast_to(x, batch + x.shape[-2:]), most)
        return b.reshape(x, (dims.product(x.shape[:-2]), *x.shape[-2:]))

    return b.reshape(rebuild(node, map(flattened, node.inputs)), node.shape)


def _transpose(node: Value, most: int) -> Value:
    (x,) = node.inputs
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    order = [kept.index(axis) for axis in node.attrs["order"] if axis in kept]
    if order == sorted(order):
        return b.reshape(x, node.shape)
    if node.rank <= BROADCASTING:
        return node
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
