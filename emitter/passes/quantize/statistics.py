"""What calibration tells the passes about a model."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple, Self

import numpy as np

from jax2tflite.emitter.ir import Array, Program, Value

_WIDEST_BLOCK = 1536


@dataclasses.dataclass
class Moments:
    """First and second moments of the rows that a layer multiplies by its weights: patches, for a convolution."""

    count: int
    sums: Array
    squares: Array
    products: list[Array]
    """The blocks on the diagonal of `rows.T @ rows`. The rest would cost more than it gives."""
    factors: Array | float = 1.0
    """What smoothing divides the rows by. It is applied on reading, since layers share the other fields."""
    has_low_snr: bool = False
    """Whether the rows vary so little around their offset that the layer must not round them."""

    @classmethod
    def empty(cls, width: int, with_products: bool) -> Self:
        parts = np.array_split(np.arange(width), -(-width // _WIDEST_BLOCK)) if with_products else []
        return cls(0, np.zeros(width), np.zeros(width), [np.zeros((len(x), len(x)), np.float32) for x in parts])

    def add(self, rows: Array) -> None:
        """Outlier rows are scaled down: a transformer's few massive tokens would otherwise dominate the statistics."""
        energies = np.einsum("rk,rk->r", rows, rows)
        if not energies.max() < 1e24:
            return
        most = 4 * np.median(energies[energies > 0]) if energies.any() else 1
        rows = rows * np.sqrt(most / np.maximum(energies, most))[:, None]
        self.count += len(rows)
        self.sums += rows.sum(0)
        self.squares += np.einsum("rk,rk->k", rows, rows)
        for columns, block in zip(self._columns(), self.products):
            block += rows[:, columns].T @ rows[:, columns]

    def divided(self, by_channel: Array | float) -> "Moments":
        return dataclasses.replace(self, factors=np.resize(by_channel, len(self.sums)))

    @property
    def mean(self) -> Array:
        return self.sums / self.count / self.factors

    @property
    def energy(self) -> Array:
        return self.squares / self.count / np.square(self.factors)

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        factors = np.broadcast_to(np.float32(self.factors), self.sums.shape)
        for columns, block in zip(self._columns(), self.products):
            yield columns, block / factors[columns] / factors[columns, None]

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


Calibrate = Callable[[Sequence[Program]], Statistics]
"""Runs a model's programs on its samples."""


def column_energies(weights: Array) -> Array:
    """The sum of squares for each input channel."""
    rows = weights.reshape(-1, weights.shape[-1])
    return np.asarray(np.einsum("nk,nk->k", rows, rows), np.float64)
