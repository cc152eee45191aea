"""Keeps the pages of memory-mapped weights from adding up in the process's memory."""

import contextlib
import mmap

import numpy as np


def release(view: object) -> None:
    """Drop the pages of the mapped file that this is a view of. They are read again if they are needed."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    if isinstance(view, mmap.mmap):
        with contextlib.suppress(AttributeError):  # Windows has no madvise
            view.madvise(mmap.MADV_DONTNEED)
