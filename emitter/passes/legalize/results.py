"""Copies aliased results: WHILE updates its state in order, which breaks a swap, and IF writes a repeated one once."""

from collections.abc import Sequence

from jax2tflite.emitter.ir import Value, b, rule
from jax2tflite.emitter.ir.ops import If, While


def _distinct(results: Sequence[Value], variables: Sequence[Value] = ()) -> tuple[Value, ...]:
    taken: list[Value] = []
    for position, x in enumerate(results):
        while not x.is_constant and (x in taken or (x in variables and x is not variables[position])):
            x = b.copy(x)
        taken.append(x)
    return tuple(taken)


@rule
def separate_results(node: If | While) -> Value:
    if isinstance(node, If):
        return node.replace(if_true=_distinct(node.if_true), if_false=_distinct(node.if_false))
    return node.replace(following=_distinct(node.following, node.variables))
