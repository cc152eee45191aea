"""An artifact's module as one function for one CPU, in which each value has a place."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from jax2tflite.emitter.frontend.artifact.container import Artifact
from jax2tflite.emitter.frontend.artifact.names import symbols
from jax2tflite.emitter.frontend.importer import Index, Place
from jax2tflite.emitter.parity.reference import instrumentation, mlir, single_device

Entered = Mapping[Index, int]
"""The loops (with an iteration) and conditionals (with a branch) whose ops are inlined into the function."""


class Flattened:
    """A copy of the module, whose `main` has every call inlined and takes only the function's own arguments.

    A composite is inlined too, unless it is `known`. Use it inside the module's context.
    """

    def __init__(self, artifact: Artifact, module: ir.Module, known: Container[str], entered: Entered) -> None:
        self.module, self._known, self._entered = ir.Module.create(), known, entered
        self._end, self._devices = ir.InsertionPoint(self.module.body), artifact.devices
        self._is_symbolic = bool(artifact.variables)
        self._meshes = {name: op.attributes["mesh"] for name, op in symbols(module, "sdy.mesh").items()}
        self._functions = {name: op.operation.clone(self._end) for name, op in symbols(module, "func.func").items()}
        self.values: dict[Place, Any] = {}
        """The values outside all regions."""
        self.choices: list[instrumentation.Choice] = []
        original = self._functions["main"]
        types = [x.type for x in mlir.body(original).arguments]
        implicit = types[: len(types) - len(artifact.kept)]
        self.main = func.FuncOp("flattened", (types[len(implicit) :], []), ip=self._end)
        self.block = self.main.add_entry_block()
        with ir.InsertionPoint(self.block):
            platform = artifact.platforms.index(artifact.platform)
            given = [_implicit_argument(each, platform) for each in implicit]
            end = func.ReturnOp([]).operation
        results = self._inline(original, 0, [*given, *self.block.arguments], end, (), (), True)
        self.results = results[len(results) - len(artifact.results) :]

    def _inline(
        self, op: Any, region: int, arguments: Sequence[Any], before: Any, index: Index, calls: Any, is_seen: bool
    ) -> list[Any]:
        copy = op.operation.clone(self._end)
        block = mlir.body(copy, region)
        mlir.substitute(block.arguments, arguments)
        self._flatten(block, index, calls, is_seen)
        *ops, last = block.operations
        for each in ops:
            each.move_before(before)
        results = list(last.operands)
        copy.erase()
        return results

    def _flatten(self, block: Any, index: Index, calls: tuple[Any, ...], is_seen: bool) -> None:
        """`calls` has the source lines of the calls that reached the block. `is_seen`: it is outside all regions."""
        for position, op in enumerate([view.operation for view in block.operations]):
            own = (*index, position)
            results = self._replacements(op, own, calls, is_seen)
            for number, x in enumerate(op.results if results is None else results) if is_seen else ():
                if isinstance(x.type, ir.RankedTensorType):
                    self.values[own, number] = x
            if results is not None:
                mlir.replace(op, results)
            elif op.name in instrumentation.CHOOSING:
                self.choices.append(instrumentation.Choice(own, (*calls, _line(op)), op))

    def _replacements(self, op: Any, index: Index, calls: tuple[Any, ...], is_seen: bool) -> list[Any] | None:
        if callee := self._callee(op):
            return self._inline(self._functions[callee], 0, list(op.operands), op, index, (*calls, _line(op)), is_seen)
        if single_device.is_redundant(op):
            return list(op.operands)
        single_device.adapt(op)
        if is_seen and index in self._entered:
            return self._enter(op, index, calls)
        chosen = len(self.choices)
        for number, region in enumerate(op.regions):
            self._flatten(region.blocks[0], (*index, number), calls, False)
        if op.name not in instrumentation.CONTROL:
            del self.choices[chosen:]  # ignore the choices in a reducer or a comparator
        is_manual = op.name == single_device.MANUAL
        return single_device.shard_by_shard(op, self._meshes, self._devices) if is_manual else None

    def _callee(self, op: Any) -> str | None:
        if op.name == "stablehlo.composite" and op.attributes["name"].value not in self._known:
            return str(op.attributes["decomposition"].value)
        return str(op.attributes["callee"].value) if op.name == "func.call" else None

    def _enter(self, op: Any, index: Index, calls: tuple[Any, ...]) -> list[Any]:
        """Inlines one branch; or runs a loop's earlier iterations, and then inlines its body once."""
        region, state = self._entered[index], []
        if op.name == "stablehlo.while":
            earlier = op.clone(ir.InsertionPoint(op))
            for number in range(2):
                self._flatten(mlir.body(earlier, number), (*index, number), calls, False)
            with ir.InsertionPoint(earlier):
                iterations = mlir.integer(self._entered[index])
            region, state = 1, list(instrumentation.limited(earlier, iterations).results)[:-1]
            self.values |= {((*index, region), number): x for number, x in enumerate(state)}
        return self._inline(op, region, state, op, (*index, region), calls, True)

    def bytecode(self) -> bytes:
        self._functions.pop("main").erase()
        for function in self._functions.values():
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        self.main.attributes["sym_name"] = ir.StringAttr.get("main")
        mlir.update_type(self.main)
        # JAX repeats the arithmetic of symbolic sizes, which each compilation would have to evaluate.
        passes = "symbol-dce,strip-debuginfo" + ",cse" * self._is_symbolic
        passmanager.PassManager.parse(f"builtin.module({passes})").run(self.module.operation)
        return mlir.to_bytecode(self.module)


class Dataflow(NamedTuple):
    operands: dict[Place, list[Place]]
    """Each value in order, with those that its op reads."""
    names: dict[Place, Place]
    """The canonical place of each value. A function's result has one place inside it and one at each call."""
    results: list[Place | None]
    """None for a result that is an argument."""


def dataflow(artifact: Artifact, known: Container[str], preferred: Container[Place], entered: Entered) -> Dataflow:
    """A value's canonical place is the innermost of its places that is `preferred`."""
    with artifact.module.context, ir.Location.unknown():
        flat = Flattened(artifact, artifact.module, known, entered)
        places: dict[Any, Place] = {}
        for place, x in flat.values.items():
            if not isinstance(x.owner, ir.Block) and places.get(x) not in preferred:
                places[x] = place
        operands = {
            place: [places[read] for op in mlir.within(x.owner) for read in op.operands if read in places]
            for x, place in places.items()
        }
        names = {place: places[x] for place, x in flat.values.items() if x in places}
        return Dataflow(operands, names, [places.get(x) for x in flat.results])


def _line(op: Any) -> Any:
    """The location without its name stack, and so the same in each layer of a network."""
    return op.location.child_loc if isinstance(op.location, ir.NameLoc) else op.location


def _implicit_argument(kind: Any, platform: int) -> Any:
    """`main` may first take the platform's index, and a token for each ordered effect."""
    if not isinstance(kind, ir.RankedTensorType):
        return stablehlo.create_token()
    return stablehlo.convert(kind, mlir.integer(platform))
