"""The reference evaluator, which runs values in NumPy."""

from collections.abc import Iterable, Mapping

import numpy as np

from jax2tflite.emitter.ir import dtypes
from jax2tflite.emitter.ir.dtypes import F32, I32
from jax2tflite.emitter.ir.value import Array, Value, walk


def compute(node: Value, *arrays: Array) -> Array:
    """The result of `node` for these input arrays."""
    with np.errstate(all="ignore"):
        return np.asarray(node.evaluate(*arrays)).astype(node.dtype, copy=False)


def evaluate(results: Iterable[Value], given: Mapping[Value, Array]) -> list[Array]:
    """Run part of a graph, from the values in `given`."""
    results, arrays = list(results), dict(given)
    for node in walk(results, given.__contains__):
        arrays[node] = node.data if node.is_constant else compute(node, *(arrays[x] for x in node.inputs))
    return [arrays[x] for x in results]


def computable(x: Array) -> Array:
    """Widen the narrow types of ml_dtypes, which few NumPy functions take."""
    if dtypes.is_narrow_float(x.dtype):
        return x.astype(F32)
    return x.astype(I32) if dtypes.bits(x.dtype) < 8 else x
