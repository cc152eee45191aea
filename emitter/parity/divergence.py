"""Refuses a diverged checkpoint: weights whose NaN or infinity corrupts an output on every sample.

Such a model would match JAX and be useless. Finite weights cost one scan. For the others, the ops that read them show
which are masks and fill values, and JAX then runs with and without the remaining NaN and infinity.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.frontend.importer import Place
from jax2tflite.emitter.ir import Array, dtypes
from jax2tflite.emitter.ir.pages import release
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.parity import generation
from jax2tflite.emitter.parity.reference import NotRunnable, Reference, weight_uses
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.parity.tracing import Replay, sites_of
from jax2tflite.schemas import InvalidWeights, listed

_BOUNDING = {"compare", "maximum", "minimum", "clamp"}
_ADDING = {"add", "subtract", "return", *_BOUNDING}
_MOST_SAMPLES, _CHUNK = 8, 1 << 18


@dataclasses.dataclass(frozen=True)
class _Suspect:
    """A weight that holds NaN or infinity."""

    name: str
    data: Array
    is_bound: bool
    in_network: bool

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.data).any())

    @property
    def is_bias(self) -> bool:
        """Whether it could be a layer's bias or scale. Minus infinity in a bias only bans a class."""
        is_vector = sum(size > 1 for size in self.data.shape) <= 1
        return self.in_network and is_vector and bool(self.has_nan or np.isposinf(self.data).any())

    def is_intended(self, readers: set[str]) -> bool:
        """Whether the program holds it as a mask, a fill value, a bound, or a table with missing entries."""
        if "is_finite" in readers or readers <= _BOUNDING | (set() if self.is_bound else {"return"}):
            return True
        if readers & weight_uses.PRODUCTS or self.is_bias:
            return False
        finite = self.data[np.isfinite(self.data)]
        is_mask = bool(finite.size and ((finite == 0) | (finite == 1)).all())
        return is_mask and not self.is_bound if self.has_nan else is_mask or readers <= _ADDING

    def __str__(self) -> str:
        count = np.count_nonzero(~np.isfinite(self.data))
        return f"{self.name} ({'NaN' if self.has_nan else 'infinity'} in {count} of {self.data.size} elements)"


def check(entry: Entry, samples: Sequence[Sample], seconds: float) -> None:
    """Raises `InvalidWeights`. Generates samples if the user gave none."""
    if not entry.obstacles and (suspects := dict(_suspects(entry))):
        with contextlib.suppress(NotRunnable):
            _check(entry, suspects, samples, seconds)


def _check(
    entry: Entry, suspects: Mapping[weight_uses.Weight, _Suspect], samples: Sequence[Sample], seconds: float
) -> None:
    fills = {weight: not np.isfinite(x.data).any() for weight, x in suspects.items()}
    readers = weight_uses.readers(entry.artifact, RULES, fills)
    suspects = {weight: x for weight, x in suspects.items() if not x.is_intended(readers[weight])}
    replay = Replay(entry, generation.draw(entry, entry.example, 1), seconds)
    if suspects and (outputs := _always_spoiled(replay, list(suspects), samples)):
        names = [f"{x}{_first_read(replay, weight)}" for weight, x in suspects.items()]
        raise InvalidWeights(
            f"The weights have diverged: {listed(names, '; ', most=8)}. That spoils {listed(outputs)} on every sample. "
            "Convert a checkpoint from before the training diverged. If the numbers are meant as a mask, apply it "
            "with `jnp.where`."
        )


def _suspects(entry: Entry) -> Iterator[tuple[weight_uses.Weight, _Suspect]]:
    """A scalar in the artifact is taken for a literal of the program's, such as a fill value."""
    in_network = not weight_uses.PRODUCTS.isdisjoint(entry.ops)
    for position, data in entry.bound.items():
        if position in entry.artifact.kept and _has_non_finite(data):
            name = entry.keys.get(position, entry.artifact.arguments[position].name)
            yield position, _Suspect(name, data, True, in_network)
    for place, (site, x) in sites_of(entry.program).items():
        if site.op == "constant" and x.rank and dtypes.is_float(x.dtype):
            data = x.data if x.scalar is None else np.broadcast_to(x.scalar, x.shape)
            if _has_non_finite(data):
                yield place, _Suspect(f"the constant {x.dtype}{list(x.shape)}", data, False, in_network)


def _has_non_finite(data: Array) -> bool:
    """Scans in chunks that fit the CPU's cache."""
    if not dtypes.is_float(data.dtype):
        return False
    flat = data.reshape(-1, order="A")
    is_finite = all(np.isfinite(flat[start : start + _CHUNK]).all() for start in range(0, flat.size, _CHUNK))
    release(data)
    return not is_finite


def _first_read(replay: Replay, weight: weight_uses.Weight) -> str:
    """The artifact has no name for a constant, but it has the line that reads it."""
    places = (x for x, operands in replay.dataflow.operands.items() if weight in operands and x in replay.sites)
    return next((f", read at {replay.sites[x][0].source}" for x in places), "")


def _always_spoiled(replay: Replay, weights: Sequence[weight_uses.Weight], samples: Sequence[Sample]) -> list[str]:
    """The outputs that have, on each sample, NaN or infinity that they would not have with finite weights."""
    entry, watched = replay.entry, _watched(replay)
    sizes = generation.planned_sizes(entry)
    chosen = samples[:: max(1, len(samples) // _MOST_SAMPLES)]
    taps = list(dict.fromkeys(place for places in watched.values() for place in places))
    given, repaired = replay.tapped(taps), Reference(entry, replay.seconds, taps, repaired=weights)

    def spoiled(sample: Sample) -> set[str]:
        results = zip(taps, given.run(sample).results, repaired.run(sample).results)
        places = {place for place, x, y in results if (np.isfinite(y) & ~np.isfinite(x)).any()}
        return {name for name, own in watched.items() if not places.isdisjoint(own)}

    def drawn(number: int) -> set[str]:
        """Also tries positive inputs, in case the function is undefined on negative ones."""
        draws = (generation.draw(entry, sizes[number], number + 1, style) for style in (0, 1))
        return next(filter(None, map(spoiled, draws)), set())

    names = set(watched)
    for found in map(spoiled, chosen) if chosen else map(drawn, range(len(sizes))):
        if not (names := names & found):
            break
    return [name for name in watched if name in names]


def _watched(replay: Replay) -> dict[str, list[Place]]:
    """For a float output, its own value. For a class or a decision, the floats that it is made from."""
    flow, sites, watched = replay.dataflow, replay.sites, {}
    for port in replay.entry.outputs:
        result = flow.results[port.position]
        found = {result} if result else set()
        for place in reversed(flow.operands):
            if place in found and place in sites and sites[place][1].is_discrete:
                operands = flow.operands[place]
                is_test = sites[place][0].op == "is_finite" or (operands[1:] and len(set(operands)) == 1)
                found.update([] if is_test else operands)
        watched[port.name] = [x for x in found if x in sites and not sites[x][1].is_discrete]
    return watched
