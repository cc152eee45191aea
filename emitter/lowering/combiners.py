"""Recognizes what the region of a reduction, window or scatter computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax2tflite.emitter.ir.graph import Value, placeholder

Combiner = Callable[..., Sequence[Value]]
"""From the values so far and as many new ones, to the next values so far."""

REPLACE = "replace"
_MONOIDS = ("add", "mul", "maximum", "minimum", "and", "or", "xor")


def traced(combiner: Combiner, operands: Sequence[Value]) -> tuple[list[Value], list[Value], Sequence[Value]]:
    """Scalars that stand for the old and for the new values, and the results in terms of them."""
    old, new = ([placeholder("variable", (), x.dtype) for x in operands] for _ in range(2))
    return old, new, combiner(*old, *new)


def simple_ops(combiner: Combiner, operands: Sequence[Value]) -> list[str] | None:
    """For each operand the one op that combines it, or REPLACE. None if any is combined in another way."""
    found = []
    for old, new, result in zip(*traced(combiner, operands)):
        if result is not new and not (result.op in _MONOIDS and set(result.inputs) == {old, new}):
            return None
        found.append(REPLACE if result is new else result.op)
    return found
