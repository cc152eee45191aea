"""Gives back to the system the pages that would otherwise add up in the process's memory."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np


def release(view: object) -> None:
    """Drop the pages of the mapped file that this is a view of. They are read again if they are needed."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    if isinstance(view, mmap.mmap):
        with contextlib.suppress(AttributeError):  # Windows has no madvise
            view.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps freed arrays of up to 32 MiB for this thread's later use, which does not help XLA or a worker."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
