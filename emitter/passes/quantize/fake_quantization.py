"""Recognizes the fake quantization of quantization-aware training by what it computes, since libraries differ.

Before: x + ((clip(round(x / scale), -128, 127) * scale) - x)   After: fake_quantize(x, -128 * scale, 127 * scale)
"""

from collections import Counter

import numpy as np

from jax2tflite.emitter.ir import F32, Array, Uses, Value, ops, rule

_Pointwise = ops.Arithmetic | ops.Activated | ops.Maximum | ops.Minimum | ops.Relu | ops.Round | ops.Floor
_LONGEST_CHAIN = 16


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
    def result(x: Array) -> Array:
        """In float64, since a straight-through estimator cancels digits far outside the range."""
        arrays = {source: x}
        for node in chain:
            arrays[node] = node.evaluate(*(y.data if y.is_constant else arrays[y] for y in node.inputs))
        return arrays[chain[-1]]

    low, high = result(np.array([-1e6, 1e6]))
    for count in (255, 254):  # from -128 or from -127
        scale = (high - low) / count
        if low <= 0 <= high and 0 < scale < np.inf and abs(low / scale - round(low / scale)) < 0.01:
            levels = low + scale * np.arange(-2, count + 3)
            errors = result(levels + scale * np.array([[-0.45], [0], [0.45]])) - np.clip(levels, low, high)
            if np.abs(errors).max() < 0.01 * scale:
                return ops.FakeQuantize(source, float(np.float32(high - 255 * scale)), float(np.float32(high)))
    return None
