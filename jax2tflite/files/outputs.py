"""Writes finished files to the user's paths atomically."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas.problem import InvalidOption

_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


class Output:
    """A path to write. A symbolic link is followed, and a file that is replaced keeps its mode and its owner."""

    def __init__(self, path: Path) -> None:
        self.path, self.target = path, Path(os.path.realpath(path))
        self._before = path.stat() if path.exists() else None
        self.is_stream = bool(_DESCRIPTOR.fullmatch(os.path.abspath(path))) or (
            path.exists() and not path.is_file() and not path.is_dir()
        )
        """Such as /dev/stdout, which is written to and never replaced, even if it leads to a file."""

    def check(self) -> None:
        """Refuse a path that cannot be written, before the conversion starts."""
        if self.target.is_dir():
            raise InvalidOption(f"{self.path} is a folder. Name the file to write.")
        if not self.is_stream and not (
            self._existing_parent.is_dir() and os.access(self._existing_parent, os.W_OK | os.X_OK)
        ):
            raise InvalidOption(
                f"{self.path} cannot be written: {self._existing_parent} is not a folder that you may write to."
            )

    def is_at(self, path: Path) -> bool:
        """Whether this is the same file, through any alias or link."""
        return self.target == Path(os.path.realpath(path)) or (
            self.path.exists() and path.exists() and self.path.samefile(path)
        )

    def is_within(self, path: Path) -> bool:
        return self.is_at(path) or Path(os.path.realpath(path)) in self.target.parents

    def remove(self) -> None:
        if not self.is_stream and self.target.is_file():
            self.target.unlink()

    @property
    def _existing_parent(self) -> Path:
        """The nearest parent folder that exists."""
        return next(folder for folder in self.target.parents if folder.exists())

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """A temporary folder on this path's file system, so that a file in it can be renamed to this path."""
        return scratch_folder(None if self.is_stream else self._existing_parent)

    def copy_mode_to(self, file: Path) -> None:
        if self._before:
            for owner in (-1, self._before.st_gid), (self._before.st_uid, -1):
                with contextlib.suppress(OSError, AttributeError):  # Changing the owner needs root, and POSIX.
                    os.chown(file, *owner)
            file.chmod(stat.S_IMODE(self._before.st_mode))


def write_text(texts: Mapping[Path, str]) -> None:
    with scratch_folder() as folder:
        for number, text in enumerate(texts.values()):
            (folder / str(number)).write_bytes(text.encode(errors="backslashreplace"))
        deliver([(folder / str(number), Output(path)) for number, path in enumerate(texts)])


def deliver(results: Sequence[tuple[Path, Output]], transfer: Callable[[Path, Path], object] = shutil.move) -> None:
    """Stage every file first, so that a full disk replaces nothing, and then rename them in order."""
    with contextlib.ExitStack() as stack:
        staged = []
        for result, output in results:
            if not output.is_stream:
                transfer(result, file := stack.enter_context(output.scratch()) / "staged")
                output.copy_mode_to(file)
                staged.append((file, output.target))
        for result, output in results:
            if output.is_stream:
                with result.open("rb") as source, output.path.open("ab") as stream:
                    shutil.copyfileobj(source, stream)
        for _, target in staged:
            target.parent.mkdir(parents=True, exist_ok=True)
        for file, target in staged:
            file.replace(target)
