"""Folds weights that the user has quantized, `integers.astype(float) * scales`, so that passes see plain weights.

Constant folding skips them, to keep the file small. They become a float constant here only if the quantizer can
recover the integers from it and store those, or if it will quantize all weights anyway.
"""

from jax2tflite.emitter.ir import F32, Value, b, dims, evaluate, ops, rule
from jax2tflite.emitter.ir.grids import exact_scales, is_from_integers
from jax2tflite.emitter.ir.value import walk
from jax2tflite.schemas import Options


def _as_constant(weights: Value, axes: tuple[int, ...], options: Options) -> Value | None:
    """`weights` as a lazy constant. In a float model, they must be integers with one scale along `axes`."""
    if weights.is_constant or not weights.is_fixed or weights.dtype != F32:
        return None
    values, is_rounded = walk([weights]), options.quantize not in ("none", "float16")
    stored = max((x.size * x.dtype.itemsize for x in values if x.is_constant and x.is_discrete), default=0)
    if stored * (2 if is_rounded else 1) < weights.size:  # packed 4-bit weights would double in size as int8
        return None
    made: dict[Value, Value] = {}
    for node in values:
        value = node.on(made[x] for x in node.inputs)
        for part in walk([value], made.__contains__):  # the simplified value may be several new ops
            rebuilt = part.on(made[x] for x in part.inputs)
            made[part] = rebuilt if rebuilt.is_constant else ops.Constant(rebuilt)
        made[node] = made[value]
    found = made[weights]
    if is_rounded:
        return found
    return found if is_from_integers(found) and exact_scales(evaluate([weights], {})[0], axes) is not None else None


@rule
def of_a_product(node: ops.Matmul, *, options: Options) -> Value | None:
    x, y = node.inputs
    is_matrix = not x.is_fixed and dims.product(y.shape[:-2]) == 1
    return b.matmul(x, weights) if is_matrix and (weights := _as_constant(y, (y.rank - 2,), options)) else None


@rule
def of_a_layer(node: ops.Layer, *, options: Options) -> Value | None:
    axes = tuple(axis for axis in range(node.weights.rank) if axis != node.output_axis)
    return node.replace(weights=weights) if (weights := _as_constant(node.weights, axes, options)) else None


@rule
def of_a_lookup(node: ops.Gather, *, options: Options) -> Value | None:
    is_table = node.x.rank == 2 and node.axis == 0
    return node.replace(x=table) if is_table and (table := _as_constant(node.x, (1,), options)) else None
