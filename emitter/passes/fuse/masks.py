"""XNNPACK has no select, and the builtin one is slow to broadcast. A small mask can often be added or multiplied."""

import dataclasses
import math

from jax2tflite.emitter.ir import BOOL, F32, Analysis, Program, Rules, Value, b, ops, rule
from jax2tflite.emitter.ir.facts import LARGEST
from jax2tflite.schemas import Options


def mask_by_select(program: Program, options: Options) -> Program:
    return _on_any_input(Rules(_product_as_select, once=True), program, options)


def mask_by_arithmetic(program: Program, options: Options) -> Program:
    return _on_any_input(Rules(_select_as_arithmetic, once=True), program, options)


def _on_any_input(rules: Rules, program: Program, options: Options) -> Program:
    """Run `rules` without assuming finite inputs: a mask may hide NaN even if the outputs are finite."""
    if not program.is_finite or options.takes_finite_inputs:
        return rules(program)
    return dataclasses.replace(rules(dataclasses.replace(program, is_finite=False)), is_finite=True)


@rule
def _product_as_select(node: ops.Mul, *, facts: Analysis) -> Value | None:
    """XLA turns a product with booleans of the same shape into a select, so `log(x) * (x > 0)` is never NaN."""
    for x, mask in (node.inputs, node.inputs[::-1]):
        is_mask = isinstance(mask, ops.Cast) and mask.x.dtype == BOOL and mask.shape == node.shape
        if is_mask and node.dtype == F32 and not facts(x).is_finite:
            return b.where(mask.inputs[0], x, 0)
    return None


@rule
def _select_as_arithmetic(node: ops.Select, *, facts: Analysis, program: Program) -> Value | None:
    mask, yes, no = node.inputs
    keep, x, fill = (mask, yes, no.scalar) if no.scalar is not None else (~mask, no, yes.scalar)
    is_cheap_mask = keep.shape != node.shape or keep.is_constant
    if node.dtype != F32 or fill is None or x.shape != node.shape or not is_cheap_mask:
        return None
    if fill == 0 and any(isinstance(y, ops.FakeQuantize) for y in program.values):
        return None  # a select keeps its operand's trained scale
    if math.isnan(fill):
        return x + b.where(keep, -0.0, fill)
    # It is not enough that `x` is assumed finite: the masked padding of an input may well not be.
    if facts(x).may_be_nan or facts(x).magnitude >= LARGEST:
        return None
    is_absorbed = facts(x).magnitude < abs(fill) * 2**-26
    return (x if is_absorbed else x * b.cast(keep, F32)) + b.where(keep, -0.0, fill)
