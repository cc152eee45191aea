"""The stages of a conversion, from files to files. Every format and every target takes this one route."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jax2tflite.emitter import compiler, formats, targets
from jax2tflite.emitter.frontend.loading import by_signature, load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.ir.pages import trim_heap
from jax2tflite.emitter.parity.samples import read_samples
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.release.operations import apply_gate, compare, inspect_model
from jax2tflite.emitter.release.subject import Subject
from jax2tflite.emitter.remedies import add_remedies
from jax2tflite.emitter.reporting import Progress, Stopwatch, unchecked
from jax2tflite.files.file_types import is_tflite
from jax2tflite.files.folders import StrPath, all_files_of, check_metadata_files, tokenizer_files
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import Inspection, Limits, Obstacle, Options, Report, Unsupported
from jax2tflite.schemas.options import GATE_OPTIONS
from jax2tflite.schemas.problem import GateFailed
from jax2tflite.schemas.release import gate_problem
from jax2tflite.schemas.task import METADATA_PARTS

__all__ = ["compare", "convert", "inspect", "verify"]

# With any other value of these, a stage after legalization may refuse.
_DECIDED_LATE = ("target", "quantize", "format", "task", *GATE_OPTIONS)


def convert(
    artifacts: StrPath | Mapping[str, StrPath],
    output: StrPath,
    options: Options = Options(),
    *,
    samples: Sequence[StrPath] = (),
    weights: StrPath | Sequence[StrPath] | None = None,
    tokenizer: StrPath | Mapping[str, StrPath] | None = None,
    class_names: StrPath | Sequence[StrPath] | None = None,
    vocabulary: StrPath | Sequence[StrPath] | None = None,
    baseline: StrPath | None = None,
    limits: Limits = Limits(),
    failing_inputs: StrPath | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Write the model to `output`, whatever the parity verdict and the gate say, and return its report.

    `artifacts` may map signature names to files, and `tokenizer` may map its files' published names to them.
    Raises a `Refusal` if the request cannot be converted.
    """
    paths = {name: Path(x) for name, x in artifacts.items()} if isinstance(artifacts, Mapping) else Path(artifacts)
    shards, named = all_files_of("weights", weights, samples), tokenizer_files(tokenizer, options.format)
    for_metadata = {part: all_files_of(part, given) for part, given in zip(METADATA_PARTS, (class_names, vocabulary))}
    check_metadata_files(for_metadata, options.task)
    run = partial(_convert, paths, list(map(Path, samples)), shards, named, for_metadata, limits)
    report = run(Path(output), options, progress, baseline, failing_inputs)

    def attempt(changed: Options) -> Report:
        with scratch_folder() as folder:
            return run(Path(folder, Path(output).name), changed, lambda _: progress("check: trying a remedy"))

    add_remedies(report, options, attempt, 2 * limits.run_seconds)
    return report


