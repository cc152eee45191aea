"""Mutates the compiler's rules and lowerings, and prints the mutants that the parity check misses."""

import argparse
import contextlib
import gc
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from tools.faults import campaign, mutation
from tools.faults.programs import PROGRAMS

_NEEDED = 0.98


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the choice of mutants")
    parser.add_argument("--each", type=int, default=1, help="how many mutants that change a result, in each function")
    parser.add_argument("--match", default="", help="a pattern for the functions, such as fuse.norms")
    parser.add_argument("--helpers", action="store_true", help="the other functions, and not the rules and lowerings")
    given = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiling is nearly all of XLA's time
    gc.set_threshold(200_000)
    warnings.simplefilter("ignore")

    outcomes = []
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        targets = [x for x in mutation.targets() if x.is_rule != given.helpers and re.search(given.match, x.name)]
        for outcome in campaign.run(targets, PROGRAMS, Path(folder), given.seed, given.each):
            outcomes.append(outcome)
            if outcome.kind == "missed":
                print(f"Missed {outcome.mutant}\n    in {outcome.program}", flush=True)

    counts, changing = Counter(each.kind for each in outcomes), [each for each in outcomes if each.program]
    caught = [each for each in outcomes if each.kind == "caught"]
    functions = len({each.mutant.target for each in changing})
    share = len(caught) / max(len(changing), 1)
    print(f"{len(outcomes)} mutants: {counts['no model']} gave no model, and {counts['no change']} changed no result.")
    print(f"{len(changing)} did, in {functions} {'helpers' if given.helpers else 'rules and lowerings'}.")
    print(f"Parity caught {len(caught)} ({share:.1%}), {sum(x.by_a_probe for x in caught)} of them only by a probe.")
    print(f"{sum(x.is_gross for x in caught)} of those models do not run, or give other shapes.")
    return int(share < _NEEDED)


if __name__ == "__main__":
    sys.exit(main())
