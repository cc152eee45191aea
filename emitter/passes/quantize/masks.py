"""Writes masks as selects and minimums, which on integers saturate, and never compute with a huge number."""

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, Program, Rules, Value, b, constant, evaluate, ops, rule
from jax2tflite.emitter.ir.facts import LARGEST
from jax2tflite.emitter.ir.ops import Select
from jax2tflite.emitter.passes.quantize.patterns import MASKED


def simplify_masks(program: Program) -> Program:
    program = Rules(_mask_as_numbers, _arithmetic_on_a_mask, _moved_mask)(program)
    return Rules(_masked_logits)(program)


def _is_two_valued(x: Value) -> bool:
    return isinstance(x, Select) and x.dtype == F32 and x.yes.scalar is not None and x.no.scalar is not None


@rule
def _mask_as_numbers(node: ops.Cast) -> Value | None:
    """Also through integer arithmetic with numbers, as in (1 - mask).astype(float32)."""
    mask = node.x
    while isinstance(mask, ops.Elementwise) and mask.is_discrete and mask.dtype != BOOL:
        mask, *others = [x for x in mask.inputs if x.rank or not x.is_constant]
        if others:
            return None
    if (mask.dtype, node.dtype) != (BOOL, F32):
        return None
    yes, no = evaluate([node], {mask: np.array([True, False])})[0]
    return b.where(mask, yes, no)


@rule
def _arithmetic_on_a_mask(node: ops.Arithmetic) -> Value | None:
    """Such as (1 - mask) * -1e9."""
    match node.inputs:
        case Select(condition, yes, no) as mask, number if _is_two_valued(mask) and number.scalar is not None:
            return b.broadcast_to(b.where(condition, node.on([yes, number]), node.on([no, number])), node.shape)
        case number, Select(condition, yes, no) as mask if _is_two_valued(mask) and number.scalar is not None:
            return b.broadcast_to(b.where(condition, node.on([number, yes]), node.on([number, no])), node.shape)


@rule
def _moved_mask(node: ops.Reshape) -> Value | None:
    mask = node.x
    is_whole = isinstance(mask, Select) and _is_two_valued(mask) and mask.condition.shape == mask.shape
    return mask.replace(condition=node.replace(x=mask.inputs[0])) if is_whole else None


@rule
def _masked_logits(node: ops.Softmax) -> Value | None:
    masked = _masked(node.x)
    return masked and node.replace(x=masked)


def _masked(logits: Value) -> Value | None:
    """Logits with the same softmax. A masked one is so far below the others that its own value does not matter."""
    match logits:
        case ops.Reshape(inner):
            return (masked := _masked(inner)) and logits.replace(x=masked)
        case Select(ops.Constant() as keep, x, fill) if x.shape == logits.shape and (fill.scalar or 0) <= MASKED:
            return _limited(x, keep.data, fill.scalar)
        case Select(ops.Constant() as drop, fill, x) if x.shape == logits.shape and (fill.scalar or 0) <= MASKED:
            return _limited(x, ~drop.data, fill.scalar)
        case ops.Add(x, bias) if bias.is_constant and x.shape == logits.shape and bias.rank:
            # Where a whole row is masked, adding the mask leaves the differences between its logits.
            if not (kept := bias.data > MASKED).all() and np.any(kept, -1).all():
                return _limited(x + constant(np.where(kept, bias.data, 0), F32), kept, float(bias.data.min()))
        case ops.Add():
            for x, bias in (logits.inputs, logits.inputs[::-1]):
                if _is_two_valued(bias) and x.shape == logits.shape:
                    condition, yes, no = bias.inputs
                    if max(yes.scalar, no.scalar) == 0 and min(yes.scalar, no.scalar) <= MASKED:
                        return b.where(condition, yes if yes.scalar else x, no if no.scalar else x)
    return None


def _limited(x: Value, keep: np.ndarray, fill: float) -> Value:
    return b.minimum(x, constant(np.where(keep, LARGEST, max(fill, -LARGEST)), F32))
