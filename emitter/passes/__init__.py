"""The passes, in order."""

from __future__ import annotations

from emitter.ir.graph import workspace
from emitter.ir.rewrite import Program
from emitter.passes.carriers import to_carriers
from emitter.passes.complex_pairs import split_complex
from emitter.passes.guards import add_guards
from emitter.passes.integers import expand_integers
from emitter.passes.ranks import limit_ranks
from emitter.passes.sizes import add_sizes
from schemas.options import Options


def legalize_types(program: Program, options: Options) -> Program:
    """After this, all that remains converts."""
    return to_carriers(split_complex(program), options)


def optimize(program: Program, options: Options) -> Program:
    program = expand_integers(program)
    return add_guards(program, options.numerics == "strict")


def fit_kernels(program: Program, options: Options) -> Program:
    """Each value of the result is one builtin op."""
    with workspace(simplifying=False):
        return add_sizes(limit_ranks(program))
