"""A .tflite file. The formats that wrap one extend this class."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from jax2tflite.emitter import compiler, quantize, signatures, targets
from jax2tflite.emitter.formats import Format
from jax2tflite.emitter.formats.tflite.mediapipe import MediaPipeTask
from jax2tflite.emitter.formats.tflite.state import with_internal_state
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program, ops
from jax2tflite.emitter.parity.tracing import Build
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.targets.check import TargetCheck
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.emitter.tflite.kernels import release_of
from jax2tflite.schemas import InvalidSamples, Options, Report


class TfLite(Format):
    task: MediaPipeTask | None = None
    _twin: ModelFile | None = None
    """If the model keeps its state in variables, the model that it was made from, which takes and gives the state."""

    @cached_property
    def target(self) -> targets.Target:
        return targets.named(self.options.target)

    def prepare(self, entries: list[Entry], samples: Sequence[Path], tokenizer: Mapping[str, Path]) -> list[Program]:
        self._target_check = TargetCheck(self.target, self.parity)
        if self.options.task != "none":
            self.task = MediaPipeTask(entries, self.options, **self.metadata_files)
        programs = super().prepare(entries, samples, tokenizer)
        needs_samples = self.options.is_calibrated or self.options.quantize == "auto"
        untrained = (x for x, p in zip(entries, programs) if not any(isinstance(y, ops.FakeQuantize) for y in p.values))
        if needs_samples and (bare := [x.name for x in untrained if not self.parity.samples[x.name]]):
            other = self.options.instead("quantize", "int8_weights", "none")
            raise InvalidSamples(
                f"quantize={self.options.quantize} is calibrated on samples, and there are none for {', '.join(bare)}. "
                "Send .npz files of typical inputs as `samples`"
                + (f", or use {other}, which needs none." if other else ".")
            )
        inputs = {name: [sample.inputs for sample in each] for name, each in self.parity.samples.items()}
        labels = {id(sample.inputs): sample.labels for each in self.parity.samples.values() for sample in each}
        self.quantizer = quantize.Quantizer(self.entries, self.options, inputs, self.stage, labels)
        self.passes = self.quantizer.passes
        return programs

    def write(self, programs: list[Program], report: Report, output: Path, source: Provenance) -> Path:
        self.build(self.entries, programs, report, source)
        return self.save(report, output)

    def build(self, entries: list[Entry], programs: list[Program], report: Report, source: Provenance) -> None:
        """Makes `self.model`: emitted, quantized, and patched and validated for the target."""
        programs = compiler.fit(programs, self.options)
        self._fitted = {entry.name: program for entry, program in zip(entries, programs)}
        model = compiler.emit(entries, programs, self.options)
        model.metadata |= source.entries(self.requested, report.versions)
        if self.options.quantize == "none":
            self.model, notes = quantize.with_integer_weights(model, self.options, self.is_dynamic)
        else:
            self.stage("quantize")
            self.after_quantizing(done := self.quantizer.quantize(model, programs))
            self.model, notes, report.quantization = done.model, done.notes, done.facts
        report.notes += notes + self.target.finish(self.model, self.options)

    def after_quantizing(self, done: quantize.Quantized) -> None:
        """Reports the samples that were held out, and the layers that lose most."""
        given = self.parity.samples
        for name, unseen in done.held_out.items():
            done.facts.held_out[name] = [x.name for x in given[name] if any(x.inputs is each for each in unseen)]
        if self.parity.is_on:
            firsts = {cases.entry.name: cases.ordinary[0].sample.inputs for cases in self.parity.cases()}
            done.facts.losses = done.rank_layers(firsts)

    def save(self, report: Report, path: Path) -> Path:
        """Writes the model, and describes it in the report."""
        if self.options.state == "internal":
            self._twin, self.model = self.model, with_internal_state(self.model, self.entries, self.target, report)
        if self.task:
            self.task.write(self.model, self._fitted.values(), path)
            report.notes += self.task.notes(self.parity.samples)
        else:
            self.model.write(path)
        self.stored, self.tflite = StoredModel(path), path
        report.model, report.signatures = self.stored.facts, signatures.of_tflite(self.entries, self.stored, self.model)
        has_the_ops = release_of(self.stored.facts.oldest_runtime) <= (2, 14, 0)
        report.suits_old_runtime = self.target.has_old_runtime and has_the_ops
        return self.target.describe(self.model, path, self.parity, report) or path

    def check(self, report: Report) -> None:
        build = Build(self._twin or self.model, self._fitted, partial(_rebuilt, self.options))
        self._target_check.run(report, self.stored, self.model, build)

    def verify(self, entries: list[Entry], samples: Sequence[Path], report: Report, model: Path) -> None:
        check, stored = TargetCheck(self.target, self.parity), StoredModel(model)
        entries = self.parity.begin(entries, samples)
        graphs = stored.unpacked()
        report.model, report.signatures = stored.facts, signatures.of_tflite(entries, stored, graphs)
        check.run(report, stored, graphs, build=None)


def _rebuilt(options: Options, entry: Entry) -> Build:
    """Quickly compiles a part of a program, so that the parity check can look for the faulty op in it."""
    options = options.model_copy(update={"backend": "direct"})
    programs = compiler.fit(compiler.optimize([compiler.legalize(entry.program, options)], options), options)
    return Build(compiler.emit([entry], programs, options), {entry.name: programs[0]}, partial(_rebuilt, options))


FORMAT = TfLite