def _convert(
    paths: Path | Mapping[str, Path],
    samples: Sequence[Path],
    shards: Sequence[Path],
    tokenizer: Mapping[str, Path],
    metadata_files: Mapping[str, Sequence[Path]],
    limits: Limits,
    output: Path,
    options: Options,
    progress: Progress,
    baseline: StrPath | None = None,
    failing_inputs: StrPath | None = None,
) -> Report:
    stage = Stopwatch(progress)
    with workspace(), Session(options, limits, failing_inputs) as parity:
        writer = formats.named(options.format)(parity, stage, metadata_files)
        earlier = _baseline(baseline, writer)
        entries = load_entries(paths, options, shards, limits, stage)
        provenance = Provenance(entries)
        stage("optimize")
        programs = writer.prepare(entries, samples, tokenizer)
        targets.named(writer.options.target).check_request(writer.entries)
        programs = compiler.optimize(programs, writer.options, writer.passes, writer.tuning)
        stage("emit")
        report = unchecked(writer.entries, options, converted=True)
        written = writer.write(programs, report, output, provenance)
        if parity.is_on:
            stage("check")
            trim_heap()
            writer.check(report)
        if earlier or options.among(GATE_OPTIONS):
            stage("gate")
            size = report.model.size if report.model else written.stat().st_size
            apply_gate(report, size, writer.tflite, earlier, writer.entries, samples, parity)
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
    baseline: StrPath | None = None,
    limits: Limits = Limits(),
    failing_inputs: StrPath | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Check a .tflite from any converter against its artifact, which need not be one that converts here."""
    stage = Stopwatch(progress)
    with workspace(), Session(options, limits, failing_inputs) as parity:
        checker = formats.named(options.format)(parity, stage)
        earlier = _baseline(baseline, checker)
        entries = load_entries(Path(artifact), options, all_files_of("weights", weights, samples), limits, stage)
        stage("check")
        report = unchecked(entries, options, converted=False)
        checker.verify(entries, files := list(map(Path, samples)), report, model := Path(model))
        if earlier or options.among(GATE_OPTIONS):
            stage("gate")
            apply_gate(report, model.stat().st_size, model, earlier, entries, files, parity)
    report.summarize_weights()
    report.seconds = stage.seconds()
    return report


def _baseline(path: StrPath | None, writer: formats.Format) -> Subject | None:
    """Opened before the conversion, so that a wrong file is refused at once."""
    if path is None:
        return None
    return writer.parity.enter_context(Subject(writer.unwrapped(Path(path)), "The baseline", writer.limits))


def inspect(
    artifact: StrPath,
    options: Options = Options(),
    *,
    samples: Sequence[StrPath] = (),
    weights: StrPath | Sequence[StrPath] | None = None,
    tokenizer: StrPath | Mapping[str, StrPath] | None = None,
    class_names: StrPath | Sequence[StrPath] | None = None,
    vocabulary: StrPath | Sequence[StrPath] | None = None,
    limits: Limits = Limits(),
    progress: Progress = lambda _: None,
) -> Inspection:
    """The names, shapes and types of an artifact or a .tflite, and every op that would not convert.

    It raises whatever else `convert` would raise before the parity check.
    """
    if is_tflite(Path(artifact)):
        return inspect_model(Path(artifact), options, limits)
    options, files, obstacles = options.model_copy(update={"parity": "off"}), list(map(Path, samples)), list[Obstacle]()
    is_rehearsed = bool(options.among(_DECIDED_LATE))
    if is_rehearsed:
        with scratch_folder() as folder, _listing(obstacles):
            given: dict[str, Any] = {"samples": samples, "weights": weights, "tokenizer": tokenizer, "limits": limits}
            given |= {"class_names": class_names, "vocabulary": vocabulary}
            if problem := gate_problem(convert(artifact, folder / "model", options, progress=progress, **given).gate):
                raise GateFailed(problem.detail)
    with workspace(), Session(options, limits) as parity:
        shards = all_files_of("weights", weights, samples)
        entries = load_entries(Path(artifact), options, shards, limits, (lambda _: None) if is_rehearsed else progress)
        if not is_rehearsed:
            with _listing(obstacles):
                compiler.legalize_all(entries, options)
                parity.begin(entries, files)
        if files and not options.is_chat_model:
            read_samples(files, entries, limits)
    entry = entries[0]
    return Inspection(
        function=entry.artifact.function,
        jax_version=entry.artifact.jax_version,
        platforms=list(entry.artifact.platforms),
        devices=entry.artifact.devices,
        has_gradient=entry.artifact.has_gradient,
        dimensions=entry.constraints.names,
        inputs=[port.described() for port in entry.external.inputs],
        outputs=[port.described() for port in entry.external.outputs],
        ops=dict(entry.ops.most_common()),
        obstacles=obstacles,
    )


@contextlib.contextmanager
def _listing(obstacles: list[Obstacle]) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        obstacles += refusal.obstacles
