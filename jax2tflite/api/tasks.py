"""Gathers one task's files and runs it, as the command does: on a server, or in a child process.

A child keeps TensorFlow, the compiler's memory and any crash or endless loop out of the caller's process.
"""

import json
import numbers
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax2tflite.api.sources import File
from jax2tflite.execution.dispatch import execute
from jax2tflite.execution.progress import progress
from jax2tflite.execution.settings import TaskSettings
from jax2tflite.files.tasks import inputs_at, make_task, option_text
from jax2tflite.schemas.options import WITHOUT_STATE
from jax2tflite.schemas.problem import Internal, InvalidOption, Problem, Refusal, Unsupported
from jax2tflite.schemas.task import Input, Kind, Outcome

_SILENT_SECONDS = 5

Names = File | Sequence[str] | Mapping[int, str] | Mapping[str, int]
"""A file of names, the names in order, or a mapping between names and their indices."""


class Request:
    """Gathers a task's files in a folder, which lasts for as long as anything refers to `storage`."""

    def __init__(self, options: Mapping[str, Any], server: str | None, token: str | None, shown: bool = True) -> None:
        """With `shown`, work that takes long shows its progress."""
        self.server, self.token, self._shown = server, token, shown
        self._settings = TaskSettings.load()
        self._given = {name: option_text(name, value) for name, value in options.items() if value is not None}
        self.options = self._settings.options(self._given)
        self.storage = tempfile.TemporaryDirectory(prefix="jax2tflite-", ignore_cleanup_errors=True)
        self.folder = Path(self.storage.name)
        self._inputs: list[Input] = []

    def keep_state(self, roles: str) -> None:
        """Has the model keep a callable's own state, whose inputs and outputs `roles` pairs."""
        if not self.options.is_chat_model:  # whose state is the cache, which LiteRT-LM keeps
            self._check_variables_allowed()
            self._given["state"] = "internal"
        self._given["roles"] = ",".join(filter(None, [self.options.roles, roles]))
        self.options = self._settings.options(self._given)

    def _check_variables_allowed(self) -> None:
        needs = "state=internal" if self._given.get("state") == "external" else self.options.inapplicable.get("state")
        if needs := needs or " and ".join(f"no `{name}`" for name in self.options.among(WITHOUT_STATE)):
            raise InvalidOption(
                f"A call changes the object's own state, and a model keeps state only with {needs}. Otherwise, convert "
                "a function that takes the state as an argument and returns the new state (`stateless_call` in Keras)."
            )

    def next_path(self) -> Path:
        return self.folder / f"input-{len(self._inputs)}"

    def add(self, part: str, file: File, filename: str | None = None) -> None:
        if isinstance(file, bytes | bytearray):
            (path := self.next_path()).write_bytes(file)
            filename = filename or ""
        else:
            path = Path(file)
        found = inputs_at(part, path, self._inputs)
        self._inputs += [x.model_copy(update={"filename": x.filename if filename is None else filename}) for x in found]

    def add_names(self, **parts: Any) -> None:
        """Each part is `Names`, a list of several, or None. Strings in a list are names, and not paths."""
        for part, given in parts.items():
            if isinstance(given, str | os.PathLike | bytes | bytearray):
                self.add(part, given)
            elif isinstance(given, list | tuple) and not all(isinstance(x, str | numbers.Number) for x in given):
                for each in given:
                    self.add_names(**{part: each})
            elif given is not None:
                names = {str(key): x for key, x in given.items()} if isinstance(given, Mapping) else [*map(str, given)]
                self.add(part, json.dumps(names, default=int).encode())

    def run(self, kind: Kind) -> Outcome:
        task = make_task(kind, self.options, self._inputs)
        try:
            with progress(quiet=not self._shown, after=_SILENT_SECONDS) as watch:
                where: dict[str, Any] = {"server": self.server, "token": self.token}
                return execute(task, self.folder, self._settings, self._given, **where, watch=watch)
        finally:
            for copy in self.folder.glob("input-*"):
                copy.unlink()


def refusal_of(problem: Problem, log_tail: str) -> Refusal:
    """The exception that the problem was made from."""
    if problem.code == Unsupported.code:
        return Unsupported(problem.obstacles)
    kind = next((each for each in Refusal.__subclasses__() if each.code == problem.code), Internal)
    refusal = kind(problem.detail)
    if log_tail:
        refusal.add_note(log_tail)
    return refusal
