"""Gives every computed tensor four axes, by axes of size 1 in front.

The GPU accelerator holds a tensor as an image. It takes the first axis of a smaller one for the batch, but lays out
constants, paddings and axes as if the missing axes came first. With four axes the two agree.
"""

from collections.abc import Iterable

from jax2tflite.emitter.ir import Value, b, dims, ops, rule

AXES = 4

_Liftable = ops.Elementwise | ops.Bitcast | ops.Movement | ops.Reduction | ops.Cumsum | ops.AlongRows
_NEUTRAL = {"start": 0, "stop": 1, "step": 1, "low": 0, "high": 0, "shape": 1}


@rule
def as_image(node: _Liftable | ops.MatrixProduct | ops.Dense) -> Value | None:
    if isinstance(node, ops.Reshape | ops.UpdateSlice) or not can_lift([node, *node.inputs]):
        return None
    if isinstance(node, ops.Gather):
        x, index = b.with_rank(node.x, AXES), b.reshape(node.index, (node.index.size,))
        return b.reshape(b.gather(x, index, node.axis + AXES - node.x.rank), node.shape)
    if isinstance(node, ops.Bitcast) and node.x.shape != node.shape:
        return None
    added, count = AXES - node.rank, 1 if isinstance(node, ops.Dense | ops.Pad) else None
    lifted = [x if x.is_constant and not x.rank else b.with_rank(x, AXES) for x in node.inputs[:count]]
    if isinstance(node, ops.Broadcast | ops.Slice | ops.Transpose | ops.Pad):
        lifted[0] = b.with_rank(lifted[0], AXES)
    changes = {name: _shifted(name, each, added) for name, each in node.attributes.items()}
    return b.reshape(node.on([*lifted, *node.inputs[len(lifted) :]], **changes), node.shape)


def can_lift(values: Iterable[Value]) -> bool:
    """A reshape with two symbolic sizes would need them computed."""
    return all(x.rank <= AXES and sum(map(dims.is_symbolic, x.shape)) < 2 for x in values)


def _shifted(name: str, attribute: object, added: int) -> object:
    match name, attribute:
        case "axis", int(axis):
            return axis + added
        case "axes" | "order", tuple(axes):
            return (*range(added * (name == "order")), *(axis + added for axis in axes))
        case _, tuple(sizes) if name in _NEUTRAL:
            return (_NEUTRAL[name],) * added + sizes
    return attribute
