import base64

import pytest

from tests.service.artifacts import Scaler
from tests.service.harness import Service
from tests.service.receiver import Receiver


@pytest.fixture
def scaler():
    return Scaler()


@pytest.fixture(scope="session")
def receiver():
    with Receiver(secret="whsec_" + base64.b64encode(b"not a secret, 24 bytes long").decode()) as receiver:
        yield receiver


@pytest.fixture(scope="session")
def service(tmp_path_factory, receiver):
    """One node as `jax2tflite serve` gives it, for the tests that do it no harm."""
    settings = {"callback_prefixes": f"{receiver.url}/hooks", "callback_secret": receiver.secret}
    settings["allowed_hosts"] = "api, https://Convert.example:8443/"
    with Service(tmp_path_factory.mktemp("service"), **settings) as service:
        yield service
