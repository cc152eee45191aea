"""Unrolls loops and turns branches into selects, for a device that has no control flow."""

from jax2tflite.emitter.ir import Program, Value, Values, b, walk
from jax2tflite.emitter.ir.loops import unrolled
from jax2tflite.emitter.ir.ops import If, While
from jax2tflite.emitter.passes.loops.inlining import MOST_OPS, inline_control_flow


def flatten(program: Program) -> Program:
    return inline_control_flow(program, _results)


def _results(control: Value) -> Values | None:
    if isinstance(control, While):
        body = walk([control.condition, *control.following], lambda x: x.free.isdisjoint(control.variables))
        return unrolled(control, MOST_OPS // len(body)) if body else None
    assert isinstance(control, If)
    if any(isinstance(x, While) for x in walk([*control.if_true, *control.if_false])):
        return None  # a loop in the branch that is not taken might never end
    return [b.where(control.condition, *pair) for pair in zip(control.if_true, control.if_false)]
