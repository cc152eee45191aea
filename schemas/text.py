"""Users' text, which is UTF-8 or is refused."""

import re

from jax2tflite.schemas.problem import InvalidOption


def checked(text: str, what: str) -> str:
    """Refuse text that was not UTF-8, and strip a byte-order mark. `text` was decoded with `surrogateescape`."""
    if re.search("[\ud800-\udfff]", text):
        raise InvalidOption(f"{what.encode(errors='backslashreplace').decode()} is not text in UTF-8. Save it as that.")
    return text.removeprefix("\N{BYTE ORDER MARK}")
