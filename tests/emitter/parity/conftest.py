import itertools
import os

import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.emitter.runtimes import OLD_RUNTIME, Worker
from jax2tflite.schemas.options import Options
from tests.support import export


class Bench:
    """Converts and verifies functions in a folder. `artifact`, `model` and `failing` are the latest files."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count()
        self.failing = folder / "failing.npz"

    def file(self, content):
        path = self.folder / str(next(self.numbers))
        path.write_bytes(content)
        return path

    def npz(self, save=np.savez, **arrays):
        path = self.folder / f"{next(self.numbers)}.npz"
        save(path, **arrays)
        return path

    def export(self, function, *args, **how):
        self.artifact = self.file(export(function, *args, **how))
        return self

    def convert(self, artifacts=None, *, options=None, **given):
        self.model = self.file(b"")
        options = Options(**{"backend": "direct", **(options or {})})
        return emitter.convert(artifacts or self.artifact, self.model, options, failing_inputs=self.failing, **given)

    def verify(self, model=None, *, options=None, **given):
        options = Options(**(options or {}))
        return emitter.verify(self.artifact, model or self.model, options, failing_inputs=self.failing, **given)


@pytest.fixture(scope="session")
def interpreter_process():
    worker = Worker.current(120)
    yield worker
    Worker.close(worker)


@pytest.fixture
def old_runtime():
    """Ask for it before `bench`, which hides the setting."""
    if not (python := os.environ.get(OLD_RUNTIME)):
        pytest.skip("needs tflite-runtime 2.14: run `make old-runtime`")
    return python


@pytest.fixture
def cold_bench(tmp_path, monkeypatch):
    monkeypatch.delenv(OLD_RUNTIME, raising=False)
    return Bench(tmp_path)


@pytest.fixture
def bench(cold_bench, interpreter_process, monkeypatch):
    """With one interpreter process for all tests, as starting it is most of a small check's time."""
    monkeypatch.setattr(interpreter_process, "close", lambda: None)
    monkeypatch.setattr(Worker, "current", lambda seconds: interpreter_process)
    return cold_bench
