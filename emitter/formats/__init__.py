"""The formats besides .tflite: a C `header`, and `saved_model`, `graph_def` and `tfjs` of plain TensorFlow ops.

Each of those takes the optimized program that a .tflite would be made of, rewrites what its runtimes lack, and builds
the graph as the tf back end does. TensorFlow is loaded when one is first asked for.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, cast

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program
from jax2tflite.schemas import Limits, Options


class Format(Protocol):
    """A module of this package, named after its value of the option `format`."""

    def adapt(self, program: Program) -> Program:
        """An optimized program, in the ops that the format's runtimes have. Refuses what they cannot express."""

    def write(
        self, entries: list[Entry], programs: list[Program], output: Path, options: Options, limits: Limits
    ) -> None:
        """Takes the entries' adapted programs."""


def named(name: str) -> Format:
    return cast(Format, importlib.import_module(f"{__name__}.{name}"))
