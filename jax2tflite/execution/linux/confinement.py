"""The sandbox. Its restrictions are irreversible and inherited, and must be applied before any thread starts."""

import contextlib
import ctypes
import errno
import os
import platform
import resource
import shutil
import signal
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from jax2tflite.execution.environment import DEBUG_PASSES, OLD_RUNTIME, SEARCH_PATHS, TOOL_FOLDERS
from jax2tflite.schemas.task import Protections

_SYSTEM = (
    *("/usr", "/lib", "/lib64", "/bin", "/nix/store", "/etc/ld.so.cache", "/etc/localtime", "/etc/ssl/openssl.cnf"),
    *("/sys/devices/system", "/sys/fs/cgroup", "/dev/urandom", "/dev/random"),
    # Not all of /proc, where root could read the environment of every other process.
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat"),
)
_GPU_DRIVERS = ("/etc/vulkan", "/dev/dri", "/sys/dev/char", "/sys/devices", "/sys/bus/pci", "/proc/driver/nvidia")

# From linux/prctl.h and linux/landlock.h. The system calls have these numbers on every architecture.
_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 1, 22, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_DIR, _MAKE_REGULAR, _REFER, _TRUNCATE = (1 << bit for bit in (7, 8, 13, 14))
_SCOPE_SIGNAL = 1 << 1
_RIGHTS_IN_ABI = {1: 13, 2: 14}  # Later versions know the 15 that matter here.
_FIRST_ABI_WITH_SCOPES = 6

_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_READ = _EXECUTE | _READ_FILE | _READ_DIR
# No symbolic links: the parent would follow one out of the folder when it collects the results.
_WRITE = _READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REGULAR | _REFER | _TRUNCATE

# Per machine: its AUDIT_ARCH, and the number of socket(2).
_ARCHITECTURES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP, _FIRST_X32_CALL = 425, 0x40000000


def limit(seconds: int, memory_bytes: int) -> None:
    """Limit this process's memory and running time, and have it killed if its parent dies."""
    signal.alarm(seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Not RLIMIT_AS: jaxlib reserves far more address space than it ever touches.
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    allowed = memory_bytes if ceiling == resource.RLIM_INFINITY else min(memory_bytes, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))
    _call("prctl", _SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # The out-of-memory killer picks the job first.


def confine(folder: Path, inputs: Iterable[Path] = (), with_gpu: bool = False) -> Protections:
    """Restrict this process to its folder and its inputs, as far as the kernel supports it."""
    _call("prctl", _SET_NO_NEW_PRIVS, 1)
    rules = [(folder, _WRITE), (Path(os.devnull), _WRITE), *((path, _READ) for path in inputs), *_software()]
    if with_gpu:
        devices = [*Path("/dev/dri").glob("renderD*"), *Path("/dev").glob("nvidia*")]
        rules += [*((Path(path), _READ) for path in _GPU_DRIVERS), *((path, _READ | _WRITE_FILE) for path in devices)]
    if (dumps := Path(os.environ.get(DEBUG_PASSES, ""))).is_absolute():
        dumps.mkdir(parents=True, exist_ok=True)
        rules.append((dumps, _WRITE))
    abi = _restrict_files(rules)
    return Protections(files=abi > 0, network=_forbid_sockets(), signals=abi >= _FIRST_ABI_WITH_SCOPES)


def _software() -> Iterator[tuple[Path, int]]:
    """The rights needed to import any module and to start the parity check's interpreters."""
    yield from ((Path(path), _READ) for path in _SYSTEM)
    searched = (path for name in SEARCH_PATHS for path in os.environ.get(name, "").split(os.pathsep))
    libraries = [*searched, *map(os.environ.get, TOOL_FOLDERS), *sys.path]
    for library in map(Path, filter(None, libraries)):
        # A checkout holds more than code: a .env, perhaps the data folder.
        yield library, _READ_DIR if (library / "pyproject.toml").exists() else _READ
    package = Path(__file__).parents[2]
    yield from ((part, _READ) for part in (package, *package.iterdir()))  # in a checkout, its parts are links
    for program in map(Path, filter(None, [sys.executable, os.environ.get(OLD_RUNTIME), shutil.which("node")])):
        yield program, _READ
        for prefix in (program.parent.parent, program.resolve().parent.parent):
            yield from ((prefix / name, _READ) for name in ("lib", "lib64", "pyvenv.cfg"))


def _restrict_files(rules: Iterable[tuple[Path, int]]) -> int:
    """Apply Landlock. Returns the kernel's Landlock ABI version, or 0 if it has none."""
    abi = _call("syscall", _CREATE_RULESET, None, 0, 1)
    if abi < 0:
        return 0
    handled = (1 << _RIGHTS_IN_ABI.get(abi, 15)) - 1
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNAL if abi >= _FIRST_ABI_WITH_SCOPES else 0)
    ruleset = _checked(_call("syscall", _CREATE_RULESET, attributes, len(attributes), 0))
    for path, rights in rules:
        if os.path.exists(path):
            target = os.open(path, os.O_PATH)
            granted = rights & handled if path.is_dir() else rights & handled & _FILE_RIGHTS
            _checked(_call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", granted, target), 0))
            os.close(target)
    _checked(_call("syscall", _RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    return abi


def _forbid_sockets() -> bool:
    """Install a seccomp filter that fails socket(2), and the ways around it: io_uring and other system call ABIs."""
    if platform.machine() not in _ARCHITECTURES:
        return False
    architecture, socket_call = _ARCHITECTURES[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    # Each row is an operation, the rows to skip if true and if false, and an operand.
    program = [
        (load, 0, 0, 4),  # seccomp_data.arch
        (if_equal, 0, 5, architecture),
        (load, 0, 0, 0),  # seccomp_data.nr
        (if_at_least, 3, 0, _FIRST_X32_CALL),
        (if_equal, 2, 0, socket_call),
        (if_equal, 1, 0, _IO_URING_SETUP),
        (answer, 0, 0, 0x7FFF0000),  # SECCOMP_RET_ALLOW
        (answer, 0, 0, 0x00050000 | errno.EPERM),  # SECCOMP_RET_ERRNO
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    return _call("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


def _call(function: str, *arguments: int | bytes | None) -> int:
    """Call a variadic libc function with whole machine words, the unused ones zero, as the kernel requires."""
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (*arguments, 0, 0, 0)]
    return int(ctypes.CDLL(None, use_errno=True)[function](*words))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
