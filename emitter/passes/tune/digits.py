"""Follows the axes of a tensor back through reshapes and transposes, which may merge, split and reorder them.

An element's index is written in mixed radix. A reshape keeps the list of its digits, and a transpose permutes it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax2tflite.emitter.ir import Dim, Shape, Value, b, dims
from jax2tflite.emitter.ir.ops import Reshape, Transpose


class Digit(NamedTuple):
    size: Dim
    stride: Dim
    """In the tensor from which it is followed."""


Digits = Sequence[Digit]
"""Those of a tensor's index, the most significant first."""


class Untraceable(Exception):
    """The program does something that the analysis cannot follow."""


def digits_of(shape: Shape) -> list[Digit]:
    return [Digit(size, dims.product(shape[axis + 1 :])) for axis, size in enumerate(shape) if size != 1]


def by_axis(digits: Digits, shape: Shape) -> list[list[Digit]]:
    """The digits of each axis. One that spans several axes is split."""
    left, axes = list(digits), [list[Digit]() for _ in shape]
    for size, own in zip(reversed(shape), reversed(axes)):
        while size != 1:
            if not left:
                raise Untraceable
            digit = left.pop()
            if not _divides(digit.size, size):
                if not _divides(size, digit.size):
                    raise Untraceable
                left.append(Digit(digit.size // size, digit.stride * size))
                digit = Digit(size, digit.stride)
            own.insert(0, digit)
            size //= digit.size
    return axes


def before_views(x: Value, digits: Digits) -> tuple[Value, Digits]:
    """The value of which `x` is a reshape or a transpose, and its digits."""
    while isinstance(x, Reshape | Transpose):
        if isinstance(x, Transpose):
            axes = by_axis(digits, x.shape)
            digits = [digit for axis in b.inverse(x.order) for digit in axes[axis]]
        x = x.x
    return x, digits


def before_broadcast(shape: Shape, node: Value, digits: Digits) -> list[Digit]:
    """The digits of an operand of this shape, which is broadcast to `node`."""
    return [digit for size, own in zip(shape, by_axis(digits, node.shape)) if size != 1 for digit in own]


def _divides(part: Dim, whole: Dim) -> bool:
    return bool(whole // part * part == whole)
