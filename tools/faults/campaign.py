"""Tries faults on the programs that reach them."""

import contextlib
import dataclasses
import itertools
import random
import signal
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NoReturn
from unittest import mock

from jax2tflite import emitter
from jax2tflite.emitter.parity.reference import xla
from jax2tflite.emitter.runtimes import Worker
from jax2tflite.schemas import Limits, Options, Report
from tools.faults import mutation
from tools.faults.oracle import Oracle
from tools.faults.programs import Program

_SECONDS, _PROGRAMS_PER_FAULT, _ATTEMPTS_PER_FAULT = 10, 4, 5
_NUMBERS = itertools.count()

Kind = Literal["caught", "missed", "no model", "no change"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    fault: mutation.Fault
    kind: Kind
    program: Program | None = None
    by_a_probe: bool = False
    """Whether every sample passed."""
    is_gross: bool = False
    """Whether the model does not even run, or gives other shapes."""


class Subject:
    """A program, and all that is kept of it from one fault to the next."""

    def __init__(self, program: Program, folder: Path, worker: Worker) -> None:
        self.program, self._folder, self._worker = program, folder, worker
        self._artifact, self._sound = self._file(), self._file()
        self._artifact.write_bytes(program.export())
        self.lines = mutation.lines_run_by(lambda: self._convert(self._sound, "off"))

    @cached_property
    def oracle(self) -> Oracle | None:
        """None if the sound model fails the check, which then tells nothing."""
        if (report := self._convert(self._file(), "report")).verdict != "pass":
            print(f"Left out, as its sound model does not pass: {self.program}. {report.summary}")
            return None
        return Oracle(self.program, self._sound, self._worker)

    def try_(self, fault: mutation.Fault) -> Outcome:
        try:
            with fault.planted(), _in_time(_SECONDS / 10):
                self._convert(model := self._file(), "off")
        except Exception:
            return Outcome(fault, "no model")
        if model.read_bytes() == self._sound.read_bytes() or not (self.oracle and self.oracle.sees_a_change(model)):
            return Outcome(fault, "no change")
        try:
            with fault.planted(), _in_time(_SECONDS):
                report = self._convert(self._file(), "report")
        except Exception as error:
            print(f"The check ended in {error!r:.200}")
            return Outcome(fault, "missed", self.program)
        failed = [check for check in report.checks if check.failed and check.decisive]
        by_a_probe = all(check.origin == "probe" for check in failed)
        is_gross = any(not check.outputs or any(x.mismatch for x in check.outputs) for check in failed)
        return Outcome(fault, "caught" if report.verdict == "fail" else "missed", self.program, by_a_probe, is_gross)

    def _file(self) -> Path:
        """A new name each time, since the interpreter keeps the model that it loaded last."""
        return self._folder / str(next(_NUMBERS))

    def _convert(self, model: Path, parity: str) -> Report:
        options = {"backend": "direct", "parity": parity, "numerics": "strict" if self.program.is_strict else "fast"}
        return emitter.convert(self._artifact, model, Options.parse(options), limits=Limits(run_seconds=_SECONDS))


def run(
    targets: Sequence[mutation.Target], programs: Sequence[Program], folder: Path, seed: int, each: int
) -> Iterator[Outcome]:
    """In each target, faults are drawn until `each` have changed a result, or five times as many have been tried."""
    with _shared_interpreter() as worker, mock.patch.object(xla, "compiled", cache(xla.compiled)):
        subjects = [Subject(program, folder, worker) for program in programs]
        for target in targets:
            draw = random.Random(f"{seed} {target.name}")
            reached = [(x, those) for x in target.faults() if (those := [s for s in subjects if x.line in s.lines])]
            changing = 0
            for fault, those in draw.sample(reached, min(len(reached), _ATTEMPTS_PER_FAULT * each)):
                yield (outcome := _first_change(fault, draw.sample(those, min(len(those), _PROGRAMS_PER_FAULT))))
                if (changing := changing + bool(outcome.program)) == each:
                    break


def _first_change(fault: mutation.Fault, subjects: Sequence[Subject]) -> Outcome:
    """A fault is judged on one program alone: the first whose result it changes."""
    for subject in subjects:
        if (outcome := subject.try_(fault)).kind != "no change":
            break
    return outcome


@contextlib.contextmanager
def _shared_interpreter() -> Iterator[Worker]:
    """Starting it is most of a small check's time."""
    with (
        contextlib.closing(Worker.current(_SECONDS)) as worker,
        mock.patch.object(worker, "close"),
        mock.patch.object(Worker, "current", return_value=worker),
    ):
        yield worker


@contextlib.contextmanager
def _in_time(seconds: float) -> Iterator[None]:
    """A faulty rule may rewrite for ever."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
