"""Makes Linux behave like macOS or Windows. A `sitecustomize` calls these, so they reach every Python process."""

import contextlib
import errno
import mmap
import os
import signal
import sys

import psutil  # Its Linux build imports `resource`, so it is loaded before that is removed.


def macos_killpg():
    """XNU skips zombies, and answers EPERM if the group has no other member."""
    killpg = os.killpg

    def strict(group, number):
        if not any(_is_live_member(process, group) for process in psutil.process_iter()):
            killpg(group, 0)  # raises ESRCH if there is no zombie either
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        killpg(group, number)

    os.killpg = strict


def _is_live_member(process, group):
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        if os.getpgid(process.pid) != group or process.status() == psutil.STATUS_ZOMBIE:
            return False
        return bool(process.cmdline())  # empty once it is exiting
    return False


def macos():
    """Without `fork`, which macOS has, jax2tflite chooses the launcher that it uses there."""
    macos_killpg()
    del os.fork


def windows():
    for name in ("fork", "killpg", "setsid", "chown", "fchmod", "nice", "sched_getaffinity"):
        delattr(os, name)
    for name in ("setitimer", "alarm", "SIGALRM"):
        delattr(signal, name)
    for name in [name for name in dir(mmap) if name.startswith("MADV_")]:
        delattr(mmap, name)
    sys.modules.update(resource=None, fcntl=None)
    sys.addaudithook(_protect_files_in_use)


def _protect_files_in_use(event, arguments):
    """Windows refuses to delete, rename or truncate a file that is open or mapped."""
    if event == "os.remove":
        paths = [_resolved(*arguments)]
    elif event == "os.rename":
        paths = [_resolved(path) for path in arguments[:2]]
    elif event == "open" and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
        paths = [_resolved(arguments[0])]
    else:
        return
    if (paths := [x for x in paths if os.path.isfile(x)]) and (busy := _files_in_use().intersection(paths)):
        raise PermissionError(errno.EACCES, "The file is being used by another process", busy.pop())


def _resolved(path, folder=-1):
    return os.path.realpath(os.path.join("" if folder == -1 else f"/proc/self/fd/{folder}", os.fsdecode(path)))


def _files_in_use():
    paths = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            paths.update(each.path for each in (*process.open_files(), *process.memory_maps()))
    return paths


def without_the_service():
    sys.modules.update(dict.fromkeys(("fastapi", "starlette", "uvicorn", "dbos", "sqlalchemy", "obstore", "psycopg")))
