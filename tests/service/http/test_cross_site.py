"""A service without tokens, and the headers with which a browser sends other sites' requests to it."""

import re
import socket

import pytest

from jax2tflite.execution.settings import Misconfigured
from jax2tflite.service.settings import Settings
from tests.service.harness import refusal

PROBES = [("get", "/healthz"), ("get", "/readyz")]
HOOK = ("post", "/v1/hooks/mlflow")
CROSS_SITE = {"Sec-Fetch-Site": "cross-site"}
LINK = {**CROSS_SITE, "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}


@pytest.fixture(scope="module")
def routes(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    pages = [("get", path) for path in ("/", "/page/jobs", "/page/jobs/1", "/docs", "/openapi.json")]
    return [*pages, *((method, re.sub("{.*}", "1", path)) for path in paths for method in paths[path])]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://localhost"},
        {"Origin": "https://convert.example.site.example"},
        {"Origin": "http://["},
        {"Sec-Fetch-Site": "same-site"},
        CROSS_SITE,
        {**LINK, "Sec-Fetch-Dest": "iframe"},
    ],
    ids=str,
)
def test_no_route_serves_another_sites_page(service, routes, headers):
    for method, path in routes:
        refusal(service.http.request(method, path, headers=headers), 403, "forbidden")


@pytest.mark.parametrize("host", ["site.example", "localhost.site.example:80", "127.0.0.1.site.example", "apis", "["])
def test_only_the_probes_and_the_signed_hook_answer_under_a_foreign_name(service, routes, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    answered = {route for route in routes if service.http.request(*route, headers=headers).status_code != 403}
    assert answered == {*PROBES, HOOK}
    assert "JAX2TFLITE_ALLOWED_HOSTS" in refusal(service.http.get("/v1/jobs", headers=headers), 403, "forbidden")


@pytest.mark.parametrize(
    "host",
    ["LOCALHOST:8000", "localhost.", "a.localhost", "[::1]:8000", "0.0.0.0:8000", "192.0.2.1", "api:8000", None],
)
def test_the_services_own_page_works_under_each_of_its_names(service, host):
    """The name is only a header: every request goes to the test's service."""
    host = host or socket.gethostname()
    headers = {"Host": host, "Origin": f"http://{host}"}
    refusal(service.http.post("/v1/jobs/1/cancel", headers=headers), 404, "not_found")


@pytest.mark.parametrize("host", ["convert.example", "127.0.0.1:8000"], ids=["kept", "rewritten"])
def test_a_proxy_may_keep_or_rewrite_the_host(service, host):
    headers = {"Host": host, "Origin": "http://convert.example:8080"}
    refusal(service.http.post("/v1/jobs/1/cancel", headers=headers), 404, "not_found")


def test_a_link_from_another_site_opens_but_its_form_does_not(service):
    assert service.http.get("/", headers=LINK).status_code == 200
    refusal(service.http.post("/v1/jobs", headers=LINK), 403, "forbidden")


@pytest.mark.parametrize("hosts", ["*", "*.example", "a.example b.example"])
def test_a_name_that_could_never_match_is_refused(hosts):
    with pytest.raises(Misconfigured, match="JAX2TFLITE_ALLOWED_HOSTS"):
        Settings.load(allowed_hosts=hosts)
