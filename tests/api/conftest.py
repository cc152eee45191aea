import pytest


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    """The back end that loads soonest."""
    monkeypatch.setenv("JAX2TFLITE_BACKEND", "direct")
    monkeypatch.delenv("JAX2TFLITE_SERVER", raising=False)
    monkeypatch.delenv("JAX2TFLITE_OLD_RUNTIME", raising=False)
