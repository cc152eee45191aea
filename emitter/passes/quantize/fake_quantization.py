"""Recognizes the fake quantization of quantization-aware training by what it computes, since libraries differ.

Before: x + ((clip(round(x / scale), -128, 127) * scale) - x)   After: fake_quantize(x, -128 * scale, 127 * scale)
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Array, Uses, Value, b, ops, rule
from jax2tflite.emitter.ir.facts import LARGEST

_Pointwise = ops.Arithmetic | ops.Activated | ops.Maximum | ops.Minimum | ops.Relu | ops.Round | ops.Floor | ops.Cast
_LONGEST_CHAIN = 24
_Sum = dict[Value | None, float]
"""A linear combination of values, with the constant term under None."""


@rule
def fake_quantization(node: _Pointwise, *, uses: Uses) -> Value | None:
    """Takes the longest chain that is a function of one value, and whose intermediates nothing else reads.

    A shorter chain inside it has become a `FakeQuantize` already.
    """
    found, chain, reads = None, list[Value](), Counter[Value]([node])
    while reads and len(chain) < _LONGEST_CHAIN and not node.is_fixed and node.dtype == F32:
        x = max(reads, key=lambda each: each.height)
        if not _is_link(x) or (x is not node and uses(x) > reads[x] and not isinstance(x, ops.FakeQuantize)):
            break
        chain.insert(0, x)
        del reads[x]
        reads.update(y for y in x.inputs if not y.is_constant)
        rounds = any(isinstance(y, ops.Round | ops.Floor | ops.FakeQuantize) for y in chain)
        if rounds and [y.dtype for y in reads] == [F32]:
            found = _as_fake_quantize(next(iter(reads)), chain) or found
    return found


def _is_link(x: Value) -> bool:
    """Whether a chain may contain `x`. Integer arithmetic may wrap around, and so may a cast between integers."""
    if isinstance(x, ops.Cast):
        return {x.dtype, x.x.dtype} == {F32, I32}
    is_pointwise = isinstance(x, _Pointwise | ops.FakeQuantize) and not any(y.rank for y in x.inputs if y.is_constant)
    return is_pointwise and (x.dtype == F32 or isinstance(x, ops.Maximum | ops.Minimum))


@np.errstate(all="ignore")
def _as_fake_quantize(source: Value, chain: list[Value]) -> Value | None:
    """The chain never decreases, so its values at both ends of each level prove what it is in between."""
    if not (result := _non_decreasing(source, chain)):
        return None
    low, high = result(np.array([-LARGEST, LARGEST]))
    for bits, count in ((8, 255), (8, 254), (16, 65535), (16, 65534)):  # a narrow range lacks the least integer
        scale = (high - low) / count
        if low <= 0 <= high and 0 < scale < np.inf and abs(low / scale - round(low / scale)) < 0.01:
            levels = low + scale * np.arange(-2, count + 3)
            errors = result(levels + scale * np.array([[-0.49], [0.49]])) - np.clip(levels, low, high)
            if np.abs(errors).max() < 0.01 * scale:
                return ops.FakeQuantize(source, float(high - (2**bits - 1) * scale), float(high), bits)
    return None


@rule
def without_zero_point(node: ops.FakeQuantize) -> Value | None:
    """LiteRT's int16 has none, so a lopsided range is clipped on its short side, and gets a coarser scale."""
    x, low, high = node.x, node.low, node.high
    if node.bits != 16 or abs(low + high) < 1.5 * (high - low) / 65535:
        return None
    scale = max(high, -low) / 32767
    return ops.FakeQuantize(b.maximum(x, low) if high > -low else b.minimum(x, high), -32768 * scale, 32767 * scale, 16)


def _non_decreasing(source: Value, chain: list[Value]) -> Callable[[Array], Array] | None:
    """The chain as a function, if it provably never decreases. Sums are kept symbolic, so that `x - x` cancels."""
    sums: dict[Value, _Sum] = {source: {source: 1}}
    steps: dict[Value, list[_Sum]] = {}
    rising: dict[Value | None, int] = {source: 1, None: 0}

    def directions(operands: list[_Sum]) -> set[int]:
        return {int(np.sign(factor)) * rising[x] for each in operands for x, factor in each.items()} - {0}

    for node in chain:
        operands: list[_Sum] = [{None: x.scalar} if x.is_constant else sums[x] for x in node.inputs]
        if isinstance(node, ops.Arithmetic | ops.Activated):
            if not (total := _combined(getattr(node, "arithmetic", type(node)), *operands)):
                return None
            sums[node], operands = total, [total]
        if not isinstance(node, ops.Arithmetic):  # every other op of a chain rises with its operands
            if len(found := directions(operands)) != 1:
                return None
            sums[node], steps[node], rising[node] = {node: 1}, operands, found.pop()

    def result(x: Array) -> Array:
        arrays: dict[Value | None, Any] = {source: x, None: 1}

        def total(each: _Sum) -> Any:
            return sum(factor * arrays[y] for y, factor in each.items())

        for node, operands in steps.items():
            function = node.activation.numpy if isinstance(node, ops.Activated) else node.evaluate
            if isinstance(node, ops.Cast):  # XLA saturates
                function = (lambda y: np.trunc(y).clip(-(2**31), 2**31 - 1)) if node.is_discrete else np.positive
            arrays[node] = function(*(np.asarray(total(each), float) for each in operands))
        return np.asarray(total(sums[chain[-1]]))

    return result if directions([sums[chain[-1]]]) == {1} else None


def _combined(op: type[Value], first: _Sum, second: _Sum) -> _Sum | None:
    if op in (ops.Add, ops.Sub):
        return {x: op.numpy(first.get(x, 0), second.get(x, 0)) for x in first | second}
    if list(second) != [None]:
        return None
    return {x: op.numpy(np.float64(factor), second[None]) for x, factor in first.items()}
