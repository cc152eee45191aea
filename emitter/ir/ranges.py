"""Integer range analysis: the least and the greatest that an integer or boolean value can be."""

import math
from collections.abc import Callable

from jax2tflite.emitter.ir import dims, dtypes, ops
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.value import Value, walk

Bounds = tuple[Dim, Dim]


def bounds(x: Value) -> Bounds:
    for node in walk([x], lambda each: each.bounds is not None or not each.is_discrete):
        least, greatest = dtypes.limits(node.dtype)
        found = _derived(node)
        # A symbolic bound is a count of tensor elements, so it fits in 32 bits.
        fits = found and all(greatest >= 2**31 - 1 if dims.is_symbolic(b) else least <= b <= greatest for b in found)
        node.bounds = found if found and fits and (least < 0 or dims.at_most(0, found[0])) else (least, greatest)
    assert x.bounds is not None, x
    return x.bounds


def within(x: Value, low: Dim, high: Dim) -> bool:
    least, greatest = bounds(x)
    return _at_most(low, least) and _at_most(greatest, high)


def never_above(x: Value, y: Value, gap: int = 0) -> bool:
    """Whether `x + gap <= y` everywhere."""
    return _at_most(bounds(x)[1] + gap, bounds(y)[0])


def common_divisor(x: Value) -> int:
    """A number that provably divides every element. It is 0 if they all are."""
    found: dict[Value, int] = {}
    for node in walk([x], lambda each: not each.is_discrete):
        own = [found.get(each, 1) for each in node.inputs]
        match node:
            case ops.Constant() | ops.Sizes() if node.is_small:
                found[node] = math.gcd(*map(dims.common_divisor, node.data.ravel().tolist()))
            case ops.Movement(sources=sources):
                found[node] = math.gcd(*own[: len(sources)])
            case ops.Maximum() | ops.Minimum() | ops.Select():
                found[node] = math.gcd(*own[-2:])
            case ops.Add() | ops.Sub() | ops.Mul():
                divisor = math.prod(own) if isinstance(node, ops.Mul) else math.gcd(*own)
                may_wrap = bounds(node) == dtypes.limits(node.dtype)
                found[node] = math.gcd(divisor, 2 ** dtypes.bits(node.dtype)) if may_wrap else divisor
    return found.get(x, 1)


def _at_most(a: Dim, b: Dim) -> bool:
    if dims.is_symbolic(a) != dims.is_symbolic(b) and (b >= 2**31 - 1 if dims.is_symbolic(a) else a <= -(2**31)):
        return True
    return dims.at_most(a, b)


def _hull(*ranges: Bounds) -> Bounds | None:
    lows, highs = zip(*ranges)
    low = next((a for a in lows if all(_at_most(a, b) for b in lows)), None)
    high = next((a for a in highs if all(_at_most(b, a) for b in highs)), None)
    return None if low is None or high is None else (low, high)


def _derived(node: Value) -> Bounds | None:
    match node:
        case ops.Constant(data=data):
            data = data.astype("i1") if dtypes.bits(node.dtype) < 8 else data
            return (int(data.min()), int(data.max())) if data.size else None
        case ops.Sizes(sizes):
            return _hull(*((size, size) for size in sizes))
        case ops.Iota(length):
            return 0, length - 1
        case ops.Position(x, axis):
            return 0, x.shape[axis] - 1
        case ops.TopK(x):
            return 0, x.shape[-1] - 1
    ranges = [x.bounds for x in node.inputs if x.bounds is not None]
    if len(ranges) < len(node.inputs):
        return None
    match node:
        case ops.Movement(sources=sources):
            return _hull(*ranges[: len(sources)])
        case ops.Cast() | ops.Max() | ops.Min() | ops.Bitcast(Value(shape=node.shape)):
            return _hull(ranges[0])
        case ops.ShiftRightUnsigned():
            unsigned = ranges[0] if _at_most(0, ranges[0][0]) else (0, 2 ** dtypes.bits(node.dtype) - 1)
            return _shift_right(unsigned, ranges[1])
        case ops.Add() | ops.Sub() | ops.Mul():
            # Arithmetic on a symbolic size and a value that may be anything can wrap around.
            ends = [end for pair in ranges for end in pair]
            if not dims.is_static(ends) and any(not dims.is_symbolic(end) and abs(end) > 2**24 for end in ends):
                return None
    return _RULES[type(node)](*ranges) if type(node) in _RULES else None


def _maximum(x: Bounds, y: Bounds) -> Bounds | None:
    high = _hull((0, x[1]), (0, y[1]))
    return high and (y[0] if _at_most(x[0], y[0]) else x[0], high[1])


def _minimum(x: Bounds, y: Bounds) -> Bounds | None:
    low = _hull((x[0], 0), (y[0], 0))
    return low and (low[0], x[1] if _at_most(x[1], y[1]) else y[1])


def _if_non_negative(rule: Callable[[Bounds, Bounds], Bounds | None]) -> Callable[[Bounds, Bounds], Bounds | None]:
    """Restrict `rule` to operands whose bounds are static and not negative."""
    return lambda x, y: rule(x, y) if dims.is_static((*x, *y)) and x[0] >= 0 and y[0] >= 0 else None


def _and(x: Bounds, y: Bounds) -> Bounds | None:
    caps = [high for low, high in (x, y) if dims.is_static((low, high)) and low >= 0]
    return (0, min(caps)) if caps else None


def _shift_right(x: Bounds, by: Bounds) -> Bounds | None:
    if not dims.is_static((*x, *by)) or by[0] < 0:
        return None
    return min(x[0] >> each for each in by), max(x[1] >> each for each in by)


def _quotient(x: Bounds, y: Bounds) -> Bounds | None:
    return (0, x[1] // y[0]) if _at_most(0, x[0]) and _at_most(1, y[0]) else None


_RULES: dict[type[Value], Callable[..., Bounds | None]] = {
    ops.Add: lambda x, y: (x[0] + y[0], x[1] + y[1]),
    ops.Sub: lambda x, y: (x[0] - y[1], x[1] - y[0]),
    ops.Neg: lambda x: (-x[1], -x[0]),
    ops.Mul: lambda x, y: _hull(*((a * b, a * b) for a in x for b in y)),
    **dict.fromkeys((ops.Div, ops.FloorDiv), _quotient),
    ops.FloorMod: lambda x, y: (0, y[1] - 1) if _at_most(1, y[0]) else None,
    ops.Maximum: _maximum,
    ops.Minimum: _minimum,
    ops.Select: lambda _, x, y: _hull(x, y),
    ops.And: _and,
    **dict.fromkeys((ops.Or, ops.Xor), _if_non_negative(lambda x, y: (0, 2 ** max(x[1], y[1]).bit_length() - 1))),
    ops.ShiftRight: _shift_right,
}
