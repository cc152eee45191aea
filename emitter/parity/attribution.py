"""Groups ops by where they were written: the user's source line, and the path of the module that ran there.

All of a library's model is reached from one line of the user's, so the line alone says little.
"""

import itertools
import re
from collections.abc import Hashable, Sequence

from jax2tflite.emitter.ir.value import Origin
from jax2tflite.schemas import Source

_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+")


def place_of(origin: Origin | None) -> Hashable:
    """Equal for the ops of one line and module. Repeated blocks, such as `layer_0` and `layer_1`, count as one."""
    if origin is None:
        return None
    source, (*blocks, innermost) = origin.source, origin.module or ("",)
    line = (source.file, source.line) if source.file or origin.module else source.name
    return line, *(_NUMBER.sub("*", block) for block in blocks), innermost


def merged(origins: Sequence[Origin | None]) -> tuple[Source, str]:
    """The source and the module path of ops with one `place_of`. The name stack is the part that they share."""
    if not (known := [origin for origin in origins if origin]):
        return Source(), ""
    stacks = zip(*(origin.source.name.split("/") for origin in known))
    shared = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, stacks)]
    levels = zip(*(origin.module for origin in known))
    module = [names[0] if len(set(names)) == 1 else _NUMBER.sub("*", names[0]) for names in levels]
    return known[0].source.model_copy(update={"name": "/".join(shared)}), "/".join(module)
