"""The stages of a conversion, from files to files."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from jax2tflite.emitter import artifact, finishing, formats, passes
from jax2tflite.emitter import weights as checkpoints
from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.entry import DEFAULT_SIGNATURE, Entry, load, load_gradient
from jax2tflite.emitter.ir.graph import workspace
from jax2tflite.emitter.ir.rewrite import Program
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.parity.stored_model import StoredModel
from jax2tflite.emitter.parity.tracing import Build
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.reporting import Progress, Stopwatch, unchecked
from jax2tflite.schemas.inspection import Inspection
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, Obstacle, Unsupported
from jax2tflite.schemas.report import Report

_BACKENDS = {"direct": "jax2tflite.emitter.backends.flatbuffer", "tf": "jax2tflite.emitter.backends.tensorflow"}


def convert(
    artifacts: Path | Mapping[str, Path],
    output: Path,
    options: Options = Options(),
    *,
    samples: Sequence[Path] = (),
    weights: Path | None = None,
    limits: Limits = Limits(),
    failing_inputs: Path | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Write the model to `output`, whatever the parity verdict, and return its report.

    A mapping gives a signature for each name. Raises a `Refusal` for what cannot be done.
    """
    stage = Stopwatch(progress)
    with workspace(), Session(options, limits, failing_inputs) as parity:
        provenance = Provenance(_by_signature(artifacts), weights)
        entries = load_entries(artifacts, options, weights, limits, stage)
        stage("optimize")
        programs = _legalized(entries, options)
        parity.begin(entries, samples)
        finishing.check_request(entries, parity.samples, options)
        programs = passes.optimize(programs, options)
        stage("emit")
        if options.is_plain_tensorflow:
            report = _plain_tensorflow(entries, programs, output, parity, stage)
        else:
            report = _tflite(entries, programs, output, parity, provenance, stage)
    report.seconds = stage.seconds()
    return report


def _tflite(
    entries: Sequence[Entry],
    programs: Sequence[Program],
    output: Path,
    parity: Session,
    provenance: Provenance,
    stage: Progress,
) -> Report:
    options = parity.options
    programs = [passes.fit_kernels(program, options) for program in programs]
    model, report = emit(entries, programs, options), unchecked(entries, options, converted=True)
    model.metadata |= provenance.entries(options, report.versions)
    if options.quantize != "none":
        stage("quantize")
        model = finishing.quantized(model, parity, report)
    report.notes += finishing.hold_to_target(model, options)
    model.write(output)
    stored, devices = StoredModel(output), finishing.device_runtimes(model, output, parity, report)
    report.model = stored.facts
    if parity.is_on:
        stage("check")
        emitted = {entry.name: program for entry, program in zip(entries, programs)}
        parity.check_tflite(report, stored, model, Build(model, emitted, partial(_rebuilt, options)), devices)
    if options.format == "c_header":
        finishing.replace_with_header(output, model, options, report)
    return report


def _plain_tensorflow(
    entries: Sequence[Entry], programs: Sequence[Program], output: Path, parity: Session, stage: Progress
) -> Report:
    from jax2tflite.emitter.formats.runners import opened  # it loads TensorFlow

    options = parity.options
    plain = formats.named(options.format)
    plain.write(entries, [plain.adapt(program) for program in programs], output, options, parity.limits)
    report = unchecked(entries, options, converted=True)
    if parity.is_on:
        stage("check")
        with opened(options.format, output, parity.limits.run_seconds) as runner:
            parity.check(report, [runner])
        report.notes += runner.notes
    return report


