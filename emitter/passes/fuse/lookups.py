"""Expressions of the rows that one index takes from constant tables, which can be computed on the tables instead."""

import dataclasses
import functools
from typing import Self

from jax2tflite.emitter.ir import Value, b, dims, ops

_MOST_OPS = 48


@dataclasses.dataclass(frozen=True)
class Lookup:
    tables: list[Value]
    """Constants, or values computed from constants alone."""
    index: Value
    length: int
    """The tables' number of rows."""
    mask: Value | None
    """For each index, whether it takes the tables' rows, or fill values."""

    @classmethod
    def of(cls, node: Value) -> Self | None:
        """None if `node` reads anything but such rows and constants."""
        gathers, masks, pending, seen = list[ops.Gather](), set[Value](), [node], set[Value]()
        while pending and len(seen) < _MOST_OPS:
            if (x := pending.pop()).is_constant or x in seen:
                continue
            seen.add(x)
            if isinstance(x, ops.Gather) and x.x.is_fixed and x.axis == 0:
                gathers.append(x)
            elif isinstance(x, ops.Select) and x.no.scalar is not None:
                masks.add(b.reshape(x.condition, (x.condition.size,)))
                pending.append(x.yes)
            elif isinstance(x, ops.Elementwise | ops.Reshape | ops.Concatenate | ops.Gather | ops.Slice):
                pending += x.inputs
            else:
                return None
        if pending or len(masks) > 1 or len(lookups := {(x.index, x.x.shape[0]) for x in gathers}) != 1:
            return None
        found = cls([x.x for x in gathers], *lookups.pop(), next(iter(masks), None))
        return found if found.index.size != 0 and found.split(node.shape) else None

    def split(self, shape: dims.Shape) -> tuple[dims.Shape, dims.Shape] | None:
        """The axes that count the indices, and those of one row."""
        cuts = (at for at in range(len(shape) + 1) if dims.product(shape[:at]) == self.index.size)
        return next(((shape[:at], shape[at:]) for at in cuts if dims.is_static(shape[at:])), None)

    def rebuilt(self, node: Value, is_valid: bool) -> Value | None:
        """`node` as a matrix: with a row for each row of the tables, or else with one row, of the fill values."""
        count = self.length if is_valid else 1

        def operand(x: Value, outer: dims.Shape) -> Value | None:
            leading, row = x.shape[: len(outer)], x.shape[len(outer) :]
            if x.is_constant:
                return b.reshape(x, (1, *row) if x.rank else ()) if dims.product(leading) == 1 else None
            return b.reshape(found, (count, *row)) if leading == outer and (found := rebuild(x)) else None

        @functools.cache
        def rebuild(x: Value) -> Value | None:
            if not (parts := self.split(x.shape)):
                return None
            outer, row = parts
            merged = len(outer) - 1
            match x:
                case ops.Gather(table, axis=0) if table.is_fixed:
                    return b.slice_axis(table, 0, 0, count)
                case ops.Select(mask, yes, no) if mask.shape == (*outer, *[1] * len(row)) and yes.shape == x.shape:
                    return operand(yes, outer) if is_valid else b.broadcast_to(no, (count, *row))
                case ops.Reshape(y):
                    return rebuild(y)
                case ops.Select():
                    return None
                case ops.Gather(y, positions, axis) if positions.is_constant and axis > merged:
                    return (z := operand(y, outer)) and b.gather(z, positions, axis - merged)
            if len(operands := [z for y in x.inputs if (z := operand(y, outer))]) < len(x.inputs):
                return None
            match x:
                case ops.Concatenate(axis=axis) if axis > merged:
                    return x.on(operands, axis=axis - merged)
                case ops.Slice(_, start, stop, step):
                    start, stop, step = (each[len(outer) :] for each in (start, stop, step))
                    return b.slice_(operands[0], (0, *start), (count, *stop), (1, *step))
            return x.on(operands) if isinstance(x, ops.Elementwise) else None

        return b.reshape(found, (count, found.size // count)) if (found := rebuild(node)) else None
