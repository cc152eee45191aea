"""Host names and addresses."""

import ipaddress
from urllib.parse import urlsplit


def host_of(address: str) -> str:
    """The host of a URL or of `host:port`, in lower case and with no final dot. Empty if there is none."""
    try:
        return (urlsplit(address if "://" in address else f"//{address}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
