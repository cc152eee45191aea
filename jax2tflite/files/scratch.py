"""Temporary folders."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Windows cannot delete a file that is open or mapped, so such a file is left behind.

    In a child process the temporary folders are inside the task's folder, which the parent removes later.
    """
    with tempfile.TemporaryDirectory(prefix=".jax2tflite-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)
