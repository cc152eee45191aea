"""An ONNX model, written straight from the optimized program and checked in ONNX Runtime."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax2tflite.emitter import signatures
from jax2tflite.emitter.formats import Format
from jax2tflite.emitter.formats.onnx import rewrites
from jax2tflite.emitter.frontend.artifact.names import distinct
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, Program
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.runtimes import Worker
from jax2tflite.schemas import InvalidOption, Report

_WITHOUT_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


class Onnx(Format):
    def prepare(self, entries: list[Entry], samples: Sequence[Path], tokenizer: Mapping[str, Path]) -> list[Program]:
        if not importlib.util.find_spec("onnx") or (self.parity.is_on and not importlib.util.find_spec("onnxruntime")):
            raise InvalidOption(
                "`format=onnx` needs an extra where the conversion runs: pip install 'jax2tflite[onnx]'"
            )
        if entries[1:]:
            raise InvalidOption(
                f"`format=onnx` holds one function, and this model has {len(entries)} signatures. "
                "Convert them one at a time."
            )
        return super().prepare(entries, samples, tokenizer)

    def write(self, programs: list[Program], report: Report, output: Path, source: Provenance) -> Path:
        from jax2tflite.emitter.formats.onnx import model  # needs the extra

        program = rewrites.adapt(programs[0])
        # Inputs and outputs share one namespace, so an output that has an input's name gets a suffix.
        names = distinct([*program.outputs, *program.inputs])[: len(program.outputs)]
        signature = signatures.of_plain_graph(self.entries[0], program, names)
        model.write(program, signature, source.entries(self.requested, report.versions), output)
        self.output, report.signatures = output, [signature]
        return output

    def check(self, report: Report) -> None:
        script, seconds = Path(__file__).with_name("worker.py"), self.limits.run_seconds
        worker = Worker.running(script, "onnxruntime", seconds, environment=_WITHOUT_TELEMETRY)
        self.parity.callback(worker.close)
        self.parity.check(report, [_OnnxRuntime(worker, self.output)])


@dataclasses.dataclass
class _OnnxRuntime:
    worker: Worker
    path: Path
    name, is_decisive, keeps_infinity, most_samples = "onnxruntime", True, True, None

    @property
    def description(self) -> str:
        return f"ONNX Runtime {self.worker.version} on the CPU"

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs, _ = self.worker.exchange(list(inputs.values()), model=str(self.path), inputs=list(inputs))
        return {port.name: x for port, x in zip(entry.outputs, outputs, strict=True)}


FORMAT = Onnx
