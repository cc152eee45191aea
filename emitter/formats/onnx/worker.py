"""ONNX Runtime with its default optimizations, as a script for `worker_main`."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """ONNX Runtime's errors have no common base but `Exception`."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(str(error)) from None


class _Model:
    @_reporting_errors()
    def __init__(self, package: str, request: dict[str, Any]) -> None:
        api = importlib.import_module(package)
        options = api.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = api.InferenceSession(request["model"], options, ["CPUExecutionProvider"])

    @_reporting_errors()
    def run(self, arrays: list[Any], request: dict[str, Any]) -> tuple[list[Any], Any]:
        return self.session.run(None, dict(zip(request["inputs"], arrays))), {}


def start(package: str) -> str:
    return str(importlib.import_module(package).__version__)


load = _Model
