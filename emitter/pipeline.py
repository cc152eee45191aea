"""The stages of a conversion, from files to files."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from jax2tflite.emitter import compiler, formats, quantize, signatures, targets
from jax2tflite.emitter.formats import c_header as header
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.loading import by_signature, load_entries
from jax2tflite.emitter.ir import Program, workspace
from jax2tflite.emitter.parity import divergence
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.parity.tracing import Build
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.reporting import Progress, Stopwatch, unchecked
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.files.folders import check_tokenizer, files_of
from jax2tflite.schemas import Inspection, InvalidOption, InvalidSamples, Limits, Obstacle, Options, Report, Unsupported

StrPath = str | os.PathLike[str]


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

    A mapping gives a signature for each name, or a tokenizer's files by theirs.
    Raises a `Refusal` for what cannot be done.
    """
    paths = {name: Path(x) for name, x in artifacts.items()} if isinstance(artifacts, Mapping) else Path(artifacts)
    output, shards, stage = Path(output), _files("weights", weights, samples), Stopwatch(progress)
    vocabulary = _tokenizer_files(tokenizer, options)
    with workspace(), Session(options, limits, _path(failing_inputs)) as parity:
        provenance = Provenance(by_signature(paths), shards)
        entries = load_entries(paths, options, shards, limits, stage)
        stage("optimize")
        programs = _legalized(entries, options)
        if options.format == "litertlm":
            from jax2tflite.emitter.formats.litertlm import conversion  # few need its libraries

            for entry in entries:
                divergence.check(entry, [], limits.run_seconds)
            texts = list(map(Path, samples))
            report = conversion.convert(entries, vocabulary, texts, output, options, limits, provenance, stage)
        else:
            parity.begin(entries, list(map(Path, samples)))
            _check_samples(parity.samples, options)
            targets.named(options.target).check_request(entries)
            inputs = {name: [sample.inputs for sample in each] for name, each in parity.samples.items()}
            quantizer = quantize.Quantizer(entries, options, inputs, stage)
            programs = compiler.optimize(programs, options, quantizer.passes)
            stage("emit")
            if options.is_plain_tensorflow:
                report = _plain_tensorflow(entries, programs, output, parity, stage)
            else:
                report = _tflite(entries, programs, output, parity, provenance, quantizer, stage)
    report.artifacts = [path.name for path in by_signature(paths).values()]
    report.summarize_weights()
    report.seconds = stage.seconds()
    return report


def _tflite(
    entries: list[Entry],
    programs: list[Program],
    output: Path,
    parity: Session,
    source: Provenance,
    quantizer: quantize.Quantizer,
    stage: Progress,
) -> Report:
    options, target = parity.options, targets.named(parity.options.target)
    programs = compiler.fit(programs, options)
    model, report = compiler.emit(entries, programs, options), unchecked(entries, options, converted=True)
    model.metadata |= source.entries(options, report.versions)
    if options.quantize != "none":
        stage("quantize")
        model = _quantized(quantizer.quantize(model, programs), parity, report)
    else:
        model, notes = quantize.with_integer_weights(model, options)
        report.notes += notes
    if options.format == "c_header":
        header.check_size(model)
    report.notes += target.hold(model, options)
    model.write(output)
    stored, devices = StoredModel(output), target.runtimes(model, output, parity.limits, report, parity.stack)
    report.model, report.signatures = stored.facts, signatures.of_tflite(entries, stored, model)
    if parity.is_on:
        stage("check")
        emitted = {entry.name: program for entry, program in zip(entries, programs)}
        parity.check_tflite(report, stored, model, Build(model, emitted, partial(_rebuilt, options)), devices)
    if options.format == "c_header":
        header.write_over(output, model, options.c_name or "model", report.micro)
    return report


def _check_samples(samples: Mapping[str, Sequence[Sample]], options: Options) -> None:
    needs_them = options.is_calibrated or options.quantize == "auto"
    if needs_them and (bare := [name for name, each in samples.items() if not each]):
        raise InvalidSamples(
            f"quantize={options.quantize} is calibrated on samples, and there are none for {', '.join(bare)}. "
            "Send .npz files of typical inputs as `samples`, or use quantize=int8_weights, which needs none."
        )


