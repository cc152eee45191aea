"""Replaces loops and conditionals with straight-line code. The caller decides which, and supplies that code."""

from collections.abc import Callable
from functools import cache

from jax2tflite.emitter.ir import Program, Rules, Value, Values, b, ops, rule

MOST_OPS = 20_000
"""The most ops that one unrolled loop may have."""

Results = Callable[[Value], Values | None]
"""Computes the results of a loop or a conditional without it, or returns None to keep it."""


def inline_control_flow(program: Program, results: Results) -> Program:
    """Repeats, since an inner loop's iteration count may be constant only once the outer loop is unrolled."""
    while (flatter := Rules(_inlined_result, once=True)(program, results=cache(results))) is not program:
        program = flatter
    return program


@rule
def _inlined_result(node: ops.Result, *, results: Results) -> Value | None:
    return b.broadcast_to(found[node.index], node.shape) if (found := results(node.control)) else None
