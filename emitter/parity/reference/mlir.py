"""Reading and building MLIR ops."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


class NotRunnable(Exception):
    """XLA cannot, or may not, run the artifact here. The message is a clause that says why."""


def within(op: Any) -> list[Any]:
    """The op, and all that are nested in it."""
    found: list[Any] = []

    def add(inner: Any) -> Any:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    op.operation.walk(add, ir.WalkOrder.PRE_ORDER)
    return found


def target(op: Any) -> str:
    """What a custom call calls, or else the op's name."""
    return str(op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else op.name)


def body(op: Any, region: int = 0) -> Any:
    return op.regions[region].blocks[0]


def terminator(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation


def return_instead(block: Any, results: Sequence[Any]) -> None:
    old = terminator(block)
    ir.Operation.create(old.name, operands=list(results), ip=ir.InsertionPoint(old))
    old.erase()


def update_type(function: Any) -> None:
    block = body(function)
    signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in terminator(block).operands])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def splice(copy: Any, region: int, arguments: Sequence[Any], before: Any) -> list[Any]:
    """Moves the ops of a region out of a copy of its op, which is used up. Returns the region's results."""
    block = body(copy, region)
    for parameter, argument in zip(block.arguments, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    *ops, last = block.operations
    for op in ops:
        op.move_before(before)
    results = list(last.operands)
    copy.erase()
    return results


def integer(number: int) -> Any:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(number, np.int32)))


def compare(x: Any, direction: str, y: Any) -> Any:
    return stablehlo.compare(x, y, stablehlo.ComparisonDirectionAttr.get(direction))


def converted(x: Any, element_type: Any) -> Any:
    return stablehlo.convert(ir.RankedTensorType.get(x.type.shape, element_type), x)


def to_bytecode(module: ir.Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(file=output)
    return output.getvalue()
