"""Vectorizes values over a batch of settings of some variables, as `jax.vmap` does."""

from collections.abc import Mapping

from jax2tflite.emitter.ir import Dim, Value, Values, b, ops, walk, with_origin


def batched(results: Values, given: Mapping[Value, Value]) -> list[Value] | None:
    """Each value in `given` and each result has a leading batch axis. None if some op has no batching rule."""
    new, count = dict(given), next(iter(given.values())).shape[0]

    def whole(x: Value) -> Value:
        return new.get(x) or b.broadcast_to(x, (count, *x.shape))

    for node in walk(results, lambda x: x in given or x.free.isdisjoint(given)):
        with with_origin(node.origin):
            if not (found := _batched(node, [whole(x) for x in node.inputs], [x in new for x in node.inputs], count)):
                return None
        new[node] = b.broadcast_to(found, (count, *node.shape))
    return [whole(x) for x in results]


def _batched(node: Value, inputs: list[Value], varies: list[bool], count: Dim) -> Value | None:
    def widened(x: Value) -> Value:
        return b.reshape(x, (count, *[1] * node.rank)) if x.rank == 1 else x

    x = inputs[0] if inputs else node
    match node:
        case ops.Elementwise():
            return node.on(widened(each) for each in inputs)
        case ops.Broadcast():
            return widened(x)
        case ops.Reshape(shape=shape):
            return b.reshape(x, (count, *shape))
        case ops.Transpose(order=order):
            return b.transpose(x, (0, *(axis + 1 for axis in order)))
        case ops.Slice(_, start, stop, step):
            return b.slice_(x, (0, *start), (count, *stop), (1, *step))
        case ops.Pad(_, fill, low, high) if not varies[1]:
            return ops.Pad(x, fill, (0, *low), (0, *high))
        case ops.Reduction(axes=axes):
            return node.on(inputs, axes=tuple(axis + 1 for axis in axes))
        case ops.Concatenate() | ops.Reverse() | ops.Position() | ops.Cumsum():
            return node.on(inputs, axis=node.axis + 1)
        case ops.Bitcast():
            return node.on(inputs)
        case ops.Matmul():
            return b.matmul(*(new if each else old for new, old, each in zip(inputs, node.inputs, varies)))
        case ops.Gather(source, _, axis) if not varies[0]:
            return b.move_axis(b.gather(source, inputs[1], axis), axis, 0)
        case ops.Gather(_, index, axis) if not varies[1]:
            return b.gather(x, index, axis + 1)
        case ops.Gather(_, index, axis):
            picked = b.gather_points(x, {0: b.iota(count, 0, index.rank + 1), axis + 1: inputs[1]})
            own, before = range(1, index.rank + 1), range(index.rank + 1, index.rank + 1 + axis)
            return b.transpose(picked, [0, *before, *own, *range(before.stop, picked.rank)])
    return None
