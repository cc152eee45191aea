"""Recognizes what the region of a reduction, window or scatter computes."""

from collections.abc import Callable

from jax2tflite.emitter.ir import Value, Values, ops

Combiner = Callable[..., Values]
"""From the values so far and as many new ones, to the next values so far."""

REPLACE = Value
"""In the place of an op: the new value replaces the old."""


def traced(combiner: Combiner, operands: Values) -> tuple[Values, Values, Values]:
    """Scalars that stand for the old and for the new values, and the results in terms of them."""
    old, new = ([ops.Variable((), x.dtype) for x in operands] for _ in range(2))
    return old, new, combiner(*old, *new)


def simple_ops(combiner: Combiner, operands: Values) -> list[type[Value]] | None:
    """For each operand the one op that combines it, or REPLACE. None if any is combined in another way."""
    found = []
    for old, new, result in zip(*traced(combiner, operands)):
        if result is not new and not (isinstance(result, ops.Monoid) and set(result.inputs) == {old, new}):
            return None
        found.append(REPLACE if result is new else type(result))
    return found
