"""Reading and building MLIR ops."""

import io
from collections.abc import Iterable, Sequence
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


def substitute(old: Iterable[Any], new: Iterable[Any]) -> None:
    """Makes the users of each old value read the new one."""
    for before, after in zip(old, new, strict=True):
        before.replace_all_uses_with(after)


def replace(op: Any, results: Iterable[Any]) -> None:
    substitute(op.results, results)
    op.erase()


def integer(number: int) -> Any:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(number, np.int32)))


def zeros(kind: Any) -> Any:
    return stablehlo.broadcast_in_dim(kind, converted(integer(0), kind.element_type), [])


def compare(x: Any, direction: str, y: Any) -> Any:
    return stablehlo.compare(x, y, stablehlo.ComparisonDirectionAttr.get(direction))


def converted(x: Any, element_type: Any) -> Any:
    return stablehlo.convert(ir.RankedTensorType.get(x.type.shape, element_type), x)


def to_bytecode(module: ir.Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(file=output)
    return output.getvalue()
