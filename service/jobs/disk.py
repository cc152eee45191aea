"""The node's own disk: private permissions, and a little space reserved for when the disk is full."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

# Enough for SQLite to start, or to log some dozens of deletions.
_RESERVE_BYTES = 2 << 20
_reserve_lock = threading.Lock()


def make_private(path: Path) -> None:
    """Remove the group's and others' permissions, if the file or folder exists."""
    with contextlib.suppress(FileNotFoundError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    make_private(path)
    return path


@contextlib.contextmanager
def reserve_released(data_dir: Path) -> Iterator[None]:
    """Free the reserved space for the writes in the block, and afterwards reserve as much of it as fits."""
    reserve = data_dir / "jobs.reserve"
    with _reserve_lock:
        reserve.unlink(missing_ok=True)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                reserve.touch(0o600)
                reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # A file system may compress zeros to nothing.
