"""The results of a solver's call that carry nothing."""

from __future__ import annotations

from collections.abc import Sequence

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.graph import Value
from jax2tflite.emitter.lowering.registry import ResultType

Types = Sequence[ResultType]


def success(a: Value) -> Value:
    """The `info` of a call on these matrices that cannot fail."""
    return b.full(a.shape[:-2], 0, I32)


def completed(results: Sequence[Value | None], types: Types) -> list[Value]:
    """Zeros stand for each None, and for the results past the given ones: scratch space that nothing reads."""
    given = [*results, *[None] * (len(types) - len(results))]
    return [
        x or b.full(tuple(1 if size is None else size for size in shape), 0, dtype)
        for x, (shape, dtype) in zip(given, types)
    ]
