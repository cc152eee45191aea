"""Tests each mutant on the programs that execute its line."""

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

_SECONDS, _PROGRAMS_PER_MUTANT, _ATTEMPTS_PER_MUTANT = 10, 4, 5
_NUMBERS = itertools.count()

Kind = Literal["caught", "missed", "no model", "no change"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    mutant: mutation.Mutant
    kind: Kind
    program: Program | None = None
    by_a_probe: bool = False
    """Whether every sample passed."""
    is_gross: bool = False
    """Whether the model does not even run, or gives other shapes."""


class Subject:
    """A test program, with what is cached for it between mutants."""

    def __init__(self, program: Program, folder: Path, worker: Worker) -> None:
        self.program, self._folder, self._worker = program, folder, worker
        self._artifact, self._original = self._file(), self._file()
        self._artifact.write_bytes(program.export())
        self.lines = mutation.lines_run_by(lambda: self._convert(self._original, "off"))

    @cached_property
    def oracle(self) -> Oracle | None:
        """None if the unmutated model fails the check, since the program then says nothing about mutants."""
        if (report := self._convert(self._file(), "report")).verdict != "pass":
            print(f"Left out, as its original model does not pass: {self.program}. {report.summary}")
            return None
        return Oracle(self.program, self._original, self._worker)

    def try_(self, mutant: mutation.Mutant) -> Outcome:
        try:
            with mutant.applied(), _in_time(_SECONDS / 10):
                self._convert(model := self._file(), "off")
        except Exception:
            return Outcome(mutant, "no model")
        if model.read_bytes() == self._original.read_bytes() or not (self.oracle and self.oracle.sees_a_change(model)):
            return Outcome(mutant, "no change")
        try:
            with mutant.applied(), _in_time(_SECONDS):
                report = self._convert(self._file(), "report")
        except Exception as error:
            print(f"The check ended in {error!r:.200}")
            return Outcome(mutant, "missed", self.program)
        failed = [check for check in report.checks if check.failed and check.decisive]
        by_a_probe = all(check.origin == "probe" for check in failed)
        is_gross = any(not check.outputs or any(x.mismatch for x in check.outputs) for check in failed)
        return Outcome(mutant, "caught" if report.verdict == "fail" else "missed", self.program, by_a_probe, is_gross)

    def _file(self) -> Path:
        """A new name each time, since the interpreter keeps the model that it loaded last."""
        return self._folder / str(next(_NUMBERS))

    def _convert(self, model: Path, parity: str) -> Report:
        options = {"backend": "direct", "parity": parity, "numerics": "strict" if self.program.is_strict else "fast"}
        return emitter.convert(self._artifact, model, Options.parse(options), limits=Limits(run_seconds=_SECONDS))


def run(
    targets: Sequence[mutation.Target], programs: Sequence[Program], folder: Path, seed: int, each: int
) -> Iterator[Outcome]:
    """In each target, mutants are drawn until `each` have changed a result, or five times as many have been tried."""
    with _shared_interpreter() as worker, mock.patch.object(xla, "compiled", cache(xla.compiled)):
        subjects = [Subject(program, folder, worker) for program in programs]
        for target in targets:
            draw = random.Random(f"{seed} {target.name}")
            reached = [(x, those) for x in target.mutants() if (those := [s for s in subjects if x.line in s.lines])]
            changing = 0
            for mutant, those in draw.sample(reached, min(len(reached), _ATTEMPTS_PER_MUTANT * each)):
                yield (outcome := _first_change(mutant, draw.sample(those, min(len(those), _PROGRAMS_PER_MUTANT))))
                if (changing := changing + bool(outcome.program)) == each:
                    break


def _first_change(mutant: mutation.Mutant, subjects: Sequence[Subject]) -> Outcome:
    """A mutant is judged on one program alone: the first whose result it changes."""
    for subject in subjects:
        if (outcome := subject.try_(mutant)).kind != "no change":
            break
    return outcome


@contextlib.contextmanager
def _shared_interpreter() -> Iterator[Worker]:
    """Starting an interpreter is most of a small check's time."""
    with (
        contextlib.closing(Worker.current(_SECONDS)) as worker,
        mock.patch.object(worker, "close"),
        mock.patch.object(Worker, "current", return_value=worker),
    ):
        yield worker


@contextlib.contextmanager
def _in_time(seconds: float) -> Iterator[None]:
    """A mutated rule may rewrite forever."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
