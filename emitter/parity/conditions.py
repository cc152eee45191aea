"""The conditions and branches that no input took every way."""

from collections import defaultdict
from collections.abc import Iterable

from jax2tflite.emitter.frontend.importer import Index
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.tracing import sites_of
from jax2tflite.schemas import Condition


def untried(cases: Cases, compared: Iterable[Case]) -> list[Condition]:
    """In the order of the program, and each line once for each thing that it lacks."""
    entry, taken = cases.entry, defaultdict[Index, int](int)
    for case in compared:
        for index, sides in case.taken.items():
            taken[index] |= sides
    sites = {site.index: site for site, _ in (*entry.inner.values(), *sites_of(entry.program).values())}
    found: dict[tuple[object, ...], Condition] = {}
    for index in sorted(taken.keys() & sites.keys()):
        site, count = sites[index], cases.reference.sides[index]
        names = ["false", "true"] if count == 2 else [f"branch {side}" for side in range(count)]
        if never := [name for side, name in enumerate(names) if not taken[index] >> side & 1]:
            condition = Condition(signature=entry.name, op=site.op, source=site.source, never=never)
            found.setdefault((site.source.file, site.source.line, *never), condition)
    return list(found.values())
