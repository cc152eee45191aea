"""Rewrites `approx_max_k` and `approx_min_k` as a stable sort and a slice. XLA's own breaks ties in no fixed order."""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from jax2tflite.emitter.parity.reference import mlir

CALLS = ("ApproxTopK", "stablehlo.dynamic_approx_top_k")


def rewrite(main: Any) -> None:
    """The function's shapes must be static."""
    for op in [op for op in mlir.within(main) if mlir.target(op) in CALLS]:
        arrays = list(op.operands)[: len(op.results)]
        axis = op.attributes["mhlo.backend_config"]["reduction_dim"].value
        with ir.InsertionPoint(op):
            sort = stablehlo.SortOp([x.type for x in arrays], arrays, dimension=axis, is_stable=True)
            # Or XLA would make its TopK of the two again, which tells -0 from 0.
            for old, x in zip(op.results, stablehlo.OptimizationBarrierOp(sort.results).results, strict=True):
                rank = old.type.rank
                old.replace_all_uses_with(stablehlo.slice(x, [0] * rank, old.type.shape, [1] * rank))
        scalars = [ir.RankedTensorType.get([], x.type.element_type) for x in arrays for _ in range(2)]
        with ir.InsertionPoint(block := sort.comparator.blocks.append(*scalars)):
            truth = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1))
            stablehlo.return_(func.CallOp([truth], op.attributes["called_computations"][0], block.arguments).results)
        op.erase()
