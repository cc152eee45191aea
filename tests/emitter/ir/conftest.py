import pytest

from jax2tflite.emitter.ir import workspace


@pytest.fixture(autouse=True)
def in_a_workspace():
    with workspace():
        yield
