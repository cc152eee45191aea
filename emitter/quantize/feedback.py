"""Rounding with error feedback (GPTQ): columns are rounded in turn, and later ones compensate for the errors so far.

With `products = R @ R.T` and R upper triangular, the error of a layer's results is that of `(weights - rounded) @ R`,
whose column k depends on the columns up to k alone. Columns with more energy go first.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.passes.quantize.patterns import INT4_BLOCK
from jax2tflite.emitter.passes.quantize.statistics import Moments

DAMPING = 0.03
_DISTRUST = 0.4
"""Further damping, for each time that the width exceeds the number of rows measured."""
_UNSEEN = 8
"""Further damping, by the variance between samples. A sample's rows share an offset, such as the subject of a picture.
A few samples show few of its directions, and its error adds up over the rows instead of averaging out."""
_TALL, _ALIGNED = 3, 0.6
"""Training aligns a layer's rows with the directions in which its data varied, and a layer with `_TALL` rows for each
column shows those well. In int4, this share of the unseen variance is assumed to lie along them."""
_AT_ONCE = INT4_BLOCK
_ROWS_IN_CACHE = 1024


class _Block(NamedTuple):
    columns: Array
    wanted: Array
    """[column, row]: the weights, plus what makes up for the errors of earlier blocks."""
    errors: Array
    """The weights, from which the caller must subtract what it rounds them to."""
    mixing: Array
    costs: Array
    """The energy that a unit of error in each column adds to the results."""


def to_integers(scaled: Array, moments: Sequence[Moments], most: int) -> Array:
    """From `-most` to `most`. The weights are already divided by their scales."""
    integers = np.empty(scaled.shape, np.int8)
    for block in _blocks(scaled, moments, 1):
        rounded, _ = _rounded(block.wanted, block.errors, block, np.ones(1, np.float32), (-most, most))
        integers[:, block.columns] = rounded.astype(np.int8).T
    return integers


def to_int4(weights: Array, moments: Sequence[Moments], candidates: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Also returns the scales. Each block is rounded with all its `candidates`, and keeps the one with least error."""
    integers, scales = np.empty(weights.shape, np.int8), np.empty_like(weights[:, ::INT4_BLOCK])
    aligned = _ALIGNED if len(weights) >= _TALL * weights.shape[1] else 0
    for block in _blocks(weights, moments, INT4_BLOCK, aligned):
        for start in range(0, len(weights), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            tried = candidates(wanted := block.wanted[:, rows]).ravel()
            spread = (np.tile(x, len(tried) // wanted.shape[1]) for x in (wanted, block.errors[:, rows]))
            rounded, cost = _rounded(next(spread), next(spread), block, tried, (-8, 7))
            best = cost.reshape(-1, wanted.shape[1]).argmin(0) * wanted.shape[1] + np.arange(wanted.shape[1])
            block.errors[:, rows] -= rounded[:, best] * tried[best]
            integers[rows, block.columns] = rounded[:, best].astype(np.int8).T
            scales[rows, block.columns[0] // INT4_BLOCK] = tried[best]
    return integers, scales


def _rounded(
    wanted: Array, errors: Array, block: _Block, scales: Array, limits: tuple[int, int]
) -> tuple[Array, Array]:
    """The integers, and each row's cost. Updates `wanted` and `errors`."""
    rounded = np.empty_like(wanted)
    for k, (column, integers) in enumerate(zip(wanted, rounded)):
        column += block.mixing[k, :k] @ errors[:k]
        np.rint(column / scales, out=integers).clip(*limits, out=integers)
        column -= (real := integers * scales)
        errors[k] -= real
    return rounded, block.costs @ np.square(wanted, out=wanted)


def _blocks(weights: Array, moments: Sequence[Moments], together: int, aligned: float = 0) -> Iterator[_Block]:
    """Runs of `together` neighbouring columns stay together."""
    count = sum(each.count for each in moments)
    unseen = sum(x.count * x.variance_between_samples * min(1, len(x.sums) / x.samples) for x in moments)
    for parts in zip(*(each.blocks() for each in moments)):
        products = functools.reduce(np.add, (block for _, block in parts))
        variances = _UNSEEN * np.asarray(unseen)[parts[0][0]]
        products[np.diag_indices(len(products))] += (1 - aligned) * variances
        if aligned:
            directions = (part := weights[:, parts[0][0]]).T @ part
            products += directions / (np.trace(directions) or 1) * np.float32(aligned * variances.sum())
        energies = np.diag(products).reshape(-1, together)
        runs = np.argsort(-energies.sum(1), kind="stable")
        order = (runs[:, None] * together + np.argsort(-energies[runs], kind="stable")).ravel()
        columns, (mixing, costs) = parts[0][0].start + order, _factored(products[order][:, order], count)
        errors = weights.T[columns]
        for start in range(0, len(columns), _AT_ONCE):
            now = slice(start, start + _AT_ONCE)
            wanted = errors[now] + mixing[now, :start] @ errors[:start]
            yield _Block(columns[now], wanted, errors[now], mixing[now, now], costs[now])


def _factored(products: Array, count: int) -> tuple[Array, Array]:
    """R.T with each row divided by its diagonal, and that diagonal squared."""
    diagonal, width = np.diag(products).astype(np.float64), len(products)
    damped = products[::-1, ::-1] / (diagonal.mean() or 1)
    damped[np.diag_indices(width)] *= 1 + _DISTRUST * width / count
    damped[np.diag_indices(width)] += DAMPING
    upper = np.linalg.cholesky(damped)[::-1, ::-1]
    return np.ascontiguousarray((upper / np.diag(upper)).T, np.float32), np.square(np.diag(upper), dtype=np.float32)
