"""Rewrites the LAPACK calls of JAX 0.4 and 0.5, which XLA no longer has, as today's.

The old ones take flags and sizes as leading operands, and return their scratch space.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.parity.reference import mlir

Flags = Callable[[int], int]
"""The number that an operand holds, by its position."""

_CALL = re.compile(r"(?:lapack|blas)_([sdcz])([a-z]+)(_ffi)?")
_ROUTINES: dict[str, tuple[int, Callable[[Flags], Mapping[str, str | int]]]] = {
    "getrf": (3, lambda _: {}),
    "geqrf": (2, lambda _: {}),
    "potrf": (2, lambda flag: {"uplo": "UL"[flag(0)]}),
    "gehrd": (3, lambda flag: {"low": flag(1), "high": flag(2)}),
    "gesdd": (5, lambda flag: {"mode": "SA"[flag(0)] if flag(1) else "N"}),
    "trsm": (1, lambda x: {"side": "RL"[x(0)], "uplo": "UL"[x(1)], "trans_x": "NTC"[x(2)], "diag": "NU"[x(3)]}),
    **dict.fromkeys(("orgqr", "ungqr"), (1, lambda _: {})),
    **dict.fromkeys(("syevd", "heevd"), (3, lambda flag: {"mode": "V", "uplo": "UL"[flag(0)]})),
    **dict.fromkeys(("sytrd", "hetrd"), (5, lambda flag: {"uplo": "UL"[flag(1)]})),
}
"""For each routine, how many of its results the current call still has, and its attributes."""


def is_lapack(name: str) -> bool:
    return bool(_CALL.fullmatch(name))


def modernize(main: Any) -> None:
    """The function's shapes must be static."""
    for op in list(mlir.within(main)):
        call = _CALL.fullmatch(mlir.target(op))
        if call and call[2] in _ROUTINES and (not call[3] or (call[2] == "trsm" and len(op.operands) > 2)):
            with ir.InsertionPoint(op):
                results = _modern(op, call[1], call[2], is_ffi=bool(call[3]))
            mlir.replace(op, results)


def _modern(op: Any, letter: str, routine: str, is_ffi: bool) -> list[Any]:
    count, attributes = _ROUTINES[routine]
    arrays = [x for x in op.operands if not isinstance(x.type.element_type, ir.IntegerType)]
    operands = [x for x in arrays if x.type.rank]
    for alpha in (x for x in arrays if not x.type.rank):
        operands[-1] = stablehlo.multiply(operands[-1], stablehlo.broadcast_in_dim(operands[-1].type, alpha, []))
    given = {} if is_ffi else attributes(lambda position: _number(op.operands[position]))
    settings = ir.DictAttr.get({name: _attribute(value) for name, value in given.items()})
    types, batch = [x.type for x in op.results], operands[0].type.rank - 2
    named = {
        "call_target_name": ir.StringAttr.get(f"lapack_{letter}{routine}_ffi"),
        "mhlo.backend_config": op.attributes["mhlo.backend_config"] if is_ffi else settings,
        "operand_layouts": _layouts([x.type for x in operands], batch),
        "result_layouts": _layouts(types[:count], batch),
    }
    new = ir.Operation.create("stablehlo.custom_call", types[:count], operands, named)
    return [*new.results, *map(mlir.zeros, types[count:])]


def _number(x: Any) -> int:
    if isinstance(x.owner, ir.Block) or x.owner.operation.name != "stablehlo.constant":
        raise ValueError("a flag of a LAPACK call is not a constant")
    return int(x.owner.attributes["value"].get_splat_value().value)


def _attribute(value: str | int) -> Any:
    if isinstance(value, str):
        return ir.IntegerAttr.get(ir.IntegerType.get_unsigned(8), ord(value))
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value)


def _layouts(types: Sequence[Any], batch: int) -> Any:
    """Matrices are column-major."""
    orders = ([*range(batch, x.rank), *reversed(range(batch))] for x in types)
    return ir.ArrayAttr.get(
        [ir.DenseIntElementsAttr.get(np.array(x, np.int64), type=ir.IndexType.get()) for x in orders]
    )
