"""What the formats of plain TensorFlow ops share.

Each takes the optimized program that a .tflite would be made from, rewrites the ops that its runtimes lack, and builds
the graph as the tf back end does.
"""

import shutil
from abc import abstractmethod
from pathlib import Path

from jax2tflite.emitter import signatures
from jax2tflite.emitter.formats import Format
from jax2tflite.emitter.formats.plain import for_tensorflow
from jax2tflite.emitter.ir import Program
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.schemas import Report


class PlainFormat(Format):
    rewrite = staticmethod(for_tensorflow.adapt)
    """Rewrites an optimized program in the ops that the format's runtimes have, or raises `Unsupported`."""

    @abstractmethod
    def save(self, programs: list[Program]) -> None:
        """Writes the adapted programs to `self.output`."""

    def output_names(self, program: Program) -> list[str]:
        return list(program.outputs)

    def write(self, programs: list[Program], report: Report, output: Path, source: Provenance) -> Path:
        self.output, programs = output, [self.rewrite(program) for program in programs]
        self.save(programs)
        for entry, program in zip(self.entries, programs):
            report.signatures.append(signatures.of_plain_graph(entry, program, self.output_names(program)))
        return output

    def unzipped(self) -> Path:
        """The check runs the files that the user gets, and not those that the zip was made from."""
        shutil.unpack_archive(self.output, folder := self.scratch / "unzipped", "zip")
        return folder
