"""Writes a request's input files to a folder as they arrive."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

from jax2tflite.execution.settings import PREFIX
from jax2tflite.files.tasks import make_task
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import TooLarge
from jax2tflite.schemas.task import Input, Kind
from jax2tflite.service.jobs.files import INPUTS
from jax2tflite.service.jobs.job_store import Submission
from jax2tflite.service.jobs.outbox import OutboxTask

_MAX_FILES = 1000


class InputWriter:
    """Writes and hashes one file after another. The files get generated names, never the user's."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._inputs: list[Input] = []
        self._hashes: list[hashlib._Hash] = []
        self._file: BinaryIO | None = None
        self._received = 0
        (folder / INPUTS).mkdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with contextlib.suppress(OSError):  # A file is still open only if the request was aborted.
            self._close()

    def check_size(self, size: int) -> None:
        if size > self._limit_bytes:
            raise TooLarge(f"The request is over the limit of {self._limit_bytes:,} bytes. Raise {PREFIX}UPLOAD_BYTES.")

    def begin(self, part: str, filename: str) -> Input:
        if len(self._inputs) == _MAX_FILES:
            raise TooLarge(f"The request has more than {_MAX_FILES} files. Send fewer samples.")
        self._close()
        number = sum(file.part == part for file in self._inputs) + 1
        self._inputs.append(Input(part=part, filename=filename, path=Path(INPUTS, f"{part}-{number}")))
        self._hashes.append(hashlib.sha256())
        self._file = (self._folder / self._inputs[-1].path).open("wb")
        return self._inputs[-1]

    def write(self, chunk: bytes) -> None:
        assert self._file
        self._received += len(chunk)
        self.check_size(self._received)
        self._hashes[-1].update(chunk)
        self._file.write(chunk)

    def submission(
        self, kind: Kind, options: Options, on_finish: OutboxTask | None, inputs: Sequence[Input] | None = None
    ) -> Submission:
        """`inputs` are among the files that were written. The default is all of them."""
        self._close()
        task = make_task(kind, options, self._inputs if inputs is None else inputs)
        digests = {file.path: digest.hexdigest() for file, digest in zip(self._inputs, self._hashes)}
        return Submission(task, self._folder, [digests[file.path] for file in task.inputs], on_finish)

    def _close(self) -> None:
        if self._file:
            self._file.close()
