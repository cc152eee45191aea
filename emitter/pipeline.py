"""The stages of a conversion, from files to files. Every format and every target takes this one route."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax2tflite.emitter import compiler, formats, targets
from jax2tflite.emitter.frontend.loading import by_signature, load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.reporting import Progress, Stopwatch, unchecked
from jax2tflite.files.folders import StrPath, all_files_of, tokenizer_files
from jax2tflite.schemas import Inspection, Limits, Obstacle, Options, Report, Unsupported


def convert(
    artifacts: StrPath | Mapping[str, StrPath],
    output: StrPath,
    options: Options = Options(),
    *,
    samples: Sequence[StrPath] = (),
    weights: StrPath | Sequence[StrPath] | None = None,
    tokenizer: StrPath | Mapping[str, StrPath] | None = None,
    limits: Limits = Limits(),
    failing_inputs: StrPath | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Write the model to `output`, whatever the parity verdict, and return its report.

    `artifacts` may map signature names to files, and `tokenizer` may map its files' published names to them.
    Raises a `Refusal` if the request cannot be converted.
    """
    paths = {name: Path(x) for name, x in artifacts.items()} if isinstance(artifacts, Mapping) else Path(artifacts)
    output, shards, stage = Path(output), all_files_of("weights", weights, samples), Stopwatch(progress)
    vocabulary = tokenizer_files(tokenizer, options.format)
    with workspace(), Session(options, limits, failing_inputs) as parity:
        writer, provenance = formats.named(options.format)(parity, stage), Provenance(by_signature(paths), shards)
        entries = load_entries(paths, options, shards, limits, stage)
        stage("optimize")
        programs = writer.prepare(entries, list(map(Path, samples)), vocabulary)
        targets.named(writer.options.target).check_request(writer.entries)
        programs = compiler.optimize(programs, writer.options, writer.passes)
        stage("emit")
        report = unchecked(writer.entries, options, converted=True)
        written = writer.write(programs, report, output, provenance)
        if parity.is_on:
            stage("check")
            writer.check(report)
        if written != output:
            shutil.move(written, output)
    report.artifacts = [path.name for path in by_signature(paths).values()]
    report.summarize_weights()
    report.seconds = stage.seconds()
    return report


def verify(
    artifact: StrPath,
    model: StrPath,
    options: Options = Options(),
    *,
    samples: Sequence[StrPath] = (),
    weights: StrPath | Sequence[StrPath] | None = None,
    limits: Limits = Limits(),
    failing_inputs: StrPath | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Check a .tflite from any converter against its artifact, which need not be one that converts here."""
    stage = Stopwatch(progress)
    with workspace(), Session(options, limits, failing_inputs) as parity:
        entries = load_entries(Path(artifact), options, all_files_of("weights", weights, samples), limits, stage)
        stage("check")
        report = unchecked(entries, options, converted=False)
        formats.named(options.format)(parity, stage).verify(entries, list(map(Path, samples)), report, Path(model))
    report.summarize_weights()
    report.seconds = stage.seconds()
    return report


def inspect(artifact: StrPath, options: Options = Options(), *, limits: Limits = Limits()) -> Inspection:
    """The artifact's names, shapes, types and platforms, and every op that would not convert."""
    with workspace():
        entry, *_ = load_entries(Path(artifact), options, [], limits, lambda _: None)
        obstacles: list[Obstacle] = []
        try:
            (program,) = compiler.legalize_all([entry], options)
            formats.named(options.format).validate(entry, program, options)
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