def verify(
    artifact: Path,
    model: Path,
    options: Options = Options(),
    *,
    samples: Sequence[Path] = (),
    weights: Path | None = None,
    limits: Limits = Limits(),
    failing_inputs: Path | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Check a .tflite from any converter against its artifact, which need not be one that converts here."""
    if options.format != "tflite":
        raise InvalidOption(f"verify checks a .tflite, and format={options.format} is not one. Leave `format` out.")
    stage = Stopwatch(progress)
    with workspace(), Session(options, limits, failing_inputs) as parity:
        entries = load_entries(artifact, options, weights, limits, stage)
        stage("check")
        stored = StoredModel(Path(model))
        parity.begin(entries, samples)
        report = unchecked(entries, options, converted=False)
        report.model = stored.facts
        parity.check_tflite(report, stored, stored.unpacked(), build=None)
    report.seconds = stage.seconds()
    return report


def inspect(artifact: Path, options: Options = Options(), *, limits: Limits = Limits()) -> Inspection:
    """Names, shapes, types, platforms, and all that would not convert."""
    with workspace():
        entry, *_ = load_entries(artifact, options, None, limits, lambda _: None)
        obstacles: list[Obstacle] = []
        try:
            programs = _legalized([entry], options)
            if options.is_plain_tensorflow:
                formats.named(options.format).adapt(*passes.optimize(programs, options))
            elif options.is_for_device:
                fitted = [passes.fit_kernels(program, options) for program in passes.optimize(programs, options)]
                finishing.hold_to_target(emit([entry], fitted, options), options)
        except Unsupported as refusal:
            obstacles = refusal.obstacles
    return Inspection(
        function=entry.artifact.function,
        jax_version=entry.artifact.jax_version,
        platforms=list(entry.artifact.platforms),
        devices=entry.artifact.devices,
        has_gradient=entry.artifact.has_gradient,
        dimensions=entry.constraints.names,
        inputs=[port.described() for port in entry.inputs],
        outputs=[port.described() for port in entry.outputs],
        ops=dict(entry.ops.most_common()),
        obstacles=obstacles,
    )


def load_entries(
    paths: Path | Mapping[str, Path], options: Options, weights: Path | None, limits: Limits, progress: Progress
) -> list[Entry]:
    progress("read")
    artifacts = {name: artifact.read(Path(path)) for name, path in _by_signature(paths).items()}
    checkpoint = checkpoints.read_checkpoint(weights) if weights else {}
    variables = sorted({name for each in artifacts.values() for name in each.variables})
    if unknown := sorted(set(options.pinned) - set(variables)):
        raise InvalidOption(
            f"`dims` pins {', '.join(unknown)}, but the symbolic dimensions are: {', '.join(variables) or 'none'}."
        )

    progress("import")
    entries = [load(name, each, options.pinned, checkpoint, limits) for name, each in artifacts.items()]
    if weights and not any(entry.bound for entry in entries):
        raise checkpoints.nothing_matches(checkpoint, entries[0].artifact.arguments)
    gradients = [load_gradient(entry, limits) for entry in entries] if options.gradient else []
    if clashes := [each.name for each in gradients if each.name in artifacts]:
        raise InvalidOption(f"`gradient` would add a second signature named {clashes[0]}. Rename that artifact's file.")
    return entries + gradients


def _by_signature(paths: Path | Mapping[str, Path]) -> Mapping[str, Path]:
    return paths if isinstance(paths, Mapping) else {DEFAULT_SIGNATURE: paths}


def emit(entries: Sequence[Entry], programs: Sequence[Program], options: Options) -> ModelFile:
    backend = importlib.import_module(_BACKENDS[options.backend])  # TensorFlow takes seconds to load
    model = ModelFile()
    for entry, program in zip(entries, programs):
        subgraph = backend.emit(program, entry.example, model)
        model.add_signature(entry.name, subgraph, list(program.inputs), list(program.outputs))
    return model


def _rebuilt(options: Options, entry: Entry) -> ModelFile:
    """A quick model of a part of a program, in which the parity check looks for a fault."""
    (program,) = passes.optimize([passes.legalize_types(entry.program, options)], options)
    return emit([entry], [passes.fit_kernels(program, options)], options.model_copy(update={"backend": "direct"}))


def _legalized(entries: Sequence[Entry], options: Options) -> list[Program]:
    """Refuses with every obstacle at once."""
    programs, obstacles = [], [obstacle for entry in entries for obstacle in entry.obstacles]
    for entry in entries:
        try:
            programs.append(passes.legalize_types(entry.program, options))
        except Unsupported as refusal:
            obstacles += refusal.obstacles
    if obstacles:
        raise Unsupported(obstacles)
    return programs
