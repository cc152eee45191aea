"""The formats made of plain TensorFlow ops: `saved_model`, `graph_def` and `tfjs`.

Each takes the optimized program that a .tflite would be made of, rewrites what its runtimes lack, and builds the graph
as the tf back end does. TensorFlow is loaded when one is first asked for.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, cast

from jax2tflite.emitter.entry import Entry
from jax2tflite.emitter.ir.rewrite import Program
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options


class Format(Protocol):
    """A module of this package, named after its value of the option `format`."""

    def adapt(self, program: Program) -> Program:
        """An optimized program, in the ops that the format's runtimes have. Refuses what they cannot express."""

    def write(
        self, entries: Sequence[Entry], programs: Sequence[Program], output: Path, options: Options, limits: Limits
    ) -> None:
        """Takes the entries' adapted programs."""


def named(name: str) -> Format:
    return cast(Format, importlib.import_module(f"{__name__}.{name}"))
