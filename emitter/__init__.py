"""The compiler and the parity check: `convert`, `inspect`, `verify` and `compare`. They load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax2tflite.emitter.pipeline import compare, convert, inspect, verify

__all__ = ["PRELOAD", "compare", "convert", "inspect", "verify"]

_USUAL = ("pipeline", "backends.direct", "formats.tflite", "targets.portable", "parity.reference.runnable")
PRELOAD = [*(f"{__name__}.{x}" for x in _USUAL), "scipy.linalg"]
"""What a server should import before it forks. The tf back end also needs `backends.tensorflow.converter`."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("jax2tflite.emitter.pipeline"), name)
