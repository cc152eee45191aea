import pytest

from jax2tflite.emitter.runtimes import ARM, OLD_RUNTIME
from jax2tflite.emitter.targets.gpu.runtime import LAVAPIPE
from tests.service.harness import ROOT, needs


def installed(monkeypatch, setting, name, command):
    needs((ROOT / ".tools" / name / "ready").exists(), f"{name}: make {command}")
    monkeypatch.setenv(setting, str(ROOT / ".tools" / name))
    monkeypatch.delenv(OLD_RUNTIME, raising=False)


@pytest.fixture
def lavapipe(monkeypatch):
    installed(monkeypatch, LAVAPIPE, "lavapipe", "lavapipe")


@pytest.fixture
def arm(monkeypatch):
    installed(monkeypatch, ARM, "arm", "arm-runtime")
