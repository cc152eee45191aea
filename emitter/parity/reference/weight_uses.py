"""Finds what a module does with a weight, and rewrites the module as if the weight were finite."""

from collections.abc import Container, Mapping
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.frontend.artifact.container import Artifact
from jax2tflite.emitter.frontend.importer import Place
from jax2tflite.emitter.parity.reference import mlir
from jax2tflite.emitter.parity.reference.flattened import Flattened

Weight = int | Place
"""The position of an argument, or the place of a constant."""

PRODUCTS = {"dot_general", "convolution", "dynamic_conv"}
_GATHERING = {"gather", "dynamic_gather"}
_MOVING = {
    *("broadcast_in_dim", "dynamic_broadcast_in_dim", "reshape", "dynamic_reshape", "transpose", "reverse", "convert"),
    *("slice", "dynamic_slice", "real_dynamic_slice", "negate", "abs", *_GATHERING),
}
_MERGING = {"select", "concatenate", "pad", "dynamic_pad", "dynamic_update_slice", "scatter"}


def readers(artifact: Artifact, known: Container[str], fills: Mapping[Weight, bool]) -> dict[Weight, set[str]]:
    """For each weight, the ops that read its elements other than to move them. A test for NaN is `is_finite`.

    One for which `fills` holds may be a fill value. Once it is merged with other arrays, only products count.
    """
    with artifact.module.context, ir.Location.unknown():
        flat = Flattened(artifact, artifact.module, known, {})
        mlir.return_instead(flat.block, flat.results)
        return {weight: _readers(_value(flat, artifact, weight), fill) for weight, fill in fills.items()}


def repair(flat: Flattened, artifact: Artifact, weight: Weight) -> None:
    """Replaces each NaN and infinity with a small positive number, which suits a variance as well as a filter."""
    x = _value(flat, artifact, weight)
    with ir.InsertionPoint.at_block_begin(flat.block) if isinstance(weight, int) else ir.InsertionPoint.after(x.owner):
        number = ir.FloatAttr.get(x.type.element_type, 1 / max(2, *x.type.shape, 0))
        finite = stablehlo.constant(ir.DenseElementsAttr.get_splat(x.type, number))
        repaired = stablehlo.select(is_finite := stablehlo.is_finite(x), x, finite)
    x.replace_all_uses_except(repaired, [is_finite.owner.operation, repaired.owner.operation])


def _value(flat: Flattened, artifact: Artifact, weight: Weight) -> Any:
    return flat.block.arguments[artifact.kept.index(weight)] if isinstance(weight, int) else flat.values[weight]


def _readers(start: Any, may_be_fill: bool) -> set[str]:
    found, seen = set[str](), set[tuple[Any, bool, bool]]()
    pending = [(start, may_be_fill, False)]
    while pending:
        seen.add(step := pending.pop())
        x, is_fill, is_merged = step
        for use in x.uses:
            op, following = use.owner.operation, []
            name = op.name.partition(".")[2]
            if name == "while":
                following = [mlir.body(op, 1).arguments[use.operand_number], op.results[use.operand_number]]
            elif name in _MOVING or name in _MERGING:
                following = list(op.results)
            elif name == "compare" and op.operands[0] == op.operands[1]:
                found.add("is_finite")
            elif op.name != "stablehlo.return" and (name in PRODUCTS or not is_merged):
                found.add(name)
            state = is_fill and name not in _GATHERING, is_merged or (is_fill and name in _MERGING)
            pending += [(y, *state) for y in following if (y, *state) not in seen]
    return found
