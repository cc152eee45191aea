"""The environment variables that a child process inherits."""

import os
import site

OLD_RUNTIME, DEBUG_PASSES = "JAX2TFLITE_OLD_RUNTIME", "JAX2TFLITE_DEBUG_PASSES"
TOOL_FOLDERS = ("JAX2TFLITE_TFJS", "JAX2TFLITE_LAVAPIPE", "JAX2TFLITE_ARM")
SEARCH_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "VK_DRIVER_FILES", "VK_ICD_FILENAMES")
# The child must encode file names as its parent does.
_LOCALE = ("LANG", "LC_ALL", "LC_CTYPE", "PYTHONUTF8")
_WINDOWS = ("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "PROCESSOR_ARCHITECTURE", "USERNAME")
_INHERITED = ("PATH", "HOME", "PYTHONPATH", "OPENBLAS_NUM_THREADS", *_LOCALE, *SEARCH_PATHS, *_WINDOWS)
_FIXED = {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "2"}


def clean_environment() -> dict[str, str]:
    """An allow-list, since any variable may hold a secret."""
    kept = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    tools = {name: os.path.abspath(os.environ[name]) for name in (OLD_RUNTIME, *TOOL_FOLDERS) if os.environ.get(name)}
    if debug := os.environ.get(DEBUG_PASSES):
        tools[DEBUG_PASSES] = debug if debug == "1" else os.path.abspath(debug)
    kept.setdefault("OPENBLAS_NUM_THREADS", str(_blas_threads()))
    return {**kept, **tools, "PYTHONUSERBASE": site.getuserbase(), **_FIXED}


def _blas_threads() -> int:
    """Half of the cores, since XLA and another job need some too.

    OpenBLAS's threads spin while they wait for each other, so one that has no core makes all of them slow.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // 2)
