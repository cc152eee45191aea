"""Recognizes what the region of a reduction, window or scatter computes."""

from collections.abc import Callable

from jax2tflite.emitter.ir import Value, Values, ops

Combiner = Callable[..., Values]
"""Maps the accumulators and as many new values to the next accumulators."""

REPLACE = Value
"""A marker used in place of an op: the new value replaces the old."""


def traced(combiner: Combiner, operands: Values) -> tuple[Values, Values, Values]:
    """Trace a combiner on scalar variables. Returns the old values, the new values and the results."""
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
