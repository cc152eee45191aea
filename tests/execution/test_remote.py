"""What becomes of the secrets in a server's address, on the command line and in the Python API alike."""

import base64
import traceback

import httpx
import pytest

from jax2tflite.execution import remote
from jax2tflite.files.tasks import inputs_at, make_task
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, Unavailable
from jax2tflite.schemas.redaction import redact
from tests.service.harness import free_ports


@pytest.fixture
def send(tmp_path):
    (artifact := tmp_path / "a").write_bytes(b"x")
    task = make_task("inspect", Options(), inputs_at("artifact", artifact))
    return lambda server, token=None: remote.run(task, {}, tmp_path, server, lambda _: None, token)


def test_a_password_is_sent_and_never_shown(send, receiver, monkeypatch):
    receiver.statuses["/basic/v1/jobs"] = [404]
    problem = send(f"{receiver.url.replace('//', '//me:hunter%402@')}/basic").problem
    assert f"{receiver.url}/basic/v1/jobs" in problem.detail
    [(headers, _)] = receiver.requests["/basic/v1/jobs"]
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"me:hunter@2"

    monkeypatch.setattr(remote, "_RETRY_DELAYS", ())
    with pytest.raises(Unavailable, match=r"^http://127\.0\.0\.1:\d+ does not answer"):
        send(f"me:hunter2@127.0.0.1:{free_ports(1)[0]}")


@pytest.mark.parametrize(
    ("server", "token"),
    [
        ("ftp://me:hunter2@localhost", None),
        ("http://me:hunter2/x@localhost", None),
        ("http://localhost:1/hunter2@localhost", None),
        ("http://localhost:1#hunter2@localhost", None),
        ("http://localhost:1/?token=hunter2", None),
        ("localhost:1", "hunter2\nhunter2"),
    ],
)
def test_what_is_malformed_is_not_quoted(server, token):
    with pytest.raises(InvalidOption) as refused:
        remote._client(server, token or "")
    assert "hunter2" not in "".join(traceback.format_exception(refused.value))


@pytest.mark.parametrize(
    ("server", "scheme"),
    [
        ("convert.example", "https"),
        ("me:password@192.0.2.1:8000", "https"),
        ("localhost.example", "https"),
        ("localhost:8000", "http"),
        ("[::1]:8000", "http"),
        ("http://convert.example", "http"),
    ],
)
def test_a_bare_name_means_https_beyond_this_machine(server, scheme):
    """Nothing is sent."""
    with remote._client(server, "a token") as http:
        assert http.base_url.scheme == scheme


def test_a_server_without_tls_is_named_at_once(send, service):
    with pytest.raises(Unavailable, match="write http://"):
        send(str(httpx.URL(service.url).copy_with(scheme="https")))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("for url 'https://a.example/b?sig=hunter2'.", "for url 'https://a.example/b?***'."),
        ("at postgresql://me:p@s/s@db/jobs, and s3://bucket/a", "at postgresql://***@db/jobs, and s3://bucket/a"),
        ("https://a.example/?to=a@b&sig=hunter2 and https://me:hunter#2@a.example", "https://*** and https://***"),
        ("Is x @ w meant? Write http://.", "Is x @ w meant? Write http://."),
    ],
)
def test_messages_and_logs_hide_the_secrets_of_urls(text, shown):
    assert redact(text) == shown
