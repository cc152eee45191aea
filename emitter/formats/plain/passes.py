"""What every plain-TensorFlow format needs: TF ops as values, and the passes that decompose XLA's own ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax2tflite.emitter.backends.tensorflow.ops import Raw
from jax2tflite.emitter.ir import Program, Rules, Value, b, rule
from jax2tflite.emitter.ir.ops import Activated, Gelu, UpdateSlice
from jax2tflite.emitter.ir.rewrite import Rule
from jax2tflite.emitter.passes import Pass, Stage, run
from jax2tflite.emitter.passes.legalize import ranks, sizes
from jax2tflite.schemas import Options

_PLAIN, _SIZED = Stage("plain"), Stage("sized", is_simplified=False)


def raw(name: str, like: Value, **arguments: Any) -> Value:
    """`tf.raw_ops.<name>(**arguments)`, whose result has the shape and type of `like`."""
    tensors = {key: x for key, x in arguments.items() if isinstance(x, Value)}
    settings = tuple((key, x) for key, x in arguments.items() if key not in tensors)
    return Raw(tuple(tensors.values()), tuple(tensors), name, settings, like.shape, like.dtype)


def finished(
    program: Program, steps: Mapping[str, Sequence[Rule]], last: Callable[..., Program] | None = None
) -> Program:
    """The program as a `GraphBuilder` takes it. Each step is a pass, so a rule may make what a later one rewrites.

    `last` also sees the arithmetic on sizes, and nothing simplifies what it makes.
    """
    rewrites = [Pass(name, _PLAIN, Rules(*rules, once=True)) for name, rules in steps.items()]
    sizing = [
        Pass("limit ranks", _SIZED, ranks.limit_ranks),
        Pass("add size operands", _SIZED, sizes.add_sizes),
        *([Pass("rewrite last", _SIZED, last)] if last else []),
    ]
    return run(sizing, run(rewrites, [program], Options()), Options())[0]


def corner(x: Value, update: Value, start: Value) -> list[Value]:
    """The clamped start of an `update_slice` along each axis."""
    return [b.clip(first, 0, whole - part) for first, whole, part in zip(b.unstack(start, 0), x.shape, update.shape)]


@rule
def _update_slice(node: UpdateSlice) -> Value:
    """Only XLA has this op. Each element looks up whether the update covers it, and with what."""
    (x, update, start), inside = node.inputs, None
    for axis, (first, whole, part) in enumerate(zip(corner(x, update, start), x.shape, update.shape)):
        if part != whole:
            position = b.iota(whole) - first
            nearest = b.clip(position, 0, part - 1)
            covered = b.place_axes(b.equal(position, nearest), [axis], x.rank)
            inside = inside & covered if inside else covered
            update = update if part == 1 else b.gather(update, nearest, axis)
    return b.where(inside, update, x) if inside else update


@rule
def _gelu(node: Gelu) -> Value:
    """`tf.nn.gelu` uses Erfc, which tf2onnx and TF.js lack."""
    x = node.x
    if node.approximate:
        return x * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)
    return x * (raw("Erf", x, x=x * math.sqrt(0.5)) * 0.5 + 0.5)


@rule
def _unfused(node: Activated) -> Value:
    return node.activation(node.arithmetic(node.x, node.y))


PLAIN = {"decompose fused ops": [_update_slice, _gelu, _unfused]}
