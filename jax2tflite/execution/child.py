"""The child's side: confine this process, run the compiler, and leave the results in the folder."""

import errno
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from socket import socket
from typing import Any

from jax2tflite import emitter
from jax2tflite.execution.linux import confinement
from jax2tflite.execution.protocol import LOG, NO_ROOM, ORDER, OUTCOME, STAGES, Order
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas.problem import LimitExceeded, ParityFailed, Refusal
from jax2tflite.schemas.task import FAILING_INPUTS, INSPECTION, MODEL, REPORT, Outcome

# The parent ends a child that runs too long. The child's own alarm is for when the parent cannot.
_GRACE_SECONDS = 5


def start(folder: Path, parents_sockets: Iterable[socket] = ()) -> BaseProcess:
    """Fork a child that carries out the folder's order. The caller must have started no thread."""
    process = multiprocessing.get_context("fork").Process(target=_main, args=(folder, list(parents_sockets)))
    process.start()
    return process


def _main(folder: Path, parents_sockets: list[socket]) -> None:
    """Ends with `_exit`, since the libraries' threads and destructors only delay the result."""
    try:
        for inherited in parents_sockets:
            inherited.close()
        order = _enter(folder)
        Path(OUTCOME).write_text(_attempt(order).model_dump_json())
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            os._exit(NO_ROOM)
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def _enter(folder: Path) -> Order:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    environment = confinement.clean_environment()  # first, since its paths may be relative
    os.chdir(folder)
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)

    os.environ.clear()
    os.environ.update(environment, **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(folder)))  # Mesa's too
    tempfile.tempdir = None

    order = Order.model_validate_json(Path(ORDER).read_bytes())
    gc.set_threshold(100_000)  # Loading JAX and building a graph make many objects, and next to no garbage.
    confinement.limit(order.seconds + _GRACE_SECONDS, order.memory_bytes)
    confinement.confine(folder, [file.path for file in order.task.inputs], order.task.options.runs_on_a_gpu)
    return order


def _attempt(order: Order) -> Outcome:
    try:
        return _inspect(order) if order.task.kind == "inspect" else _convert_or_verify(order)
    except Refusal as refusal:
        # Limits are the machine's, and the next one may have others.
        return Outcome.refusing(refusal, repeatable=not isinstance(refusal, LimitExceeded))


def _begin(stage: str) -> None:
    with open(STAGES, "a") as stages:
        print(stage, file=stages)


def _inspect(order: Order) -> Outcome:
    _begin("read")
    [artifact] = order.task.paths("artifact")
    inspection = emitter.inspect(artifact, order.task.options, limits=order.limits)
    Path(INSPECTION).write_text(inspection.model_dump_json(indent=2))
    return Outcome(repeatable=True)


def _convert_or_verify(order: Order) -> Outcome:
    task = order.task
    artifacts = task.paths("artifact")
    shared: dict[str, Any] = {
        "samples": task.paths("samples"),
        "weights": task.paths("weights"),
        "limits": order.limits,
        "failing_inputs": Path(FAILING_INPUTS).absolute(),
        "progress": _begin,
    }
    if task.kind == "verify":
        report = emitter.verify(artifacts[0], task.paths("model")[0], task.options, **shared)
    else:
        source = task.signatures if len(artifacts) > 1 else artifacts[0]
        report = emitter.convert(source, Path(MODEL).absolute(), task.options, tokenizer=task.tokenizer, **shared)
    name_files(report, task.filenames)
    Path(REPORT).write_text(report.model_dump_json(indent=2))

    refused = task.options.parity == "enforce" and report.verdict != "pass"
    return Outcome(
        problem=ParityFailed(report.summary).problem() if refused else None,
        verdict=report.verdict,
        summary=report.summary,
        # A check that could not run may have lacked only time or memory.
        repeatable=report.verdict != "unverified",
    )
