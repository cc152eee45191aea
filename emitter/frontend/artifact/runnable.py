"""Runs an artifact's own StableHLO on XLA's CPU back end.

`Exported.call` refuses other platforms and meshes, copies the weights several times and shows only the results. So
the module is restated as one function for one device, which takes its weights as arguments and returns any value.
"""

import io
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from jax2tflite.emitter.frontend.artifact.container import Artifact
from jax2tflite.emitter.frontend.artifact.names import symbols
from jax2tflite.emitter.frontend.artifact.without_jax import new_context
from jax2tflite.emitter.ir import SMALL, Array

Place = tuple[tuple[int, ...], int]
"""A value outside all regions: the `index` of its op's site, and its number among that op's results."""

_SHARDINGS = ("Sharding", "xla.sdy.FuncResultSharding", "sdy.sharding_constraint", "sdy.reshard")
_PLACEMENTS = ("annotate_device_placement", "LayoutConstraint")
_WHOLE_BYTES = re.compile(r"u?i(8|16|32|64)|b?f(16|32|64)")


class NotRunnable(Exception):
    """XLA cannot, or may not, run the artifact here. The message is a clause that says why."""


class Runnable:
    """Make it on the thread that reads the artifact, whose MLIR context has no locks. Any thread may then use it."""

    def __init__(
        self, artifact: Artifact, allowed: Container[str], read: Callable[[Any], Array], taps: Sequence[Place] | None
    ) -> None:
        """`allowed` holds the custom calls that may run, and `read` gives a constant op's elements.

        With `taps`, those values take the place of the results.
        """
        from jax2tflite.emitter.frontend.artifact import (
            xla,  # it loads JAX, which a conversion without parity never needs
        )

        self._xla = xla
        calls = _checked_calls(artifact.module, allowed)
        self._needs_lapack = any(name.startswith(("lapack_", "blas_")) for name in calls)
        if any(op.name == "sdy.manual_computation" for op in _within(artifact.module.operation)):
            raise NotRunnable("it holds a `shard_map`, which needs several devices")
        self._artifact = artifact  # the weights are views of its memory
        with artifact.module.context, ir.Location.unknown():
            flat = _Flattened(artifact)
            flat.return_(flat.results if taps is None else [flat.values[place] for place in taps])
            self._weights = flat.hoist_weights(read)
            self._code = flat.bytecode()
        self._resident: list[Any] | None = None

    def release(self) -> None:
        """Free XLA's copy of the weights. Another run makes it again."""
        self._resident = None

    def compile(self, shapes: Sequence[tuple[int, ...]], quickly: bool) -> Callable[[Sequence[Array]], list[Array]]:
        """A function of the arguments that the artifact keeps, for these shapes of theirs.

        `quickly` leaves the machine code unoptimized, which for a small program saves most of the time.
        """
        try:
            code = self._refined(shapes) if self._artifact.variables else self._code
            executable = self._xla.compiled(code, quickly, self._needs_lapack)
        except (RuntimeError, ValueError, ir.MLIRError) as error:
            raise NotRunnable(f"XLA's CPU back end does not compile it ({_gist(error)})") from None

        def run(arguments: Sequence[Array]) -> list[Array]:
            try:
                self._resident = self._resident or self._xla.on_device(self._weights)
                return self._xla.run(executable, [*self._xla.on_device(arguments), *self._resident])
            except RuntimeError as error:
                if "out of memory" in str(error).lower() or "RESOURCE_EXHAUSTED" in str(error):
                    raise MemoryError(_gist(error)) from None  # the model's run would lack it too
                raise NotRunnable(f"XLA's CPU back end fails to run it ({_gist(error)})") from None

        return run

    def _refined(self, shapes: Sequence[tuple[int, ...]]) -> bytes:
        """The module with these static shapes, in a context of its own."""
        with new_context(), ir.Location.unknown():
            module = ir.Module.parse(self._code)
            main = ir.SymbolTable(module.operation)["main"]
            for parameter, shape in zip(_body(main).arguments, shapes):
                start = ir.InsertionPoint.at_block_begin(_body(main))
                symbolic = stablehlo.ConvertOp(parameter.type, parameter, ip=start)
                parameter.replace_all_uses_except(symbolic.result, symbolic.operation)
                parameter.set_type(ir.RankedTensorType.get(shape, parameter.type.element_type))
            _update_type(main)
            return _bytecode(self._xla.refine_polymorphic_shapes(module))


def dataflow(artifact: Artifact, preferred: Container[Place]) -> tuple[dict[Place, list[Place]], list[Place | None]]:
    """Each value in order, with those that its op reads; and each result's place, unless it is an argument.

    A function's result has a place inside it and one at each call. It goes by the innermost that is `preferred`.
    """
    with artifact.module.context, ir.Location.unknown():
        flat = _Flattened(artifact)
        places: dict[Any, Place] = {}
        for place, x in flat.values.items():
            if not isinstance(x.owner, ir.Block) and places.get(x) not in preferred:
                places[x] = place
        operands = {
            place: [places[read] for op in _within(x.owner) for read in op.operands if read in places]
            for x, place in places.items()
        }
        return operands, [places.get(x) for x in flat.results]


