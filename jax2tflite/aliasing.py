"""`emitter`, `schemas` and `service` as second names of this package's parts. Nothing here imports them that way."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def alias(name: str) -> None:
    """Called by the module `name` as it loads. It and all below it become the very modules of `jax2tflite.<name>`."""
    sys.meta_path.insert(0, _Submodules(name))
    _stand_in(name)


def _stand_in(name: str) -> None:
    sys.modules[name] = importlib.import_module(f"jax2tflite.{name}")


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Python would load each file again under its second name, and so make every class twice."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        exists = name.startswith(self._prefix) and importlib.util.find_spec(f"jax2tflite.{name}")
        return ModuleSpec(name, self) if exists else None

    def exec_module(self, module: ModuleType) -> None:
        _stand_in(module.__name__)
