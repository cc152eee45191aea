"""Recognizes the fake quantization of quantization-aware training by what it computes, since libraries differ.

Before: x + ((clip(round(x / scale), -128, 127) * scale) - x)   After: fake_quantize(x, -128 * scale, 127 * scale)
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from jax2tflite.emitter.ir import F32, Array, Uses, Value, ops, rule
from jax2tflite.emitter.ir.facts import LARGEST

_Pointwise = ops.Arithmetic | ops.Activated | ops.Maximum | ops.Minimum | ops.Relu | ops.Round | ops.Floor
_LONGEST_CHAIN = 16
_Sum = dict[Value | None, float]
"""A linear combination of values, with the constant term under None."""


@rule
def fake_quantization(node: _Pointwise, *, uses: Uses) -> Value | None:
    """Takes the longest chain that is a function of one value, and whose intermediates nothing else reads."""
    found, chain, reads = None, list[Value](), Counter[Value]([node])
    while reads and len(chain) < _LONGEST_CHAIN and not node.free and node.dtype == F32:
        x = max(reads, key=lambda each: each.height)
        is_pointwise = isinstance(x, _Pointwise | ops.FakeQuantize) and all(
            not y.rank for y in x.inputs if y.is_constant
        )
        if not is_pointwise or (x is not node and uses(x) > reads[x]):
            break
        chain.insert(0, x)
        del reads[x]
        reads.update(y for y in x.inputs if not y.is_constant)
        if len(reads) == 1 and any(isinstance(y, ops.Round | ops.Floor | ops.FakeQuantize) for y in chain):
            found = _as_fake_quantize(next(iter(reads)), chain) or found
    return found


@np.errstate(all="ignore")
def _as_fake_quantize(source: Value, chain: list[Value]) -> Value | None:
    """The chain never decreases, so its values at both ends of each level prove what it is in between."""
    if not (result := _non_decreasing(source, chain)):
        return None
    low, high = result(np.array([-LARGEST, LARGEST]))
    for count in (255, 254):  # from -128 or from -127
        scale = (high - low) / count
        if low <= 0 <= high and 0 < scale < np.inf and abs(low / scale - round(low / scale)) < 0.01:
            levels = low + scale * np.arange(-2, count + 3)
            errors = result(levels + scale * np.array([[-0.49], [0.49]])) - np.clip(levels, low, high)
            if np.abs(errors).max() < 0.01 * scale:
                return ops.FakeQuantize(source, float(np.float32(high - 255 * scale)), float(np.float32(high)))
    return None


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
            arrays[node] = function(*(np.asarray(total(each), float) for each in operands))
        return np.asarray(total(sums[chain[-1]]))

    return result if directions([sums[chain[-1]]]) == {1} else None


def _combined(op: type[Value], first: _Sum, second: _Sum) -> _Sum | None:
    if op in (ops.Add, ops.Sub):
        return {x: op.numpy(first.get(x, 0), second.get(x, 0)) for x in first | second}
    if list(second) != [None]:
        return None
    return {x: op.numpy(np.float64(factor), second[None]) for x, factor in first.items()}
