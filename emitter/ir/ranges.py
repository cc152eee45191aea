"""Range analysis: the least and the greatest that an integer or boolean value can be."""

from __future__ import annotations

from collections.abc import Callable

from jax2tflite.emitter.ir import dims, dtypes
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.graph import Value, is_discrete, walk
from jax2tflite.emitter.ir.ops import MOVEMENT

Bounds = tuple[Dim, Dim]


def bounds(x: Value) -> Bounds:
    for node in walk([x], lambda each: each.bounds is not None or not is_discrete(each)):
        least, greatest = dtypes.limits(node.dtype)
        found = _derived(node)
        # A symbolic bound counts the elements of tensors, which 32 bits can do.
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
    if node.is_constant:
        data = node.data.astype("i1") if dtypes.bits(node.dtype) < 8 else node.data
        return (int(data.min()), int(data.max())) if data.size else None
    if node.op == "sizes":
        return _hull(*((size, size) for size in node.attrs["sizes"]))
    if node.op == "iota":
        return 0, node.shape[0] - 1
    if node.op in ("argmax", "argmin", "top_k"):
        return 0, node.inputs[0].shape[node.attrs.get("axis", -1)] - 1
    ranges = [x.bounds for x in node.inputs if x.bounds is not None]
    if len(ranges) < len(node.inputs):
        return None
    if node.op in MOVEMENT or node.op in ("cast", "bitcast", "max", "min"):
        keeps_values = node.op != "bitcast" or node.shape == node.inputs[0].shape
        return _hull(*ranges[: MOVEMENT.get(node.op, 1)]) if keeps_values else None
    if node.op == "shift_right_unsigned":
        unsigned = ranges[0] if _at_most(0, ranges[0][0]) else (0, 2 ** dtypes.bits(node.dtype) - 1)
        return _shift_right(unsigned, ranges[1])
    rule = _RULES.get(node.op)
    # Arithmetic on a symbolic size and a value that may be anything can wrap around.
    ends = [end for pair in ranges for end in pair]
    may_wrap = not dims.is_static(ends) and any(not dims.is_symbolic(end) and abs(end) > 2**24 for end in ends)
    return rule(*ranges) if rule and not (may_wrap and node.op in ("add", "sub", "mul")) else None


def _maximum(x: Bounds, y: Bounds) -> Bounds | None:
    high = _hull((0, x[1]), (0, y[1]))
    return high and (y[0] if _at_most(x[0], y[0]) else x[0], high[1])


def _minimum(x: Bounds, y: Bounds) -> Bounds | None:
    low = _hull((x[0], 0), (y[0], 0))
    return low and (low[0], x[1] if _at_most(x[1], y[1]) else y[1])


def _natural(rule: Callable[[Bounds, Bounds], Bounds | None]) -> Callable[[Bounds, Bounds], Bounds | None]:
    """A rule that holds for operands that are static and not negative."""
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


_either = _natural(lambda x, y: (0, 2 ** max(x[1], y[1]).bit_length() - 1))

_RULES: dict[str, Callable[..., Bounds | None]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "neg": lambda x: (-x[1], -x[0]),
    "mul": lambda x, y: _hull(*((a * b, a * b) for a in x for b in y)),
    "div": _quotient,
    "floor_div": _quotient,
    "floor_mod": lambda x, y: (0, y[1] - 1) if _at_most(1, y[0]) else None,
    "maximum": _maximum,
    "minimum": _minimum,
    "select": lambda _, x, y: _hull(x, y),
    "and": _and,
    "or": _either,
    "xor": _either,
    "shift_right": _shift_right,
}
