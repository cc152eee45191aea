"""Runs Arm's Vela compiler, and reads its estimates and what it left to the CPU."""

import csv
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.tflite import ModelFile, Operator, StoredModel, operators, text_of
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import InvalidOption, Npu, Obstacle, Options, Source

_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}
"""From Vela's own vela.ini: those of Arm's reference boards."""
_UNLISTED = ("CUSTOM", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
"""The NPU's own op, and those of variables, which only copy bytes."""
_WARNING = re.compile(r"ofm: '(.*)'\nReason: (.*)")


class Compiled(NamedTuple):
    path: Path
    facts: Npu
    op_names: set[str]


def is_installed() -> bool:
    return importlib.util.find_spec("ethosu") is not None


def compile_model(model: ModelFile, path: Path, options: Options, parity: Session) -> Compiled:
    """The compiled file lasts as long as the session."""
    folder = Path(parity.enter_context(scratch_folder()))
    flags = ["--accelerator-config", options.npu, "--config", "Arm/vela.ini"]
    flags += ["--system-config", _SYSTEMS[options.npu.split("-")[1]], "--memory-mode", options.npu_memory]
    (source := folder / "model.tflite").write_bytes(path.read_bytes())
    command = [sys.executable, "-P", "-m", "ethosu.vela", str(source), *flags, "--output-dir", str(folder)]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if run.returncode:
        cause = "\n".join((run.stdout + run.stderr).strip().splitlines()[-3:])
        raise InvalidOption(
            f"Vela does not compile this model with npu={options.npu}, npu_memory={options.npu_memory}: {cause}"
        )

    (summary,) = csv.DictReader(next(folder.glob("*_summary_*.csv")).read_text("utf-8").splitlines())
    left = operators(StoredModel(compiled := folder / "model_vela.tflite").unpacked())
    sources = {text_of(x.name): op.source for op in operators(model) for x in op.outputs}
    reasons = dict(_WARNING.findall(run.stdout + run.stderr))

    def obstacle(op: Operator) -> Obstacle:
        name = text_of(op.outputs[0].name) if op.outputs else ""
        reason = reasons.get(name, "Vela does not place it on the NPU")
        return Obstacle(op=op.name, reason=f"{reason.rstrip('.')}.", source=sources.get(name, Source()))

    facts = Npu(
        accelerator=options.npu,
        vela_version=importlib.metadata.version("ethos-u-vela"),
        vela_flags=" ".join(flags),
        cpu_ops=list(dict.fromkeys(obstacle(op) for op in left if op.name not in _UNLISTED)),
        cycles=round(float(summary["cycles_total"])),
        sram_bytes=round(1024 * float(summary["sram_memory_used"])),
        compiled_bytes=compiled.stat().st_size,
        is_compiled=options.npu_compile,
    )
    return Compiled(compiled, facts, {op.name for op in left})
