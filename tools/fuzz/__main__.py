"""Converts random programs, compares the models with JAX, and prints each failing program after shrinking it."""

import argparse
import contextlib
import gc
import itertools
import math
import os
import sys
import time
import warnings
from collections import Counter

import jax

from jax2tflite.emitter.passes.driver import DEBUG
from tools.fuzz import campaign
from tools.fuzz.programs import PRELUDE
from tools.fuzz.running import Runner

# Each op runs a few times on small arrays, so nearly all of XLA's time goes into compiling.
_XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tools.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no bundle after this long")
    parser.add_argument("--bundle", type=int, default=campaign.BLOCK, help="the most programs in one model")
    parser.add_argument("--no-shrink", action="store_true", help="print what fails as it was drawn, without inputs")
    for option in ("--target", "--backend", "--numerics", "--cpu-fallback"):
        parser.add_argument(option, default=argparse.SUPPRESS, help="as for a conversion")
    return parser


def main() -> int:
    given = vars(_parser().parse_args())
    seed, count, bundle, no_shrink = map(given.pop, ("seed", "count", "bundle", "no_shrink"))
    deadline = time.monotonic() + given.pop("seconds")
    seeds = itertools.takewhile(lambda _: time.monotonic() < deadline, range(seed, seed + count))
    os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS)
    os.environ.setdefault(DEBUG, "1")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    gc.set_threshold(200_000)
    warnings.simplefilter("ignore", FutureWarning)  # of what JAX takes today and means to reject

    print(PRELUDE)
    tally, has_bugs = Counter[tuple[str, str]](), False
    with contextlib.closing(Runner()) as runner, contextlib.suppress(KeyboardInterrupt):
        for outcome in campaign.run(seeds, given, runner, bundle):
            tally[_setting(outcome), outcome.verdict.kind] += len(outcome.programs)
            has_bugs |= outcome.verdict.is_bug
            if outcome.verdict.detail:
                is_shrunk = outcome.verdict.is_bug and not no_shrink
                _show(campaign.shrunk(outcome, runner) if is_shrunk else outcome, with_inputs=is_shrunk)
    for (setting, kind), number in sorted(tally.items()):
        print(f"# {setting}: {number} {kind}")
    return int(has_bugs)


def _setting(outcome: campaign.Outcome) -> str:
    return f"backend={outcome.options.backend} numerics={outcome.options.numerics}"


def _show(outcome: campaign.Outcome, with_inputs: bool) -> None:
    seeds, verdict = ", ".join(map(str, outcome.programs)), outcome.verdict
    print(f"# Seed {seeds}, {_setting(outcome)}: {verdict.kind}. {' '.join(verdict.detail.split()):.300}")
    for program in outcome.programs.values() if verdict.is_bug else ():
        print(program if with_inputs else program.source, end="\n\n")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
