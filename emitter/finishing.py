"""The stages between a float model and a file that fits its device."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax2tflite.emitter import targets
from jax2tflite.emitter.backends.model_file import ModelFile
from jax2tflite.emitter.entry import Entry
from jax2tflite.emitter.parity.runtimes import RunFailed, Runtime, RuntimeMissing
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.targets import header, micro
from jax2tflite.emitter.targets.micro_runtime import MicroInterpreter
from jax2tflite.schemas.devices import Microcontroller
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, InvalidSamples, Unsupported
from jax2tflite.schemas.report import Report

_WAY_OUT = {
    "gpu": "Write that line another way, or pass cpu_fallback=true to run it on the CPU.",
    "micro": "Write that line another way, or move it out of the model.",
}


def check_request(entries: Sequence[Entry], samples: Mapping[str, Sequence[Sample]], options: Options) -> None:
    """Refuse early what would otherwise fail after the whole conversion."""
    if options.is_calibrated and (bare := [entry.name for entry in entries if not samples[entry.name]]):
        raise InvalidSamples(
            f"quantize={options.quantize} is calibrated on samples, and there are none for {', '.join(bare)}. "
            "Send .npz files of typical inputs as `samples`, or use quantize=int8_weights, which needs none."
        )
    if options.target == "micro" and len(entries) > 1:
        raise InvalidOption("TFLite Micro runs only one signature. Convert each artifact by itself.")
    if options.target == "micro" and (free := entries[0].constraints.names):
        pins = ",".join(f"{name}={entries[0].example[name]}" for name in free)
        raise InvalidOption(f"TFLite Micro cannot resize a tensor. Pin the symbolic dimensions, as in dims={pins}.")


def quantized(original: ModelFile, parity: Session, report: Report) -> ModelFile:
    from jax2tflite.emitter import quantize  # litert-quantizer takes a while to load

    samples = {name: [sample.inputs for sample in each] for name, each in parity.samples.items()}
    model, report.quantization = quantize.quantize(original, parity.options, samples)
    if parity.is_on:
        firsts = {cases.entry.name: cases.ordinary[0].sample.inputs for cases in parity.cases()}
        report.quantization.losses = quantize.rank_layers(original, model, firsts)
    return model


def hold_to_target(model: ModelFile, options: Options) -> list[str]:
    """Refuses what does not fit, or returns a note on each such op where the CPU may take it."""
    if options.format == "c_header":
        header.check_size(model)
    obstacles = targets.obstacles(model, options.target) if options.is_for_device else []
    if obstacles and not options.cpu_fallback:
        way_out = _WAY_OUT[options.target]
        raise Unsupported([each.model_copy(update={"reason": f"{each.reason} {way_out}"}) for each in obstacles])
    return [f"Left to the CPU: {each}" for each in obstacles]


def device_runtimes(model: ModelFile, path: Path, parity: Session, report: Report) -> list[Runtime]:
    """Those that the target adds to the check. There is none for a GPU."""
    if parity.options.target == "gpu":
        report.notes.append("The model was held to the GPU delegate's list of ops, and run on the CPU only.")
    if parity.options.target != "micro":
        return []
    interpreter = MicroInterpreter(model, path, parity.limits.run_seconds)
    report.micro = Microcontroller(registrations=micro.registrations(model))
    with contextlib.suppress(RunFailed, RuntimeMissing):  # the check says why
        report.micro.arena_bytes = interpreter.arena_bytes
    return [interpreter]


def replace_with_header(path: Path, model: ModelFile, options: Options, report: Report) -> None:
    content = path.read_bytes()
    path.unlink()  # an interpreter may still have it mapped
    header.write(content, model, options.c_name or "model", report.micro, path)
