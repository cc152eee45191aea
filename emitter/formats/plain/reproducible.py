"""Makes TensorFlow's graphs reproducible, so that the same artifact gives the same bytes."""

import re
from collections.abc import Callable
from typing import Any

# TensorFlow ends these names with a counter of all that the process has traced so far.
_COUNTED = re.compile(r"(?<![^\^/])(__inference_\w+_|CustomGradient-)(\d+)$")


def renumber(message: Any) -> None:
    """Count the functions and custom gradients in a protocol buffer from 0, in the order that they were made."""
    counters: set[int] = set()

    def noted(text: str) -> str:
        counters.update(int(number) for _, number in _COUNTED.findall(text))
        return text

    _replace_texts(message, noted)
    places = {number: place for place, number in enumerate(sorted(counters))}
    _replace_texts(message, lambda text: _COUNTED.sub(lambda found: f"{found[1]}{places[int(found[2])]}", text))


def _replace_texts(message: Any, replace: Callable[[str], str]) -> None:
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            _replace_in_map(value, replace)
        elif field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                _replace_texts(each, replace)
        elif isinstance(value, str):
            setattr(message, field.name, replace(value))
        elif field.full_name == "tensorflow.AttrValue.s":
            message.s = replace(value.decode("latin-1")).encode("latin-1")


def _replace_in_map(entries: Any, replace: Callable[[str], str]) -> None:
    moved = {}
    for key, value in list(entries.items()):
        if hasattr(value, "ListFields"):
            _replace_texts(value, replace)
            if isinstance(key, str) and replace(key) != key:
                moved[replace(key)] = value.SerializeToString()
                del entries[key]
    for key, content in moved.items():
        entries[key].ParseFromString(content)
