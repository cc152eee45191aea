"""Rewrites a function of static shapes, so that its convolutions spread NaN as a filter with added zeros does."""

import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.parity.reference import mlir


def spread_nan(main: Any) -> None:
    """Each neighbour of a result that is not finite becomes NaN. A dilated input makes the neighbourhood as wide."""
    for op in mlir.within(main):
        if (reaches := _reaches(op)) is not None and isinstance(op.result.type.element_type, ir.FloatType):
            x = op.result
            with ir.InsertionPoint.after(op):
                is_clear = _all_within(
                    finite := stablehlo.is_finite(x), [reaches.get(i, 0) for i in range(x.type.rank)]
                )
                nan = ir.DenseElementsAttr.get_splat(x.type, ir.FloatAttr.get(x.type.element_type, math.nan))
                spread = stablehlo.select(is_clear, x, stablehlo.constant(nan))
            x.replace_all_uses_except(spread, [finite.owner.operation, spread.owner.operation])


def _reaches(op: Any) -> dict[int, int] | None:
    """How far NaN may spread along each axis of a filter's result. In a resize, only infinity itself becomes NaN."""
    if op.name == "stablehlo.convolution":
        spatial = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]).output_spatial_dimensions
        return dict(zip(spatial, op.attributes.get("lhs_dilation") or [1] * len(spatial)))
    return {} if op.name == "stablehlo.dot_general" and any(map(_is_from_positions, op.operands)) else None


def _is_from_positions(x: Any) -> bool:
    """Whether it is computed from an iota and no argument, as the matrix of a resize is."""
    owners = [y.owner for y in reachable([x], lambda y: () if isinstance(y.owner, ir.Block) else y.owner.operands)]
    return not any(isinstance(each, ir.Block) for each in owners) and any(op.name == "stablehlo.iota" for op in owners)


def _all_within(flags: Any, reaches: list[int]) -> Any:
    true = stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(True)))
    padding = ir.DenseElementsAttr.get(np.array([[n, n] for n in reaches], np.int64))
    window = stablehlo.ReduceWindowOp([flags.type], [flags], [true], [2 * n + 1 for n in reaches], padding=padding)
    with ir.InsertionPoint(block := window.body.blocks.append(true.type, true.type)):
        stablehlo.return_([stablehlo.and_(*block.arguments)])
    return window.result
