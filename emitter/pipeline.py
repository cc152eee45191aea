"""The stages of a conversion, from files to files."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from emitter import artifact, formats, passes
from emitter import weights as checkpoints
from emitter.backends.model_file import ModelFile
from emitter.entry import DEFAULT_SIGNATURE, Entry, load
from emitter.ir.graph import workspace
from emitter.ir.rewrite import Program
from schemas.inspection import Inspection
from schemas.limits import Limits
from schemas.options import Options
from schemas.problem import InvalidOption, Obstacle, Unsupported
from schemas.report import Report

Progress = Callable[[str], None]

_BACKENDS = {"direct": "emitter.backends.flatbuffer", "tf": "emitter.backends.tensorflow"}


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
    with workspace():
        entries = load_entries(artifacts, options, weights, limits, progress)
        progress("optimize")
        programs = passes.optimize(_legalized(entries, options), options)
        progress("emit")
        if options.is_plain_tensorflow:
            plain = formats.named(options.format)
            plain.write(entries, [plain.adapt(program) for program in programs], output, options, limits)
        else:
            emit(entries, [passes.fit_kernels(program, options) for program in programs], options).write(output)
    return Report(verdict="off", summary="Parity was not checked.", backend=options.backend)


def inspect(artifact: Path, options: Options = Options(), *, limits: Limits = Limits()) -> Inspection:
    """Names, shapes, types, platforms, and all that would not convert."""
    with workspace():
        (entry,) = load_entries(artifact, options, None, limits, lambda _: None)
        obstacles: list[Obstacle] = []
        try:
            (program,) = _legalized([entry], options)
            if options.is_plain_tensorflow:
                formats.named(options.format).adapt(passes.optimize(program, options))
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
    named = paths if isinstance(paths, Mapping) else {DEFAULT_SIGNATURE: paths}
    artifacts = {name: artifact.read(Path(path)) for name, path in named.items()}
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
    return entries


def emit(entries: Sequence[Entry], programs: Sequence[Program], options: Options) -> ModelFile:
    backend = importlib.import_module(_BACKENDS[options.backend])  # TensorFlow takes seconds to load
    model = ModelFile()
    for entry, program in zip(entries, programs):
        subgraph = backend.emit(program, entry.example, model)
        model.add_signature(entry.name, subgraph, list(program.inputs), list(program.outputs))
    return model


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
