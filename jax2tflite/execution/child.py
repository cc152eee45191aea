"""The child's side: run the compiler, and leave the results in the task's folder."""

import errno
import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from jax2tflite import emitter
from jax2tflite.execution.environment import clean_environment
from jax2tflite.execution.protocol import DISK_FULL, LOG, OUTCOME, REQUEST, STAGES, Request
from jax2tflite.reports.provenance import Recorder, problem_of
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas.problem import LimitExceeded, ParityFailed, Refusal
from jax2tflite.schemas.release import BudgetCheck, gate_problem
from jax2tflite.schemas.task import COMPARISON, FAILING_INPUTS, INSPECTION, MODEL, REPORT, Outcome

# Libraries keep their caches and temporary files under these. Mesa uses XDG_RUNTIME_DIR.
_WRITABLE_FOLDERS = ("HOME", "USERPROFILE", "TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR")


def main(folder: Path, prepare: Callable[[Request], None]) -> NoReturn:
    """Run the folder's request. `prepare` is the launcher's own setup, such as the sandbox.

    Exits with `_exit`, since the libraries' threads and destructors would only delay the result.
    """
    try:
        _enter(folder)
        request = Request.model_validate_json(Path(REQUEST).read_bytes())
        prepare(request)
        Path(OUTCOME).write_bytes(_run(request).model_dump_json().encode())
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            os._exit(DISK_FULL)
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def _enter(folder: Path) -> None:
    environment = clean_environment()  # first, since its paths may be relative
    os.chdir(folder)
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)

    os.environ.clear()
    os.environ.update(environment, **dict.fromkeys(_WRITABLE_FOLDERS, str(folder)))
    tempfile.tempdir = None
    gc.set_threshold(100_000)  # Loading JAX and building a graph make many objects, and almost no garbage.


def _run(request: Request) -> Outcome:
    try:
        return {"inspect": _inspect, "compare": _compare}.get(request.task.kind, _convert_or_verify)(request)
    except Refusal as refusal:
        # Not cached, since another worker may have higher limits.
        return Outcome(problem=problem_of(refusal, request.task), repeatable=not isinstance(refusal, LimitExceeded))


def _record_stage(stage: str) -> None:
    with open(STAGES, "a", encoding="utf-8") as stages:
        print(stage, file=stages)


def _inspect(request: Request) -> Outcome:
    task = request.task
    files: dict[str, Any] = {part: task.paths(part) for part in ("samples", "weights")} | {"tokenizer": task.tokenizer}
    files |= task.metadata_files
    [artifact] = task.paths("artifact")
    inspection = emitter.inspect(artifact, task.options, **files, limits=request.limits, progress=_record_stage)
    Path(INSPECTION).write_bytes(inspection.model_dump_json(indent=2).encode())
    return Outcome(repeatable=True)


def _compare(request: Request) -> Outcome:
    task = request.task
    [old], [new] = task.paths("baseline"), task.paths("model")
    found = emitter.compare(
        old, new, task.options, samples=task.paths("samples"), limits=request.limits, progress=_record_stage
    )
    Path(COMPARISON).write_bytes(found.model_dump_json(indent=2).encode())
    return Outcome(problem=gate_problem(found.gate), summary=found.summary, repeatable=_is_settled(found.gate))


def _is_settled(gate: Sequence[BudgetCheck]) -> bool:
    """A slowdown, or a budget that could not be measured, may pass on another try."""
    return all(x.passed or (x.measured is not None and x.name != "max_slowdown") for x in gate)


def _convert_or_verify(request: Request) -> Outcome:
    task = request.task
    artifacts, recorder = task.paths("artifact"), Recorder(task)
    shared: dict[str, Any] = {
        "samples": task.paths("samples"),
        "weights": task.paths("weights"),
        "baseline": next(iter(task.paths("baseline")), None),
        "limits": request.limits,
        "failing_inputs": Path(FAILING_INPUTS).absolute(),
        "progress": _record_stage,
    }
    if task.kind == "verify":
        report = emitter.verify(artifacts[0], task.paths("model")[0], task.options, **shared)
    else:
        source = task.signatures if len(artifacts) > 1 else artifacts[0]
        shared |= task.metadata_files
        report = emitter.convert(source, Path(MODEL).absolute(), task.options, tokenizer=task.tokenizer, **shared)
    recorder.record(report, Path(MODEL) if task.kind == "convert" else None)
    name_files(report, task.filenames)
    Path(REPORT).write_bytes(report.model_dump_json(indent=2).encode())

    refused = task.options.parity == "enforce" and report.verdict != "pass"
    return Outcome(
        problem=ParityFailed(report.summary).problem() if refused else gate_problem(report.gate),
        verdict=report.verdict,
        summary=report.summary,
        # A check that could not run may succeed with more time or memory.
        repeatable=report.verdict != "unverified" and _is_settled(report.gate),
    )
