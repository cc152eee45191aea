"""Protects a service without tokens from other sites' pages, which a user's browser could let reach it.

A page has two ways in. It can send a request to the service's address (cross-site request forgery), which the browser
marks with `Sec-Fetch-Site` and `Origin`. Or it can point its own name at that address (DNS rebinding), and then `Host`
has that name. Neither gives it a token, so a service with tokens needs no such check.
"""

import ipaddress
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jax2tflite.execution.addresses import host_of, is_loopback
from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas.problem import Forbidden
from jax2tflite.service.http import problems

# Other systems call these by any name. The probes show no user data, and the hook's requests are signed.
_UNDER_ANY_NAME = ("/healthz", "/readyz", "/v1/hooks/mlflow")
_REMEDY = f"add it to {PREFIX}ALLOWED_HOSTS, or set {PREFIX}TOKENS"


class CrossSiteGuard:
    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str], listening_on: str) -> None:
        self._app, self._allowed_hosts = app, allowed_hosts
        self._own_names = {*allowed_hosts, host_of(listening_on), host_of(socket.gethostname())} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._refusal_reason(scope) if scope["type"] == "http" else None
        app = problems.answer(Forbidden(objection).problem()) if objection else self._app
        await app(scope, receive, send)

    def _refusal_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("Host")  # A browser always sends one.
        if host and scope["path"] not in _UNDER_ANY_NAME and not self._is_own(host_of(host)):
            return f"The service has no tokens, and does not know the name {host!r}. If that name is yours, {_REMEDY}."
        if self._is_from_another_site(headers) and not _follows_a_link(scope["method"], headers):
            return (
                "The service has no tokens, and takes no requests from other sites' pages. "
                f"If the page is the service's own, under a proxy's name, {_REMEDY}."
            )
        return None

    def _is_own(self, name: str) -> bool:
        """An IP address is always the service's own, since only a name can be rebound."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._own_names or is_loopback(name)
        return True

    def _is_from_another_site(self, headers: Headers) -> bool:
        if site := headers.get("Sec-Fetch-Site"):
            return site not in ("same-origin", "none")
        # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        if (origin := headers.get("Origin")) is None:
            return False
        _, _, authority = origin.partition("://")  # The origin `null` has none.
        return authority != headers.get("Host") and host_of(authority) not in self._allowed_hosts


def _follows_a_link(method: str, headers: Headers) -> bool:
    """Such as a link from a build's page to a report. It opens a whole window, which the linking page cannot read."""
    opens = headers.get("Sec-Fetch-Mode"), headers.get("Sec-Fetch-Dest", "document")
    return method == "GET" and opens == ("navigate", "document")
