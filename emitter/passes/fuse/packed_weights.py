"""Unpacks, once, the quantized weights that a program would unpack on every call: nibbles, blocks and table rows.

The results are int8 with a scale for each row, which `quantize.with_integer_weights` stores without loss.
"""

import numpy as np

from jax2tflite.emitter.ir import BOOL, F32, Array, Value, b, constant, dims, evaluate, ops, rule, walk
from jax2tflite.emitter.ir.grids import exact_scales
from jax2tflite.emitter.passes.fuse.lookups import Lookup

_BLOCKS = (256, 128, 64, 32)
"""The numbers of neighbouring inputs that may share a scale."""


def _dequantized(data: Array, axis: int) -> Value | None:
    """`data` as a lazy product of int8 and scales that are shared along `axis`, if it is one."""
    if (scales := exact_scales(data, (axis,))) is None or (integers := np.rint(data / scales)).max() > 127:
        return None
    floats = b.cast(constant(integers.astype(np.int8)), F32)
    return (floats if floats.is_constant else ops.Constant(floats)) * constant(scales, F32)


def _holds_integers(x: Value, count: int) -> bool:
    """Whether `x` is a constant that is large enough to hold this many integers, at two in each element."""
    return x.is_constant and x.is_discrete and x.dtype != BOOL and 2 * x.size >= count


@rule
def product_in_blocks(node: ops.Matmul) -> Value | None:
    """A layer has one scale for each output, so each block of inputs becomes a layer, and the results are added."""
    x, weights = node.inputs
    if x.is_fixed or weights.is_constant or not weights.is_fixed or weights.dtype != F32:
        return None
    if dims.product(weights.shape[:-2]) != 1 or not any(_holds_integers(y, weights.size) for y in walk([weights])):
        return None
    data = evaluate([weights], {})[0].reshape(weights.shape[-2:])
    for block in (len(data), *(size for size in _BLOCKS if size < len(data))):
        products = []
        for start in range(0, len(data), block):
            rows = data[start : start + block]
            if not (part := constant(rows.copy()) if start and len(rows) < 4 else _dequantized(rows, 0)):
                break
            products.append(b.matmul(b.slice_axis(x, -1, start, start + len(rows)), part))
        else:
            return sum(products[1:], products[0])
    return None


@rule
def dequantized_rows(node: ops.Mul | ops.Div) -> Value | None:
    """Before: integers[i].astype(float) * scales[i]   After: (integers.astype(float) * scales)[i]

    `jnp.take` fills the rows of indices that are out of range, and so does the result.
    """
    if node.dtype != F32 or node.is_fixed or not (lookup := Lookup.of(node)):
        return None
    count = lookup.length * (node.size // lookup.index.size)
    if not any(_holds_integers(table, count) and not table.is_small for table in walk(lookup.tables)):
        return None
    if not (table := lookup.rebuilt(node, is_valid=True)) or not (filled := lookup.rebuilt(node, is_valid=False)):
        return None
    data, fill = evaluate([table, filled], {})
    width = data.shape[1]
    shapes = [data.shape, *((len(data), width // size, size) for size in _BLOCKS if width % size == 0)]
    if not (stored := next(filter(None, (_dequantized(data.reshape(x), len(x) - 1) for x in shapes)), None)):
        return None
    rows = b.reshape(b.gather(stored, lookup.index), node.shape)
    if not lookup.mask:
        return rows
    outer, inner = lookup.split(node.shape) or ((), ())
    fill = fill.flat[0] if np.isnan(fill).all() else fill.reshape(*[1] * len(outer), *inner)
    return b.where(b.reshape(lookup.mask, (*outer, *[1] * len(inner))), rows, constant(fill))
