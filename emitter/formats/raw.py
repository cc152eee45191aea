"""What the rewrites for these formats are made with: a TF op as a value, and a pass from a table of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from jax2tflite.emitter.backends.tf_ops import TF_OPS, Tensor
from jax2tflite.emitter.ir.graph import OPS, Op, Value, make, workspace
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate
from jax2tflite.emitter.passes.ranks import limit_ranks
from jax2tflite.emitter.passes.sizes import add_sizes

Rules = Mapping[str, Callable[..., Value | None]]
"""By op. A rule takes the value, its inputs and its attributes, and returns an equal value, or None to keep it."""


def raw(name: str, like: Value, **arguments: Any) -> Value:
    """`tf.raw_ops.<name>(**arguments)`, whose result has the shape and type of `like`. No rewrite sees into it."""
    tensors = {key: x for key, x in arguments.items() if isinstance(x, Value)}
    settings = tuple((key, x) for key, x in arguments.items() if key not in tensors)
    call = {"name": name, "keywords": tuple(tensors), "settings": settings}
    return make("raw", *tensors.values(), shape=like.shape, dtype=like.dtype, **call)


def _build(*inputs: Tensor, name: str, keywords: tuple[str, ...], settings: Any, **_: Any) -> Tensor:
    return getattr(tf.raw_ops, name)(**dict(zip(keywords, inputs)), **dict(settings))


OPS["raw"] = Op(lambda *_, shape, dtype, **__: (shape, dtype))
TF_OPS["raw"] = _build


def finished(program: Program, *tables: Rules, last: Sequence[Rules] = ()) -> Program:
    """The program as a `GraphBuilder` takes it. Each table is a pass, so a rule may make what a later one rewrites.

    The `last` ones also see the arithmetic on sizes, and nothing simplifies what they make.
    """
    program = reduce(_pass, tables, program)
    with workspace(simplifying=False):
        return reduce(_pass, last, add_sizes(limit_ranks(program)))


def _pass(program: Program, rules: Rules) -> Program:
    def visit(node: Value, inputs: list[Value]) -> Value:
        value = rebuild(node, inputs)
        rule = rules.get(node.op) if value.op == node.op else None
        return (rule and rule(value, *value.inputs, **value.attrs)) or value

    return translate(program, visit)
