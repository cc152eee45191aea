"""Decides whether a variant is up to date, by the content of its inputs and outputs."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from jax2tflite.files import digests
from jax2tflite.files.outputs import Output, write_text
from jax2tflite.schemas.build import BuildState, BuiltVariant, KnownFile, VariantResult
from jax2tflite.schemas.task import Task

STATE = ".jax2tflite-state.json"
_SECOND = 10**9
# A file system's clock advances in ticks: of a few milliseconds, or on some of up to two seconds.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


class State:
    def __init__(self, folder: Path) -> None:
        self._path, self._state = folder / STATE, BuildState()
        with contextlib.suppress(FileNotFoundError, ValidationError):
            self._state = BuildState.model_validate_json(self._path.read_bytes())

    def key(self, task: Task, outputs: Mapping[str, Output], *more: object) -> str:
        """Names count, since signatures, reports and snippets have them. Folders do not."""
        inputs = [(file.part, file.filename, self._content(file.path)) for file in task.inputs]
        facts = [task.options.model_dump(), inputs, [output.path.name for output in outputs.values()], *more]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def unchanged(self, name: str, key: str, outputs: Mapping[str, Output]) -> VariantResult | None:
        """The last result, if it was made from the same things and its files are as it left them."""
        built = self._state.variants.get(name)
        if not built or built.key != key or built.outputs != self._written(outputs):
            return None
        return built.result.model_copy(update={"is_unchanged": True, "seconds": 0})

    def forget(self, name: str) -> None:
        if self._state.variants.pop(name, None):
            self.save()

    def remember(self, key: str, outputs: Mapping[str, Output], result: VariantResult) -> None:
        self._state.variants[result.name] = BuiltVariant(key=key, outputs=self._written(outputs), result=result)
        self.save()

    def save(self) -> None:
        self._state.files = {path: known for path, known in self._state.files.items() if os.path.exists(path)}
        write_text({self._path: self._state.model_dump_json()})

    def _written(self, outputs: Mapping[str, Output]) -> dict[str, str]:
        return {name: self._digest(output.target) for name, output in outputs.items() if output.target.is_file()}

    def _content(self, path: Path) -> object:
        if not path.is_dir():
            return self._digest(path)
        return [(x.relative_to(path).as_posix(), self._digest(x)) for x in sorted(path.rglob("*")) if x.is_file()]

    def _digest(self, path: Path) -> str:
        """A file is read again only if its stamp has changed. Unlike the time of modification, ctime cannot be set."""
        found = path.stat()
        stamp = (found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)
        known = self._state.files.get(name := os.path.realpath(path))
        if not known or known.stamp != stamp:
            # A write in the tick of the last one would keep the stamp, so that tick must end before the file is read.
            tick = _FINE_TICK if (changed := max(stamp[2:])) % _SECOND else _COARSE_TICK
            time.sleep(min(max(changed + tick - time.time_ns(), 0), tick) / _SECOND)
            known = self._state.files[name] = KnownFile(stamp=stamp, sha256=digests.of_a_file(path))
        return known.sha256
