"""The stages of compilation, each with the checks that its graphs must pass: the IR verifier."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jax2tflite.emitter.ir import Program, Value, dims, ops
from jax2tflite.emitter.ir.dtypes import CARRIERS
from jax2tflite.emitter.tflite import kernel_for

Check = Callable[[Value], str | None]
"""Returns what is wrong with a value, or None."""


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    checks: Sequence[Check] = ()
    is_simplified: bool = True
    """False if this stage's passes run without simplification, which would undo them."""

    def violations(self, program: Program, before: Program) -> Iterator[str]:
        """What is wrong with `program`, which a pass made from `before`."""
        for name, old in before.outputs.items():
            if (x := program.outputs[name]).dtype != old.dtype or not dims.may_equal(x.shape, old.shape):
                yield f"the output {name} was {old}, and is {x}"
            if x.free:
                yield f"the output {name} reads a loop's variable outside the loop"
        inputs = set(program.inputs.values())
        for node in program.values:
            if isinstance(node, ops.Input) and node not in inputs:
                yield f"{node} is none of the program's inputs"
            for violation in filter(None, (check(node) for check in self.checks)):
                yield f"{node}{f' of {node.origin.source}' if node.origin else ''} {violation}"


def _unfused(node: Value) -> str | None:
    return "has an activation before layers are folded" if getattr(node, "activation", None) else None


def _unfitted(node: Value) -> str | None:
    has_sizes = isinstance(node, ops.Sized) and bool(node.size_operands)
    is_fitted = has_sizes or isinstance(node, ops.Tile) or (isinstance(node, ops.Reduction) and not node.keepdims)
    return "has the form of its kernel too early" if is_fitted else None


def _has_legal_types(node: Value) -> str | None:
    """Types other than the carriers may only be stored, moved, and converted for the model's inputs and outputs."""
    is_passive = isinstance(node, ops.Movement | ops.Cast | ops.Bitcast | ops.Part | ops.ShapeOf)
    is_foreign = node.inputs and not is_passive and any(x.dtype not in CARRIERS for x in (node, *node.inputs))
    return "computes in a type that is no carrier" if is_foreign else None


def _has_kernel(node: Value) -> str | None:
    if isinstance(node, ops.Constant | ops.Placeholder | ops.Result | ops.Sizes):
        return None
    if not (kernel := kernel_for(node)):
        return "has no kernel"
    if kernel.types and (dtype := node.inputs[isinstance(node, ops.Select)].dtype).name not in kernel.types:
        return f"is a {kernel.name}, which does not take {dtype}"
    return None


def _fits_kernel(node: Value) -> str | None:
    if isinstance(node, ops.Sizes) or (isinstance(node, ops.Sized) and not node.size_operands):
        return "lacks its sizes as tensors"
    shapes = [x.shape for x in node.inputs]
    if (kernel := kernel_for(node)) and (node.rank > kernel.most_axes or kernel.cannot_broadcast(shapes)):
        return f"is a {kernel.name}, which does not take the shapes {shapes}"
    return None


IMPORTED = Stage("imported", [_unfused, _unfitted])
LEGALIZED = Stage("legalized", [_unfused, _unfitted, _has_legal_types])
SELECTED = Stage("selected", [_unfitted, _has_legal_types, _has_kernel])
OPTIMIZED = Stage("optimized", [_has_legal_types, _has_kernel], is_simplified=False)
FITTED = Stage("fitted", [_has_legal_types, _has_kernel, _fits_kernel], is_simplified=False)
