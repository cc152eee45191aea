import pytest
from standardwebhooks import Webhook

from jax2tflite.service.hooks.callback import is_allowed
from jax2tflite.service.settings import Settings
from tests.service.artifacts import endless
from tests.service.harness import refusal, until


def events(receiver, path, count):
    until(lambda: len(receiver.requests[path]) >= count)
    return [Webhook(receiver.secret).verify(body, headers) for headers, body in receiver.requests[path]]


def test_a_callback_is_signed_and_retried_and_follows_no_redirect(service, receiver, scaler):
    receiver.statuses["/hooks/done"] = [307]
    job = service.submit(scaler.artifact, parity="off", callback_url=f"{receiver.url}/hooks/done?build=7")
    first, second = events(receiver, "/hooks/done", 2)
    assert first == second
    assert (first["type"], first["data"]) == ("job.succeeded", service.job(job))
    assert len({headers["webhook-id"] for headers, _ in receiver.requests["/hooks/done"]}) == 1
    assert not receiver.requests["/redirected"]
    [failure] = [line for line in service.events("errand retried") if line["job"] == job["id"]]
    assert "127.0.0.1 answered 307" in failure["error"]
    assert not any(secret in service.log.read_text() for secret in ("/hooks/done", "build=7"))


def test_every_way_to_end_calls_back(service, receiver):
    url = f"{receiver.url}/hooks/ended"
    service.finish(service.submit(b"not an artifact", callback_url=url))
    assert service.submit(b"not an artifact", callback_url=url)["cached"]
    service.http.delete(service.submit(endless(), callback_url=url)["links"]["self"])
    kinds = sorted(event["type"] for event in events(receiver, "/hooks/ended", 3))
    assert kinds == ["job.cancelled", "job.failed", "job.failed"]


def test_a_url_outside_the_prefixes_is_refused(service, receiver):
    response = service.convert(b"x", callback_url=f"{receiver.url}/elsewhere")
    assert "JAX2TFLITE_CALLBACK_PREFIXES" in refusal(response, 400, "invalid_option")


def test_a_refusal_quotes_no_secret_of_a_callback(service, receiver):
    good = f"{receiver.url}/hooks/a?token=hunter2"
    for urls in [good.replace("hooks", "other")], [good.replace("//", "//me:hunter2@")], [good, f"{good}0"]:
        assert "hunter2" not in refusal(service.convert(b"x", callback_url=urls), 400, "invalid_option")


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://ci.example/hooks", True),
        ("https://CI.example:443/hooks/a?b=c", True),
        ("http://ci.example/hooks/a", False),
        ("https://ci.example:444/hooks/a", False),
        ("https://ci.example.test/hooks/a", False),
        ("https://ci.example@other.example/hooks/a", False),
        ("https://ci.example/hooks-admin", False),
        ("https://ci.example/hooks/../admin", False),
        ("https://ci.example/hooks/%2e%2e/admin", False),
        ("https://ci.example/hooks/\n", False),
        ("https://xn--/hooks", False),
        ("", False),
    ],
)
def test_prefixes_are_matched_by_their_parts(receiver, url, allowed):
    """Only compares text: nothing is sent."""
    settings = Settings(callback_prefixes="https://ci.example/hooks/", callback_secret=receiver.secret)
    assert is_allowed(url, settings) == allowed
