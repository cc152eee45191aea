"""Converts JAX functions and jax.export artifacts to TFLite models, and checks them against JAX.

    model = jax2tflite.convert(function, x)
    model.save("model.tflite")

The names are imported lazily, since the service and the command import this package too.
"""

import importlib
import os
from typing import TYPE_CHECKING

# On Windows, git checks out the links to emitter/, schemas/ and service/ as plain files. The folders are one level up.
if os.path.isfile(os.path.join(__path__[0], "emitter")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from jax2tflite import testing
    from jax2tflite.api import (
        Comparison,
        GateError,
        Model,
        ParityError,
        Refusal,
        Report,
        compare,
        convert,
        inspect,
        verify,
    )
else:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "testing":
            return importlib.import_module("jax2tflite.testing")
        return getattr(importlib.import_module("jax2tflite.api"), name)


__all__ = [
    "Comparison",
    "GateError",
    "Model",
    "ParityError",
    "Refusal",
    "Report",
    "compare",
    "convert",
    "inspect",
    "testing",
    "verify",
]


def __dir__() -> list[str]:
    return __all__
