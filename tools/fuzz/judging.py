"""Compares the model of a bundle of programs with JAX. Sharing one artifact makes each program cheap to test.

An element is wrong if it is further from the op-by-op result than perturbed rounding explains, and far from jitted JAX
as well. Jitted JAX runs last, so XLA compiles only what is about to be reported.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from jax2tflite.emitter.runtimes import RunFailed, RuntimeMissing
from jax2tflite.schemas import Options, Unsupported
from tools.fuzz.evaluation import Evaluation
from tools.fuzz.programs import Array, Program
from tools.fuzz.running import Run, Runner

_TOLERANCE = 1e-4
_ULPS = [4, 4, 1, 2, 8, 0.6] * 8
_MARGIN = 4


@dataclasses.dataclass(frozen=True)
class Verdict:
    kind: Literal["right", "ill-conditioned", "not exportable", "refused", "wrong", "compiler error", "crash"]
    detail: str = ""

    @property
    def is_bug(self) -> bool:
        return self.kind in ("wrong", "compiler error", "crash")

    @property
    def is_of_a_whole_bundle(self) -> bool:
        return self.kind in ("not exportable", "refused", "compiler error", "crash")


def judge(programs: Sequence[Program], options: Options, runner: Runner) -> list[Verdict]:
    """A verdict for each program. If there is no model, or it does not run, they all share that verdict."""

    @jax.jit
    def bundle(*arguments: Sequence[Any]) -> list[Any]:
        return [program.function(*own) for program, own in zip(programs, arguments)]

    try:
        exported = jax.export.export(bundle)(*(program.specs for program in programs))
    except Exception as error:
        return [Verdict("not exportable", str(error))] * len(programs)
    calls = [list(itertools.chain(*call)) for call in zip(*(program.calls for program in programs), strict=True)]
    try:
        runs = runner.run(exported.serialize(), options, calls)
    except Unsupported as refusal:
        return [Verdict("refused", str(refusal))] * len(programs)
    except RunFailed as failure:
        return [Verdict("crash", str(failure))] * len(programs)
    except RuntimeMissing:
        raise
    except Exception as error:
        return [Verdict("compiler error", f"{type(error).__name__}: {error}")] * len(programs)
    tree = exported.out_tree
    parts = [[dataclasses.replace(x, results=own) for own in jax.tree.unflatten(tree, x.results)] for x in runs]
    return [_verdict(program, own, options.keeps_nan) for program, *own in zip(programs, *parts)]


def _verdict(program: Program, runs: Sequence[Run], keeps_nan: bool) -> Verdict:
    verdict, calls = Verdict("right"), program.calls

    @functools.cache
    def evaluated(call: int, ulps: float = 0, seed: int = 0) -> Evaluation:
        return Evaluation(program, calls[call], ulps, seed)

    for run in runs:
        exact = evaluated(run.call)
        ends_finite = not exact.overflows and all(np.isfinite(x).all() for x in exact.results)
        is_promised = exact.is_finite or (
            run.runtime.keeps_infinity and exact.is_defined and (keeps_nan or ends_finite)
        )
        for position, (have, want) in enumerate(zip(run.results, exact.results, strict=True)):
            where = f"On {run.runtime.name}, result {position} of call {run.call}"
            if (have.dtype, have.shape) != (want.dtype, want.shape):
                return Verdict("wrong", f"{where} is {have.dtype}{have.shape}, not {want.dtype}{want.shape}.")
            if not is_promised or np.array_equal(have, want):
                continue
            error = _distance(have, want)
            wrong = error > _tolerance(want)
            if not wrong.any():
                continue
            verdict = Verdict("ill-conditioned")
            for seed, ulps in enumerate(_ULPS):
                if wrong.any():
                    wrong &= error > _MARGIN * _distance(evaluated(run.call, ulps, seed).results[position], want)
            if wrong.any():
                jitted = np.asarray(program.function(*calls[run.call])[position])
                wrong &= error > _MARGIN * _distance(jitted, want)
            if wrong.any():
                index = tuple(np.argwhere(wrong)[0].tolist())
                return Verdict("wrong", f"{where} has {have[index]!s} at {list(index)}, and JAX {jitted[index]!s}.")
    return verdict


@np.errstate(all="ignore")
def _distance(x: Array, y: Array) -> Array:
    """Infinite between unequal integers, and from a NaN to anything else."""
    gap = abs(x.astype(np.float64) - y) if y.dtype.kind == "f" else np.inf
    return np.where((x == y) | ((x != x) & (y != y)), 0, np.where(np.isnan(gap), np.inf, gap))


def _tolerance(want: Array) -> Array:
    sizes = np.where(np.isfinite(want), abs(want.astype(np.float64)), 0)
    ordinary = sizes[sizes < 1e8]  # a mask's -1e9 says nothing of the rest
    return _TOLERANCE * (sizes + (ordinary.mean() if ordinary.size else 0)) + 1e-36
