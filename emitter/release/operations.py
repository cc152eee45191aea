"""`compare`, the inspection of a .tflite, and the gate at the end of `convert` and `verify`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from jax2tflite.emitter import targets
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity.samples import read_samples
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.release import changes, gate, inputs
from jax2tflite.emitter.release.subject import Subject
from jax2tflite.emitter.reporting import Progress
from jax2tflite.files.folders import StrPath
from jax2tflite.schemas import Inspection, InvalidSamples, Limits, Options, Report, Tensor
from jax2tflite.schemas.options import GATE_OPTIONS
from jax2tflite.schemas.release import DeclaredTensor, ModelComparison


def compare(
    old: StrPath,
    new: StrPath,
    options: Options = Options(),
    *,
    samples: Sequence[StrPath] = (),
    limits: Limits = Limits(),
    progress: Progress = lambda _: None,
) -> ModelComparison:
    """With a budget among the options, the new model is also held to the gate."""
    progress("compare")
    with (
        workspace(),
        Subject(Path(old), "The old model", limits) as before,
        Subject(Path(new), "The new model", limits) as after,
    ):
        given = _fitting_either(before, after, list(map(Path, samples)), limits)
        found = changes.compare(before, after, given)
        if options.among(GATE_OPTIONS):
            found.gate += [*gate.of_size(found.new.size, options), *gate.of_model(after, given, options)]
            found.gate += gate.of_changes(found, options)
    return found


def _fitting_either(old: Subject, new: Subject, paths: Sequence[Path], limits: Limits) -> inputs.Samples:
    """By the new model's names. After an input is renamed, the files may still have the old model's."""
    try:
        return inputs.from_files(new, paths, limits) if paths else {}
    except InvalidSamples as refusal:
        with contextlib.suppress(InvalidSamples):
            given, found = inputs.from_files(old, paths, limits), {}
            for key, old_key in changes.signature_pairs(old, new).items():
                names = changes.tensor_pairs(new.signatures[key].inputs, old.signatures[old_key].inputs)
                found[key] = [inputs.renamed(sample, names) for sample in given[old_key]]
            return found
        raise refusal from None


def apply_gate(
    report: Report,
    size: int,
    model: Path | None,
    baseline: Subject | None,
    entries: Sequence[Entry],
    samples: Sequence[Path],
    parity: Session,
) -> None:
    """Fills in the report's `gate` and `baseline`. `model` is the .tflite, if the format has one."""
    options = parity.options
    report.gate += gate.of_size(size, options)
    if model and (baseline or options.max_memory or options.oldest_runtime):
        with Subject(model, "The new model", parity.limits) as new:
            given = inputs.from_entries(new, entries, parity.samples or read_samples(samples, entries, parity.limits))
            arena = report.npu.sram_bytes if report.npu else report.micro.arena_bytes if report.micro else None
            report.gate += gate.of_model(new, given, options, arena)
            if baseline:
                report.baseline = changes.compare(baseline, new, given)
                report.gate += gate.of_changes(report.baseline, options)


def inspect_model(path: Path, options: Options, limits: Limits) -> Inspection:
    def described(x: DeclaredTensor) -> Tensor:
        return Tensor(name=x.name, shape=["?" if n < 0 else n for n in x.shape], dtype=x.dtype, jax_dtype=x.dtype)

    with Subject(path, "The model", limits) as model:
        first = model.description.signatures[0]
        return Inspection(
            function=first.name,
            jax_version=None,
            platforms=[],
            devices=1,
            has_gradient=False,
            dimensions=[],
            inputs=list(map(described, first.inputs)),
            outputs=list(map(described, first.outputs)),
            ops=model.description.ops,
            obstacles=targets.named(options.target).obstacles(model.graphs),
            model=model.description,
        )
