"""Runs an artifact's own StableHLO on XLA's CPU back end.

`Exported.call` refuses other platforms and meshes, copies the weights several times and shows only the results. So
the module is rewritten as one function for one device, which takes its weights as arguments and returns any value.
"""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.frontend.artifact.container import Artifact
from jax2tflite.emitter.frontend.artifact.without_jax import new_context
from jax2tflite.emitter.frontend.importer import Index, Place
from jax2tflite.emitter.ir import Array, DType
from jax2tflite.emitter.parity.reference import (
    exact_top_k,
    instrumentation,
    legacy_lapack,
    mlir,
    nan_spreading,
    narrow_weights,
    original,
    perturbation,
    unrolled,
    weight_uses,
    xla,
)
from jax2tflite.emitter.parity.reference.flattened import Entered, Flattened
from jax2tflite.emitter.parity.reference.mlir import NotRunnable

Variant = Literal["plain", "perturbed", "overflow", "spread"]


class Outcome(NamedTuple):
    results: list[Array]
    taken: dict[Index, int]
    """For each instrumented condition, a bit for each branch that was taken."""
    hit_limit: bool


Compiled = Callable[[Sequence[Any], int, int], Outcome]
"""Takes the arguments that the artifact uses, the iteration limit for loops, and the perturbation seed."""


class Runnable:
    """It has an MLIR context of its own, so any one thread may make and use it."""

    def __init__(
        self,
        artifact: Artifact,
        known: Container[str],
        taps: Sequence[Place] | None,
        entered: Entered,
        repaired: Sequence[weight_uses.Weight] = (),
        narrow: Mapping[int, DType] = {},
        is_large: bool = False,
    ) -> None:
        """`known` holds the custom calls that may run. With `taps`, those values take the place of the results.

        The `repaired` weights are made finite. The arguments at the `narrow` positions are given in those types.
        """
        self._is_large = is_large
        self._narrow = {artifact.kept.index(position): dtype for position, dtype in narrow.items()}
        module = original.original_module(artifact)
        calls = _checked_calls(module, known)
        self._needs_lapack = any(map(legacy_lapack.is_lapack, calls))
        # A function of fixed shapes may call an artifact of symbolic ones.
        functions = (op for op in module.body.operations if "function_type" in op.attributes)
        self._is_symbolic = bool(artifact.variables) or any(
            "?" in str(x.attributes["function_type"]) for x in functions
        )
        self._has_calls_to_rewrite = self._needs_lapack or not calls.isdisjoint(exact_top_k.CALLS)
        self.branches: Mapping[Index, int] = {}
        """The number of branches of each instrumented condition."""
        with module.context, ir.Location.unknown():
            flat = Flattened(artifact, module, known, entered)
            mlir.return_instead(flat.block, flat.results if taps is None else [flat.values[place] for place in taps])
            for weight in repaired:
                weight_uses.repair(flat, artifact, weight)
            words, self.branches = instrumentation.record_branches(flat.main, flat.choices if taps is None else [])
            mlir.return_instead(flat.block, [*mlir.terminator(flat.block).operands, *words.values()])
            self._keys: list[Any] = list(words)
            self._is_worth_fusing = not unrolled.share_kernels(flat.main)
            self._weights = xla.on_device(original.hoist_weights(flat.main))
            self._code = flat.bytecode()

    def compile(self, shapes: Sequence[tuple[int, ...]], quickly: bool, variant: Variant = "plain") -> Compiled:
        """For these argument shapes. The variant `overflow` returns the flags of `perturbation.record_overflow`.

        `quickly` leaves the machine code unoptimized, which for a small program saves most of the time.
        """
        with _failing("does not compile it"):
            code, tables = self._rewritten(shapes, variant)
            executable = xla.compiled(code, quickly, self._needs_lapack, self._is_worth_fusing, self._is_large)
        keys = [] if variant == "overflow" else self._keys

        def run(arguments: Sequence[Any], limit: int, draw: int) -> Outcome:
            with _failing("fails to run it"):
                more = [np.asarray(limit, np.int32), *self._weights, *(table.factors(draw) for table in tables)]
                results = xla.run(executable, xla.on_device([*arguments, *more]))
            count = len(results) - len(keys)
            words = {key: int(word) for key, word in zip(keys, results[count:])}
            hit_limit = bool(words.pop(instrumentation.HIT_LIMIT, 0))
            return Outcome(results[:count], words, hit_limit)

        return run

    def _rewritten(self, shapes: Sequence[tuple[int, ...]], variant: Variant) -> tuple[bytes, list[perturbation.Table]]:
        if variant == "plain" and not (self._is_symbolic or self._has_calls_to_rewrite or self._narrow):
            return self._code, []
        module = ir.Module.parse(self._code, new_context())
        if self._is_symbolic:
            with module.context, ir.Location.unknown():
                module = _refined(module, shapes)
        with module.context, ir.Location.unknown():
            main = ir.SymbolTable(module.operation)["main"]
            legacy_lapack.modernize(main)
            exact_top_k.rewrite(main)
            tables = perturbation.perturb(main) if variant == "perturbed" else []
            if variant == "overflow":
                perturbation.record_overflow(main)
            if variant == "spread":
                nan_spreading.spread_nan(main)
            narrow_weights.retype(main, self._narrow)
            mlir.update_type(main)
            return mlir.to_bytecode(module), tables


def _refined(module: ir.Module, shapes: Sequence[tuple[int, ...]]) -> ir.Module:
    main = ir.SymbolTable(module.operation)["main"]
    for parameter, shape in zip(mlir.body(main).arguments, shapes):
        symbolic = stablehlo.ConvertOp(parameter.type, parameter, ip=ir.InsertionPoint.at_block_begin(mlir.body(main)))
        parameter.replace_all_uses_except(symbolic.result, symbolic.operation)
        parameter.set_type(ir.RankedTensorType.get(shape, parameter.type.element_type))
    mlir.update_type(main)
    return xla.refine_polymorphic_shapes(module)


def _checked_calls(module: ir.Module, known: Container[str]) -> set[str]:
    """A custom call runs native code that the artifact chooses, so even one in a dead branch is refused."""
    targets = {mlir.target(op) for op in mlir.within(module.operation) if op.name == "stablehlo.custom_call"}
    if unknown := sorted(name for name in targets if name not in known and name != "shape_assertion"):
        raise NotRunnable(f"it holds custom calls that are not known to be safe to run ({', '.join(unknown)})")
    return targets


@contextlib.contextmanager
def _failing(how: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, ir.MLIRError) as error:
        gist = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        if "out of memory" in str(error).lower() or "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(gist) from None  # the model's run would lack it too
        raise NotRunnable(f"XLA's CPU back end {how} ({gist})") from None
