"""Branch coverage: the conditions of which some branch was never taken."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from jax2tflite.emitter.frontend.importer import Index, Site
from jax2tflite.emitter.parity import attribution
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.tracing import sites_of
from jax2tflite.schemas import Condition


def untried(cases: Cases, compared: Iterable[Case]) -> list[Condition]:
    """In program order, with one entry for each source line, module and set of untaken branches."""
    entry, taken = cases.entry, defaultdict[Index, int](int)
    for case in compared:
        for index, branches in case.taken.items():
            taken[index] |= branches
    sites = {site.index: site for site, _ in (*entry.inner.values(), *sites_of(entry.program).values())}
    groups = defaultdict[tuple[Hashable, tuple[str, ...]], list[Site]](list)
    for index in sorted(taken.keys() & sites.keys()):
        site, count = sites[index], cases.reference.branches[index]
        names = ["false", "true"] if count == 2 else [f"branch {branch}" for branch in range(count)]
        if never := [name for branch, name in enumerate(names) if not taken[index] >> branch & 1]:
            groups[attribution.place_of(site), tuple(never)].append(site)
    found = []
    for (_, untaken), group in groups.items():
        source, module = attribution.merged(group)
        found.append(Condition(signature=entry.name, op=group[0].op, source=source, module=module, never=list(untaken)))
    return found
