"""Identifies the software that decides a result, so that an upgrade invalidates the service's cache and a build's."""

import contextlib
import functools
import hashlib
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# Installed by our dependencies, in versions that theirs do not fix.
_INDIRECT_LIBRARIES = ("jaxlib", "protobuf")


@functools.cache
def fingerprint() -> str:
    """A digest of this package's files, and of the versions of Python and of our libraries, which are not imported."""
    facts = [platform.python_version(), *_library_versions(), *sorted(_file_digests())]
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def _library_versions() -> Iterator[str]:
    required = (line for line in metadata.requires("jax2tflite") or () if "extra ==" not in line)
    for name in sorted({*_INDIRECT_LIBRARIES, *(re.split(r"[^\w.-]", line)[0] for line in required)}):
        with contextlib.suppress(metadata.PackageNotFoundError):  # Some are for other platforms.
            yield f"{name} {metadata.version(name)}"


def _file_digests() -> Iterator[str]:
    for folder, subfolders, names in os.walk(_PACKAGE, followlinks=True):  # In a checkout, its parts are links.
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            yield f"{path.relative_to(_PACKAGE)} {hashlib.sha256(path.read_bytes()).hexdigest()}"