def _quantized(done: quantize.Quantized, parity: Session, report: Report) -> ModelFile:
    report.quantization = done.facts
    report.notes += done.notes
    for name, unseen in done.held_out.items():
        done.facts.held_out[name] = [x.name for x in parity.samples[name] if any(x.inputs is each for each in unseen)]
    if parity.is_on:
        firsts = {cases.entry.name: cases.ordinary[0].sample.inputs for cases in parity.cases()}
        done.facts.losses = done.rank_layers(firsts)
    return done.model


def _plain_tensorflow(
    entries: list[Entry], programs: list[Program], output: Path, parity: Session, stage: Progress
) -> Report:
    from jax2tflite.emitter.formats.graph_def import output_nodes  # these load TensorFlow
    from jax2tflite.emitter.formats.plain.runners import opened

    options = parity.options
    plain = formats.named(options.format)
    programs = [plain.adapt(program) for program in programs]
    plain.write(entries, programs, output, options, parity.limits)
    report = unchecked(entries, options, converted=True)
    for entry, program in zip(entries, programs):
        names = list(program.outputs)
        names = output_nodes(program.inputs, names) if options.format == "graph_def" else names
        report.signatures.append(signatures.of_plain_tensorflow(entry, program, names))
    if parity.is_on:
        stage("check")
        with opened(options.format, output, parity.limits.run_seconds) as runner:
            parity.check(report, [runner])
        report.notes += runner.notes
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
    if options.format != "tflite":
        raise InvalidOption(f"verify checks a .tflite, and format={options.format} is not one. Leave `format` out.")
    stage = Stopwatch(progress)
    with workspace(), Session(options, limits, _path(failing_inputs)) as parity:
        entries = load_entries(Path(artifact), options, _files("weights", weights, samples), limits, stage)
        stage("check")
        stored = StoredModel(Path(model))
        parity.begin(entries, list(map(Path, samples)))
        report = unchecked(entries, options, converted=False)
        graphs = stored.unpacked()
        report.model, report.signatures = stored.facts, signatures.of_tflite(entries, stored, graphs)
        parity.check_tflite(report, stored, graphs, build=None)
    report.summarize_weights()
    report.seconds = stage.seconds()
    return report


def inspect(artifact: StrPath, options: Options = Options(), *, limits: Limits = Limits()) -> Inspection:
    """Names, shapes, types, platforms, and all that would not convert."""
    with workspace():
        entry, *_ = load_entries(Path(artifact), options, [], limits, lambda _: None)
        obstacles: list[Obstacle] = []
        try:
            programs = _legalized([entry], options)
            if options.is_plain_tensorflow:
                formats.named(options.format).adapt(*compiler.optimize(programs, options))
            elif (target := targets.named(options.target)).kernels:
                fitted = compiler.fit(compiler.optimize(programs, options), options)
                target.hold(compiler.emit([entry], fitted, options), options)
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


def _path(given: StrPath | None) -> Path | None:
    return None if given is None else Path(given)


def _files(part: str, given: StrPath | Sequence[StrPath] | None, samples: Sequence[StrPath] = ()) -> list[Path]:
    paths = [given] if isinstance(given, str | os.PathLike) else given or []
    return [file for path in paths for file in files_of(part, Path(path), map(Path, samples))]


def _tokenizer_files(given: StrPath | Mapping[str, StrPath] | None, options: Options) -> dict[str, Path]:
    named = given if isinstance(given, Mapping) else {file.name: file for file in _files("tokenizer", given)}
    check_tokenizer(list(named), options.format)
    return {name: Path(path) for name, path in named.items()}


def _rebuilt(options: Options, entry: Entry) -> Build:
    """A quick model of a part of a program, in which the parity check looks for a fault."""
    options = options.model_copy(update={"backend": "direct"})
    programs = compiler.fit(compiler.optimize([compiler.legalize(entry.program, options)], options), options)
    return Build(compiler.emit([entry], programs, options), {entry.name: programs[0]}, partial(_rebuilt, options))


def _legalized(entries: Sequence[Entry], options: Options) -> list[Program]:
    """Refuses with every obstacle at once."""
    programs, obstacles = [], [obstacle for entry in entries for obstacle in entry.obstacles]
    for entry in entries:
        try:
            programs.append(compiler.legalize(entry.program, options))
        except Unsupported as refusal:
            obstacles += refusal.obstacles
    if obstacles:
        raise Unsupported(obstacles)
    return programs
