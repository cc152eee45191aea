"""What calibration tells the passes about a model."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, Self

import numpy as np

from jax2tflite.emitter.ir import Array, Program, Value
from jax2tflite.emitter.passes.quantize.patterns import INT4_BLOCK
from jax2tflite.schemas import Precision

_WIDEST_BLOCK = 1536
_SIGNS = np.array([1, -1, 1, 1, -1, 1, -1, -1, 1, 1, 1, -1, -1, 1, -1, -1])
ROTATION = np.asarray(_SIGNS[:, None] * functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) / 4, np.float32)
"""A Hadamard matrix. The signs keep it from gathering the channels' common offset into one."""


@dataclasses.dataclass
class Moments:
    """First and second moments of the rows that a layer multiplies by its weights: patches, for a convolution."""

    count: int
    sums: Array
    squares: Array
    products: list[Array]
    """The blocks on the diagonal of `rows.T @ rows`. The rest would cost more than it gives."""
    samples: int = 0
    squared_means: Array | float = 0.0
    """As `squares`, if each row were the mean of its sample's rows."""
    fourth_powers: Array | float = 0.0
    factors: Array | float = 1.0
    """What smoothing divides the rows by. It is applied on reading, since layers share the other fields."""
    is_rotated: bool = False
    """Whether the rows are then multiplied by `ROTATION`, a run of columns at a time."""
    has_low_snr: bool = False
    """Whether the rows vary so little around their offset that the layer must not round them."""

    @classmethod
    def empty(cls, width: int, with_products: bool) -> Self:
        runs = np.arange(width).reshape(-1, 1 if width % INT4_BLOCK else INT4_BLOCK)
        parts = np.array_split(runs, -(-width // _WIDEST_BLOCK)) if with_products else []
        return cls(0, np.zeros(width), np.zeros(width), [np.zeros((x.size, x.size), np.float32) for x in parts])

    def add(self, rows: Array) -> None:
        """Outlier rows are scaled down: a transformer's few massive tokens would otherwise dominate the statistics."""
        energies = np.einsum("rk,rk->r", rows, rows)
        if not energies.max() < 1e16:
            return
        most = 4 * np.median(energies[energies > 0]) if energies.any() else 1
        rows = rows * np.sqrt(most / np.maximum(energies, most))[:, None]
        self.count += len(rows)
        self.samples += 1
        self.sums += (total := rows.sum(0))
        self.squared_means += np.square(total, dtype=np.float64) / len(rows)
        self.squares += (squares := np.square(rows)).sum(0)
        self.fourth_powers += np.einsum("rk,rk->k", squares, squares).astype(np.float64)
        for columns, block in zip(self._columns(), self.products):
            block += rows[:, columns].T @ rows[:, columns]

    def divided(self, by_channel: Array | float) -> "Moments":
        return dataclasses.replace(self, factors=np.resize(by_channel, len(self.sums)))

    def rotated(self) -> "Moments":
        return dataclasses.replace(self, is_rotated=True)

    @property
    def mean(self) -> Array:
        return self._turned(self.sums / self.count / self.factors)

    @property
    def energy(self) -> Array:
        """After a rotation, it is an estimate that takes the channels as uncorrelated."""
        return self._turned(self.squares / self.count / np.square(self.factors), np.square(ROTATION))

    @property
    def variance_between_samples(self) -> Array:
        variance = np.maximum(self.squared_means / self.count - np.square(self.sums / self.count), 0)
        return self._turned(variance / np.square(self.factors), np.square(ROTATION))

    @property
    def kurtosis(self) -> float:
        """The mean over the channels. It is 3 for normal data, and far more where a few elements are outliers."""
        is_used = self.squares > 0
        return float(np.mean(self.count * np.asarray(self.fourth_powers)[is_used] / self.squares[is_used] ** 2))

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        factors = np.broadcast_to(np.float32(self.factors), self.sums.shape)
        for columns, block in zip(self._columns(), self.products):
            yield columns, self._turned(self._turned(block / factors[columns] / factors[columns, None]).T)

    def _turned(self, rows: Array, matrix: Array = ROTATION) -> Array:
        return (rows.reshape(-1, len(matrix)) @ matrix).reshape(rows.shape) if self.is_rotated else rows

    def _columns(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(map(len, self.products), initial=0)))


class Statistics(NamedTuple):
    """Layers are identified by their weights, which are the same constants in any back end's model."""

    moments: dict[Value, list[Moments]]
    """Smoothing adds those for the weights that it makes."""
    on_raw_inputs: Set[Value]
    """Weights of the first layers, if a float op may come before those."""
    integer: Set[Value]
    """The ops that are to compute on integers."""
    dynamic: Mapping[Value, Precision] = {}
    """Weights that are to be rounded with error feedback, for layers that round their own input."""


Calibrate = Callable[[Sequence[Program]], Statistics]
"""Runs a model's programs on its samples."""


def column_energies(weights: Array) -> Array:
    """The sum of squares for each input channel."""
    rows = weights.reshape(-1, weights.shape[-1])
    return np.asarray(np.einsum("nk,nk->k", rows, rows), np.float64)
