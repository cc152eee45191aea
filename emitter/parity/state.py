"""The state of a streaming model: the results that its caller passes back in as inputs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax2tflite.emitter.frontend.entry import Port


class State(NamedTuple):
    given: Port
    returned: Port


def paired(inputs: Sequence[Port], outputs: Sequence[Port]) -> list[State]:
    """Inputs with results of their shape and type. Of several, the names decide, and then the order from the end."""
    pairs = itertools.starmap(State, itertools.product(inputs[::-1], outputs[::-1]))
    alike = [x for x in pairs if (x.given.shape, x.given.dtype) == (x.returned.shape, x.returned.dtype)]
    found: dict[int, State] = {}
    taken: set[int] = set()
    for pair in sorted(alike, key=lambda pair: -_likeness(pair)):
        if pair.given.position not in found and pair.returned.position not in taken:
            found[pair.given.position] = pair
            taken.add(pair.returned.position)
    return [found[position] for position in sorted(found)]


def _likeness(pair: State) -> int:
    """How many words their names end in alike. Numbers alone may be places in tuples that do not correspond."""
    words = zip(*(reversed(port.name.split("_")) for port in pair))
    shared = [word for word, _ in itertools.takewhile(lambda both: both[0] == both[1], words)]
    return 0 if all(map(str.isdigit, shared)) else len(shared)
