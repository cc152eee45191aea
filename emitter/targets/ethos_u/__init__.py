"""Arm's Ethos-U55, U65 and U85, beside a Cortex-M that runs TFLite Micro.

The model is an ordinary integer .tflite, which the parity check can run. Vela then compiles it for the NPU.
"""

import dataclasses
from pathlib import Path

from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.runtimes import Runtime
from jax2tflite.emitter.targets import micro
from jax2tflite.emitter.targets.ethos_u import vela
from jax2tflite.emitter.tflite import Misfits, ModelFile, Operator, is_quantized, operators
from jax2tflite.schemas import InvalidOption, Report

_ONLY_ON_THE_NPU = {"GELU": {"int8"}, "EXP": {"int8", "int16"}, "LOG": {"int8", "int16"}}
"""Integer kernels that TFLite Micro lacks."""
_NO_VELA = "Vela is not installed. Install it with `pip install 'jax2tflite[ethos-u]'`"


def _needs_the_npu(op: Operator) -> bool:
    return op.name in _ONLY_ON_THE_NPU and is_quantized(op.outputs[0])


def _misfits(model: ModelFile) -> Misfits:
    return ((op, reason) for op, reason in micro.TARGET.misfits(model) if not _needs_the_npu(op))


def _describe(model: ModelFile, path: Path, parity: Session, report: Report) -> Path | None:
    options = parity.options
    if not vela.is_installed():
        if options.npu_compile:
            raise InvalidOption(f"`npu_compile` needs Arm's compiler. {_NO_VELA}.")
        report.notes.append(f"{_NO_VELA}, to see what is left to the CPU, and the cycles and memory.")
        return None
    compiled = vela.compile_model(model, path, options, parity)
    report.npu = compiled.facts
    report.notes += [f"Left to the CPU: {each}" for each in compiled.facts.cpu_ops]
    if not options.npu_compile:
        return None
    report.micro = micro.needs_of(model, compiled.op_names)
    if report.model:
        report.model.size = compiled.facts.compiled_bytes
    return compiled.path


def _runtimes(model: ModelFile, path: Path, parity: Session, report: Report) -> list[Runtime]:
    """LiteRT's reference kernels check the rest."""
    return [] if any(map(_needs_the_npu, operators(model))) else [*micro.TARGET.runtimes(model, path, parity, report)]


TARGET = dataclasses.replace(
    micro.TARGET,
    title="Ethos-U",
    kernels={
        **micro.TYPES,
        **{name: micro.TYPES.get(name, frozenset()) | types for name, types in _ONLY_ON_THE_NPU.items()},
        "BATCH_MATMUL": {"float32", "int8"},
    },
    misfits=_misfits,
    describe=_describe,
    runtimes=_runtimes,
    obstacles_field="",
)
