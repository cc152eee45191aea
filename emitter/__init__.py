"""The compiler and the parity check: `convert`, `inspect` and `verify`. They load when one is first asked for."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emitter.pipeline import convert, inspect, verify

__all__ = ["PRELOAD", "convert", "inspect", "verify"]

PRELOAD = ["emitter.pipeline", "emitter.backends.flatbuffer", "emitter.artifact.xla", "scipy.linalg"]
"""What a server should import before it forks. The tf back end also needs `emitter.backends.tensorflow`."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("emitter.pipeline"), name)
