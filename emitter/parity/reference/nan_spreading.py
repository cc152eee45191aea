"""Rewrites a function of static shapes, so that its convolutions spread NaN as a filter with added zeros does."""

import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.parity.reference import mlir


def spread_nan(main: Any) -> None:
    """Each neighbour of a result that is not finite becomes NaN. A dilated input makes the neighbourhood as wide."""
    for op in mlir.within(main):
        if op.name == "stablehlo.convolution" and isinstance(op.result.type.element_type, ir.FloatType):
            x, axes = op.result, stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
            spatial = axes.output_spatial_dimensions
            dilations = dict(zip(spatial, op.attributes.get("lhs_dilation") or [1] * len(spatial)))
            uses = [(use.owner, use.operand_number) for use in x.uses]
            with ir.InsertionPoint.after(op):
                is_clear = _all_within(stablehlo.is_finite(x), [dilations.get(i, 0) for i in range(x.type.rank)])
                nan = ir.DenseElementsAttr.get_splat(x.type, ir.FloatAttr.get(x.type.element_type, math.nan))
                spread = stablehlo.select(is_clear, x, stablehlo.constant(nan))
            for reader, position in uses:
                reader.operands[position] = spread


def _all_within(flags: Any, reaches: list[int]) -> Any:
    true = stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(True)))
    padding = ir.DenseElementsAttr.get(np.array([[n, n] for n in reaches], np.int64))
    window = stablehlo.ReduceWindowOp([flags.type], [flags], [true], [2 * n + 1 for n in reaches], padding=padding)
    with ir.InsertionPoint(block := window.body.blocks.append(true.type, true.type)):
        stablehlo.return_([stablehlo.and_(*block.arguments)])
    return window.result
