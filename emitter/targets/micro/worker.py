"""TFLite Micro's interpreter, as a script for `worker_main`. A request's `mode` is the arena's size in bytes."""

import importlib
import importlib.metadata
from typing import Any


class _Model:
    def __init__(self, package: str, request: dict[str, Any]) -> None:
        api = importlib.import_module(package).runtime
        self.interpreter = api.Interpreter.from_file(request["model"], arena_size=request["mode"])
        self.interpreter.print_allocations()

    def run(self, arrays: list[Any], request: dict[str, Any]) -> tuple[list[Any], Any]:
        if request.get("reset"):
            self.interpreter.reset()
            return [], {}
        for index, array in enumerate(arrays):
            self.interpreter.set_input(array, index)
        self.interpreter.invoke()
        return [self.interpreter.get_output(index) for index in range(request["outputs"])], {}


def start(package: str) -> str:
    importlib.import_module(package)
    return importlib.metadata.version(package)


load = _Model
