"""Keeps the secrets that URLs carry out of messages and logs."""

import re

_HIDDEN = "***"
# What follows a URL's scheme, without the punctuation of the sentence around it.
_AFTER_SCHEME = re.compile(r"""(?<=://)\S*[^\s'".,;)]""")


def redact(text: str) -> str:
    """The text with each URL's user, password, query and fragment hidden."""
    return _AFTER_SCHEME.sub(_redact_url, text)


def _redact_url(url: re.Match[str]) -> str:
    credentials, at, rest = url[0].rpartition("@")
    if re.search("[?#]", credentials):  # Either the password has a `?` or the query has an `@`.
        return _HIDDEN
    return (f"{_HIDDEN}@" if at else "") + re.sub("([?#]).+", rf"\1{_HIDDEN}", rest)
