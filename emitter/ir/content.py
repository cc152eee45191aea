"""Compares constants by content, reading as few of their bytes as possible."""

from collections.abc import Hashable

import numpy as np

from jax2tflite.emitter.ir import Array, Value
from jax2tflite.emitter.ir.ops import Constant, Reshape

Content = Value | Array


def as_array(content: Content) -> Array:
    return content.data if isinstance(content, Value) else content


def fingerprint(content: Content) -> Hashable:
    """A cheap hash, equal for constants that have the same flattened elements and were derived by the same ops."""
    if isinstance(content, Constant) and isinstance(source := content.source, Value):
        if isinstance(source, Reshape):
            return fingerprint(source.x)
        return source.name, source.size, source.dtype, *source.attributes.values(), *map(fingerprint, source.inputs)
    array = as_array(content)
    return array.dtype, array.size, array.flat[:64].tobytes(), array.flat[max(0, array.size - 64) :].tobytes()


def same_elements(first: Content, second: Content) -> bool:
    """Bit for bit, in flattened order. Requires equal fingerprints."""
    if first is second:
        return True
    a, b = as_array(first), as_array(second)
    word = f"V{a.itemsize}" if a.itemsize > 8 else f"u{a.itemsize}"
    return bool(np.array_equal(a.view(word), b.reshape(a.shape).view(word)))


def storage(x: Value) -> Hashable:
    """A key that is the same for all views of a weight, and for the constants folded from it."""
    while isinstance(x, Constant) and isinstance(x.source, Value):
        x = max(x.source.inputs, key=lambda each: each.size)
    return x if x.is_small or not x.is_constant else x.data.ctypes.data
