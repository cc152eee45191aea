"""How a pass is declared, and the driver that runs a list of them."""

import contextlib
import dataclasses
import inspect
import itertools
import operator
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jax2tflite.emitter.ir import Program, Rules, printer, workspace
from jax2tflite.emitter.ir.rewrite import RuleLoop
from jax2tflite.emitter.passes.stages import Stage
from jax2tflite.schemas import Options

DEBUG = "JAX2TFLITE_DEBUG_PASSES"
"""With 1, each pass's output is verified. With a folder, it is also written there."""
_DUMPS = itertools.count()


class BrokenGraph(AssertionError):
    """A bug in the pass that the message names."""


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    needs: Stage
    transform: Callable[..., Any]
    """Maps a program to a program. It may take `options` as a keyword."""
    when: Callable[[Options], object] = lambda _: True
    leaves: Stage | None = None
    """The stage after the pass, if that differs from `needs`."""
    jointly: bool = False
    """Whether `transform` takes and gives all of a model's programs at once."""
    changes_outputs: bool = False
    """Whether the programs' outputs may get other shapes and types."""

    def __call__(self, programs: Sequence[Program], options: Options) -> list[Program]:
        takes_options = isinstance(self.transform, Rules) or "options" in inspect.signature(self.transform).parameters
        transform = partial(self.transform, options=options) if takes_options else self.transform
        return transform(programs) if self.jointly else [transform(program) for program in programs]


def run(passes: Sequence[Pass], programs: Sequence[Program], options: Options) -> list[Program]:
    """Run the passes whose `when` holds, in order, on the programs of one model."""
    stage, debug = passes[0].needs, os.environ.get(DEBUG)
    applying = (each for each in passes if each.when(options))
    for is_simplified, group in itertools.groupby(applying, lambda each: each.needs.is_simplified):
        with contextlib.nullcontext() if is_simplified else workspace(simplifying=False):
            for each in group:
                if each.needs is not stage:
                    message = f"The pass {each.name!r} needs {each.needs.name} programs, not {stage.name} ones."
                    raise BrokenGraph(message)
                before, started, stage = programs, time.perf_counter(), each.leaves or stage
                try:
                    programs = each(programs, options)
                except (TypeError, RuleLoop) as error:
                    raise BrokenGraph(f"The pass {each.name!r} failed: {error}") from error
                if debug and debug != "1":
                    _dump(each.name, programs, time.perf_counter() - started, Path(debug))
                if debug and (each.leaves or any(map(operator.is_not, programs, before))):
                    before = programs if each.changes_outputs else before
                    for violation in itertools.chain(*map(stage.violations, programs, before)):
                        raise BrokenGraph(f"The pass {each.name!r} left a graph that is not {stage.name}: {violation}.")
    return list(programs)


def _dump(name: str, programs: Sequence[Program], seconds: float, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{os.getpid()}-{next(_DUMPS):04}-{re.sub(r'[^a-z]+', '-', name)}.txt"
    path.write_text("\n\n".join([f"# {name}: {seconds:.3f} s", *map(printer.text, programs)]) + "\n", "utf-8")


def is_fast(options: Options) -> bool:
    """Whether `numerics` allows rewrites that may treat NaN and infinity differently, as many fused kernels do."""
    return options.numerics == "fast"
