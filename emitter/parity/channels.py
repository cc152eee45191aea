"""Judges the channels of a quantized output, since the error of a small one vanishes in that of the whole."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Port
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.emitter.parity.fidelity import decibels, ordinary
from jax2tflite.emitter.parity.units import OPAQUE
from jax2tflite.schemas import ChannelLoss

_DEAD = 1e-6
"""A channel that varies by less than this share of the largest channel's size is dead or constant."""
_LEAST_GAP = 3
"""The ratio of sizes that separates two groups of channels."""
_MOST_SINGLES, _FEWEST_VALUES = 256, 8
"""Channels are judged one by one on an axis up to this long, if there are this many values of each."""
_ALLOWANCE = 10
"""In dB, how far one channel may fall below `min_snr`. Some channel of a right model is always below the average."""
_FEWEST_SAMPLES, _WIDE_GAP = 4, 30
"""With fewer samples, a quiet row looks like a channel. Only groups this far apart then count, but on the last axis."""


@dataclasses.dataclass(frozen=True)
class _Group:
    axis: int
    channels: Array
    energy: float
    """The mean square of JAX's values."""
    stands_apart: bool
    """Whether it is all the channels of one order of size, as opposed to one of many alike."""
    is_small: bool
    """Whether it is several times smaller than the output as a whole."""


class Channels:
    """The groups of an output's channels that are judged apart, on any axis of fixed size."""

    def __init__(self, port: Port, units: Array, wants: Sequence[Array]) -> None:
        """`units` is from `units_of`, and `wants` are JAX's results."""
        wants = [x for x in wants if x.size]
        is_probability = bool((units == OPAQUE).all()) and all(0 <= x.min() <= x.max() <= 1 for x in wants)
        axes = [axis for axis, size in enumerate(port.shape) if not dims.is_symbolic(size) and size > 1]
        has_channels = wants and units.size and not is_probability
        self._groups = [x for axis in axes if has_channels for x in _groups(axis, units, wants)]

    def energies(self, got: Array, want: Array) -> Array:
        """Of one sample: a row with the mean square of each group's errors, and a row with that of JAX's values."""
        if not self._groups:
            return np.zeros((2, 0))
        with np.errstate(all="ignore"):
            both = [np.where(ordinary(want), x, 0) for x in (got - want, want)]
            means = {axis: [_mean_squares(x, axis) for x in both] for axis in {x.axis for x in self._groups}}
        return np.array([[each[x.channels].mean() for each in means[x.axis]] for x in self._groups]).T

    @property
    def least_size(self) -> float:
        return math.sqrt(min((group.energy for group in self._groups), default=math.inf))

    def ratios(self, energies: Sequence[Array]) -> list[float]:
        """Each group's SNR over some samples, against its size in those or its typical size, whichever is larger."""
        means = zip(self._groups, np.mean(energies, 0).T)
        return [decibels(math.sqrt(max(signal, x.energy)), math.sqrt(noise)) for x, (noise, signal) in means]

    def worst(self, energies: Sequence[Array], min_snr: float, scale: float | None) -> ChannelLoss | None:
        """The widest group that misses its limit, or else the nearest to it. An integer output has a `scale`."""
        found = []
        for group, snr in zip(self._groups, self.ratios(energies)):
            is_too_fine = group.is_small and decibels(math.sqrt(group.energy), (scale or 0) / math.sqrt(12)) < min_snr
            least = min_snr if group.stands_apart or is_too_fine else min_snr - _ALLOWANCE
            found.append((-len(group.channels) * (snr < least), snr - least, group, snr, least, is_too_fine))
        if not found:
            return None
        *_, group, snr, least, is_too_fine = min(found, key=lambda x: x[:2])
        channels = _ranges(group.channels)
        return ChannelLoss(axis=group.axis, channels=channels, snr=snr, min_snr=least, below_scale=is_too_fine)


def _rows(x: Array, axis: int) -> Array:
    return np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


def _mean_squares(x: Array, axis: int) -> Array:
    others = tuple(each for each in range(x.ndim) if each != axis)
    return np.asarray(np.square(x).mean(others, np.float64))


def _groups(axis: int, units: Array, wants: Sequence[Array]) -> Iterator[_Group]:
    squares, filled, count = np.zeros(units.shape[axis]), np.zeros(units.shape[axis]), 0
    lows, highs = squares + np.inf, squares - np.inf
    for want in wants:
        rows = _rows(np.where(ordinary(want), want, 0), axis)
        squares, filled = squares + np.square(rows).sum(0, np.float64), filled + np.count_nonzero(rows, 0)
        lows, highs, count = np.minimum(lows, rows.min(0)), np.maximum(highs, rows.max(0)), count + len(rows)
    energy = squares / count
    varies = highs - lows > _DEAD * math.sqrt(energy.max())

    # Channels that share a unit count as one. A channel that is seldom other than zero shows too little of its size.
    rows = _rows(units, axis)
    is_shared = (rows > 0).all(0)
    keys = np.where(is_shared, rows.mean(0), -1.0 - np.arange(len(energy)))
    judged = np.flatnonzero(varies & (is_shared | (filled >= min(count / 2, 4 * _FEWEST_VALUES))))
    _, unit_of = np.unique(keys[judged], return_inverse=True)
    unit_energy = np.bincount(unit_of, energy[judged]) / np.bincount(unit_of)
    if len(unit_energy) < 2:
        return

    def group(chosen: Array, stands_apart: bool) -> _Group:
        channels = judged[np.isin(unit_of, chosen)]
        own = float(energy[channels].mean())
        return _Group(axis, channels, own, stands_apart, own * _LEAST_GAP**2 < float(energy.mean()))

    # The fewer values there are, the smaller a channel may be by chance.
    may_be_rows = len(wants) < _FEWEST_SAMPLES and axis < units.ndim - 1
    gap, order = max(_WIDE_GAP if may_be_rows else _LEAST_GAP, 10 ** (4 / count)), np.argsort(unit_energy)
    *smaller, _ = np.split(order, 1 + np.flatnonzero(np.diff(np.log(unit_energy[order])) > 2 * math.log(gap)))
    yield from (group(chosen, True) for chosen in smaller)
    if len(order) <= _MOST_SINGLES and count >= _FEWEST_VALUES and not may_be_rows:
        yield from (group(unit, False) for unit in order)


def _ranges(channels: Array) -> str:
    """Such as `2, 4 to 7`, and cut short after a few."""
    runs = np.split(channels, 1 + np.flatnonzero(np.diff(channels) > 1))
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:4] + ["..."] * (len(texts) > 4))