class _Flattened:
    """A copy of the module, whose `main` has every call inlined and takes only the function's own arguments."""

    def __init__(self, artifact: Artifact) -> None:
        self.module = ir.Module.create()
        functions, end = symbols(artifact.module, "func.func"), ir.InsertionPoint(self.module.body)
        self.functions = {name: op.operation.clone(end) for name, op in functions.items()}
        self.values: dict[Place, Any] = {}
        original = self.functions["main"]
        types = [x.type for x in _body(original).arguments]
        implicit = types[: len(types) - len(artifact.kept)]
        self.main = func.FuncOp("flattened", (types[len(implicit) :], []), ip=ir.InsertionPoint(self.module.body))
        self.block = self.main.add_entry_block()
        with ir.InsertionPoint(self.block):
            platform = np.int32(artifact.platforms.index(artifact.platform))
            given = [_implicit_argument(each, platform) for each in implicit]
            self.end = func.ReturnOp([]).operation
        results = self._inline(original, [*given, *self.block.arguments], self.end, ())
        self.results = results[len(results) - len(artifact.results) :]

    def _inline(self, function: Any, arguments: Sequence[Any], before: Any, index: tuple[int, ...] | None) -> list[Any]:
        copy = function.operation.clone(ir.InsertionPoint(self.module.body))
        block = _body(copy)
        for parameter, argument in zip(block.arguments, arguments, strict=True):
            parameter.replace_all_uses_with(argument)
        self._flatten(block, index)
        *ops, terminator = block.operations
        for op in ops:
            op.move_before(before)
        results = list(terminator.operands)
        copy.erase()
        return results

    def _flatten(self, block: Any, index: tuple[int, ...] | None) -> None:
        """`index` is the path of calls that reached the block, or None inside a region."""
        for position, op in enumerate([view.operation for view in block.operations]):
            own = None if index is None else (*index, position)
            results = self._replacements(op, own)
            for number, x in enumerate(op.results if results is None else results):
                if own and isinstance(x.type, ir.RankedTensorType):
                    self.values[own, number] = x
            if results is not None:
                for old, new in zip(op.results, results, strict=True):
                    old.replace_all_uses_with(new)
                op.erase()

    def _replacements(self, op: Any, index: tuple[int, ...] | None) -> list[Any] | None:
        if op.name == "func.call":
            return self._inline(self.functions[op.attributes["callee"].value], list(op.operands), op, index)
        if _target(op) in (*_SHARDINGS, *_PLACEMENTS):
            return list(op.operands)
        for name in ("mhlo.sharding", "sdy.sharding"):
            if name in op.attributes:
                del op.attributes[name]
        for region in op.regions:
            self._flatten(region.blocks[0], None)
        return None

    def hoist_weights(self, read: Callable[[Any], Array]) -> list[Array]:
        """XLA would copy large constants, and spend long folding them."""
        parameters: dict[Any, Any] = {}
        weights = []
        for op in [op for op in _within(self.main) if _is_large(op)]:
            content = op.attributes["value"]
            if content not in parameters and any((elements := read(op)).strides):
                parameters[content] = self.block.add_argument(op.result.type, ir.Location.unknown())
                weights.append(elements)
            if content in parameters:
                op.result.replace_all_uses_with(parameters[content])
                op.erase()
        return weights

    def return_(self, results: Sequence[Any]) -> None:
        func.ReturnOp(list(results), ip=ir.InsertionPoint(self.end))
        self.end.erase()

    def bytecode(self) -> bytes:
        self.functions.pop("main").erase()
        for function in self.functions.values():
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        self.main.attributes["sym_name"] = ir.StringAttr.get("main")
        _update_type(self.main)
        passmanager.PassManager.parse("builtin.module(symbol-dce,strip-debuginfo)").run(self.module.operation)
        return _bytecode(self.module)


def _bytecode(module: ir.Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(file=output)
    return output.getvalue()


def _checked_calls(module: ir.Module, allowed: Container[str]) -> set[str]:
    """A custom call is native code of the artifact's choosing, so one in a branch that looks dead counts too."""
    targets = {_target(op) for op in _within(module.operation) if op.name == "stablehlo.custom_call"}
    if unknown := sorted(name for name in targets if name not in allowed and name != "shape_assertion"):
        raise NotRunnable(f"it holds custom calls that are not known to be safe to run ({', '.join(unknown)})")
    return targets


def _within(op: Any) -> Iterator[Any]:
    """The op, and all that are nested in it."""
    yield op.operation
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _within(inner)


def _target(op: Any) -> str:
    return str(op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else op.name)


def _body(function: Any) -> Any:
    return function.regions[0].blocks[0]


def _implicit_argument(kind: Any, platform: Any) -> Any:
    """`main` may first take the platform's index, and a token for each ordered effect."""
    if not isinstance(kind, ir.RankedTensorType):
        return stablehlo.create_token()
    return stablehlo.convert(kind, stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(platform))))


def _is_large(op: Any) -> bool:
    if op.name != "stablehlo.constant" or not _WHOLE_BYTES.fullmatch(str(op.result.type.element_type)):
        return False
    return bool(np.prod(op.result.type.shape) > SMALL)


def _update_type(function: Any) -> None:
    block = _body(function)
    results = block.operations[len(block.operations) - 1].operands
    signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def _gist(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200]
