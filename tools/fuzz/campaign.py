"""Runs a range of seeds in bundles, and bisects a failing bundle to find the failing programs."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping

from jax2tflite.schemas import Options
from tools.fuzz.generation import generate
from tools.fuzz.judging import Verdict, judge
from tools.fuzz.programs import Program
from tools.fuzz.running import Runner
from tools.fuzz.shrinking import shrink

BLOCK = 20
"""This many consecutive seeds share their options and symbolic sizes, and so can share a model."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    programs: Mapping[int, Program]
    """By seed. There are several only if they fail together, and neither half of them does."""
    options: Options
    verdict: Verdict


def run(seeds: Iterable[int], given: Mapping[str, object], runner: Runner, bundle: int = BLOCK) -> Iterator[Outcome]:
    """The seed decides the back end and the numerics, unless they are among the `given` options."""
    for (block, _), members in itertools.groupby(seeds, lambda seed: (seed // BLOCK, seed % BLOCK // bundle)):
        # Two blocks in 20 go to the tf back end, which takes several times as long.
        chosen = {"backend": "tf" if block % 20 in (2, 3) else "direct", "numerics": "strict" if block % 2 else "fast"}
        options, sizes = Options.model_validate({**chosen, **given}), _sizes(random.Random(block))
        programs = {seed: generate(seed, sizes, finite=not options.keeps_nan) for seed in members}
        yield from outcomes(programs, options, runner)


def _sizes(rng: random.Random) -> list[dict[str, int]]:
    """None for most blocks. The others run at an ordinary size, and at one where a slice or a window is empty."""
    if rng.random() < 0.8:
        return [{}]
    symbols = rng.choice(["b", "bt"])
    return rng.sample([{symbol: rng.choice(each) for symbol in symbols} for each in ([3, 4, 7], [1, 1, 2])], 2)


def outcomes(programs: Mapping[int, Program], options: Options, runner: Runner) -> list[Outcome]:
    verdicts = dict(zip(programs, judge(list(programs.values()), options, runner)))
    found = [Outcome({seed: programs[seed]}, options, verdict) for seed, verdict in verdicts.items()]
    seeds, shared = list(programs), found[0].verdict
    if len(seeds) == 1 or not shared.is_of_a_whole_bundle:
        return found
    halves = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
    found = [x for half in halves for x in outcomes({seed: programs[seed] for seed in half}, options, runner)]
    return found if any(x.verdict.kind == shared.kind for x in found) else [Outcome(programs, options, shared)]


def shrunk(outcome: Outcome, runner: Runner) -> Outcome:
    """A smaller program with the same kind of verdict. One that fails only in its bundle stays as it is."""
    (seed, program), *others = outcome.programs.items()
    verdicts = []

    def fails(candidate: Program) -> bool:
        (verdict,) = judge([candidate], outcome.options, runner)
        if is_alike := verdict.kind == outcome.verdict.kind:
            verdicts.append(verdict)
        return is_alike

    if others or not fails(program):
        return outcome
    smallest = shrink(program, fails)
    return Outcome({seed: smallest}, outcome.options, verdicts[-1])
