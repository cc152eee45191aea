"""Shows a task's stages on standard error. It starts no thread, since the caller may be about to fork."""

import contextlib
import sys
import time
from collections.abc import Iterator

from jax2tflite.reports.text import printable
from jax2tflite.schemas.task import Watcher

_REMINDER_SECONDS = 30


@contextlib.contextmanager
def progress(label: str = "jax2tflite", *, quiet: bool = False, after: float = 0) -> Iterator[Watcher]:
    """A terminal has one line, kept up to date. A log gets a line as each stage starts, and reminders of a long one.

    Nothing is shown for the first `after` seconds.
    """
    started, width, shown, shown_at = time.monotonic(), 0, "", 0.0

    def overwrite(line: str) -> None:
        """Erases with spaces, since a legacy Windows console prints escape sequences as they are."""
        nonlocal width
        print(f"\r{' ' * width}\r{line}", end="", file=sys.stderr, flush=True)
        width = len(line)

    def watch(stage: str | None) -> None:
        nonlocal shown, shown_at
        if quiet or not sys.stderr or (seconds := time.monotonic() - started) < after:
            return
        line = printable(f"{label}: {seconds:5.1f} s  {stage or 'starting'}")
        if sys.stderr.isatty():
            overwrite(line)
        elif stage and ((name := stage.partition(":")[0]) != shown or seconds - shown_at > _REMINDER_SECONDS):
            shown, shown_at = name, seconds
            print(line, file=sys.stderr, flush=True)

    try:
        yield watch
    finally:
        if width:
            overwrite("")
