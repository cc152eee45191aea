"""Unrolls loops and turns branches into selects, for a device that has no control flow."""

from collections.abc import Callable
from functools import cache

from jax2tflite.emitter.ir import Program, Rules, Value, Values, b, rule, walk
from jax2tflite.emitter.ir.loops import unrolled
from jax2tflite.emitter.ir.ops import If, Result, While

MOST_OPS = 20_000
"""The most ops that one unrolled loop may have."""


def flatten(program: Program) -> Program:
    """Repeats, since an inner loop's iteration count may be constant only once the outer loop is unrolled."""
    while (flatter := Rules(_straight, once=True)(program, results=cache(_results))) is not program:
        program = flatter
    return program


@rule
def _straight(node: Result, *, results: Callable[[Value], Values | None]) -> Value | None:
    return b.broadcast_to(found[node.index], node.shape) if (found := results(node.control)) else None


def _results(control: Value) -> Values | None:
    if isinstance(control, While):
        body = walk([control.condition, *control.following], lambda x: x.free.isdisjoint(control.variables))
        return unrolled(control, MOST_OPS // len(body)) if body else None
    assert isinstance(control, If)
    if any(isinstance(x, While) for x in walk([*control.if_true, *control.if_false])):
        return None  # a loop in the branch that is not taken might never end
    return [b.where(control.condition, *pair) for pair in zip(control.if_true, control.if_false)]
