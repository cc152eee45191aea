"""Samples at the ends of the range of sizes that an artifact allows, made by repeating or cutting the user's own."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, Dim, Value, dims, ops
from jax2tflite.emitter.parity.samples import as_port, shape_at

Arrays = Mapping[str, Array]
Sizes = Mapping[str, int]

_ITERATIONS = 32
"""How often a loop is assumed to run."""
_UNBOUNDED, _LONGEST_STRIDE = 1 << 17, 512
_BEYOND_SAMPLES = 4
"""A size that nothing bounds is tried at this multiple of the samples' largest."""
_AFFORDABLE = 1 << 31
"""The `work` of the largest run, unless the samples themselves come near that."""


def element_counts(entry: Entry) -> Counter[Dim]:
    """For each size of a value, how many such values one run computes."""
    counts = Counter[Dim]()
    for x in entry.program.values:
        counts[x.size] += _ITERATIONS if x.free else 1
    return counts


def work(counts: Mapping[Dim, int], sizes: Sizes) -> int:
    """Roughly how many elements one run reads and makes."""
    known = {"unknown": 1, **sizes}
    return sum(count * max(0, int(dims.evaluate(size, known))) for size, count in counts.items())


def of_inputs(entry: Entry, inputs: Arrays) -> dict[str, int]:
    return entry.sizes_of([inputs[port.name] for port in entry.inputs])


class Range:
    """The allowed sizes of a signature that lie furthest from those of its samples."""

    def __init__(self, entry: Entry, samples: Sequence[Arrays]) -> None:
        self._entry, self._samples, self._counts = entry, samples, element_counts(entry)
        self._seen = [of_inputs(entry, x) for x in samples] if entry.constraints.names else []
        self.ends: list[Sizes] = []
        self.unreached: dict[str, tuple[int, int]] = {}
        """For each dimension whose bound would take too long to run: the largest size tried, and the bound."""
        if self._seen:
            self._find_ends()

    def _find_ends(self) -> None:
        entry, base = self._entry, max(self._seen, key=lambda x: work(self._counts, x))
        budget, tables = max(_AFFORDABLE, 2 * work(self._counts, base)), _table_lengths(entry)
        found: list[Sizes] = [entry.example]
        joint: Sizes = base
        for name in entry.constraints.names:
            bound = self._grown(base, name, _UNBOUNDED)[name]
            if bound > _UNBOUNDED - _LONGEST_STRIDE:
                bound = tables.get(name, 0)
            limit = bound or _BEYOND_SAMPLES * max(x[name] for x in self._seen)
            found.append(largest := self._grown(base, name, limit, budget))
            if bound:
                joint = self._grown(joint, name, limit, budget)
                if largest[name] < self._grown(base, name, limit)[name]:
                    self.unreached[name] = largest[name], bound
        for sizes in (*found, joint):
            self.ends += [] if sizes in self._seen or sizes in self.ends else [sizes]

    def _grown(self, base: Sizes, name: str, limit: int, budget: float = np.inf) -> Sizes:
        """Raises one size as far as is allowed. If that takes it, the others shrink to their least, or grow with it."""
        names, least = self._entry.constraints.names, self._entry.example

        def allowed(size: int) -> Sizes | None:
            grown = [{other: base[other] + size - base[name]} for other in names]
            changes = [{}, least, *grown, {key: n for each in grown for key, n in each.items()}]
            candidates = ({**base, **change, name: size} for change in changes)
            return next((x for x in candidates if work(self._counts, x) <= budget and self._is_valid(x)), None)

        # A size may have to be a multiple of some number.
        strides = (*range(1, 17), *(2**n for n in range(5, 10)), base[name])
        stride = next((n for n in strides if allowed(base[name] + n)), 0)
        sizes = range(base[name] + stride, limit + 1, stride) if stride else range(0)
        count = bisect.bisect(sizes, False, key=lambda size: not allowed(size))
        return (count and allowed(sizes[count - 1])) or base

    def _is_valid(self, sizes: Sizes) -> bool:
        is_filled = all(
            size > 0 for port in self._entry.inputs if not dims.is_static(port.shape) for size in shape_at(port, sizes)
        )
        return is_filled and not self._entry.constraints.violated(sizes)

    def samples(self, count: int) -> Iterator[Arrays]:
        """For each of the `ends`, up to `count` samples, each made from one of the user's."""
        for sizes in self.ends:
            for sample in self._samples[:: -(-len(self._samples) // count)]:
                if all(x.size for x in sample.values()):
                    yield _resized(self._entry, sample, sizes)


def _resized(entry: Entry, sample: Arrays, sizes: Sizes) -> Arrays:
    """Repeats or cuts each input along its symbolic axes. Positions count up from zero instead."""
    inputs = dict(sample)
    for port in entry.inputs:
        x, shape = sample[port.name], shape_at(port, sizes)
        if port.role == "position" and shape[-1:] != x.shape[-1:]:
            inputs[port.name] = as_port(np.broadcast_to(np.arange(shape[-1]), shape), port)
        elif shape != x.shape:
            inputs[port.name] = x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape)))]
    return inputs


def _table_lengths(entry: Entry) -> dict[str, int]:
    """For each dimension whose positions index a table, as `table[arange(t)]` does, the length of that table."""
    counted: dict[Value, set[str]] = {}
    found: dict[str, int] = {}
    for node in entry.program.values:
        if isinstance(node, ops.Iota):
            counted[node] = set(dims.variables(node.length))
        elif node.is_discrete:
            counted[node] = {name for x in node.inputs for name in counted.get(x, ())}
        if isinstance(node, ops.Gather) and not dims.is_symbolic(length := node.x.shape[node.axis]):
            found |= {name: max(found.get(name, 0), length) for name in counted.get(node.index, ())}
    return found
