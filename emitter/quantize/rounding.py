"""Rounds weights to integers, so that a layer's results change least."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import ml_dtypes
import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.grids import exact_scales
from jax2tflite.emitter.passes.quantize.patterns import INT4_BLOCK, exact_int4_scales
from jax2tflite.emitter.passes.quantize.statistics import Moments
from jax2tflite.emitter.quantize.calibration import Progress
from jax2tflite.emitter.quantize.graph import Graph, Place, place_of, weights_of
from jax2tflite.emitter.tflite import Operator, elements, shape_of

_LIMITS = {4: (-8, 7), 8: (-127, 127)}
_SHRINKINGS = (1.0, 0.95, 0.9, 0.85, 0.8)
"""With so few levels, it may pay to clip a block's largest weights."""
_DAMPING = 0.02
_AT_ONCE = 32
_CHUNK = 1 << 16


@dataclasses.dataclass(frozen=True)
class Rounded:
    integers: Array
    """As int8, in the shape of the weights."""
    scales: Array
    """They broadcast against the integers. For int4 they are [rows, blocks]."""
    shift: Array | None = None
    """The bias correction: the mean that rounding takes from the layer's results."""
    noise: float = 0.0
    """For int4: the energy that rounding to nearest would add to the results, as a share of theirs."""

    @property
    def symmetric(self) -> Array:
        """For the kernels that multiply in int8, some of which overflow on -128. Only a user's own weights have it."""
        return np.maximum(self.integers, -127) if self.integers.min() < -127 else self.integers


class Rounder:
    """Rounds each buffer once, however many ops read it."""

    def __init__(self, graph: Graph, moments: Mapping[Place, list[Moments]], tell: Progress) -> None:
        self._graph, self._moments, self._tell = graph, moments, tell
        self._done: dict[Hashable, Rounded] = {}
        self.least_scales: dict[int, Array] = {}
        """For each buffer, a lower bound on each channel's scale."""

    def __call__(self, place: Place, bits: int) -> Rounded:
        op = self._graph.layers[place]
        weights, axes = weights_of(op), shared_axes(op)
        key, least = (weights.buffer, shape_of(weights), axes, bits), self.least_scales.get(weights.buffer)
        done = self._done.get(key)
        if not done or (least is not None and least.size == done.scales.size and any(done.scales.flat < 0.99 * least)):
            uses = [use for use in self._graph.uses[weights.buffer] if self._moments.get(place_of(use))]
            alike = (use for use in uses if shape_of(use.inputs[1]) == key[1] and shared_axes(use) == axes)
            moments = next((self._moments[place_of(use)] for use in alike), [])
            if self._graph.is_tied(weights):  # no error feedback: each entry of a table must stay near its own value
                moments = [dataclasses.replace(each, products=[]) for each in moments]
            self._tell(f"layer {list(self._graph.layers).index(place) + 1} of {len(self._graph.layers)}")
            data = elements(op.model, weights)
            if bits == 4:
                self._done[key] = _to_int4(np.ascontiguousarray(data).reshape(len(data), -1), moments)
            else:
                self._done[key] = _to_int8(data, axes, moments, least)
        return self._done[key]


def shared_axes(op: Operator) -> tuple[int, ...]:
    """The axes along which its weights share a scale. A table's row has one, as a dense layer's does."""
    rank = len(shape_of(weights_of(op)))
    if op.name == "GATHER":
        return (rank - 1 if op.options.axis < rank - 1 else 0,)
    if op.name == "BATCH_MATMUL":
        is_by_rows = op.options.adjY if weights_of(op) is op.inputs[1] else not op.options.adjX
        return tuple(axis for axis in range(rank) if axis != rank - 1 - is_by_rows)
    return tuple(axis for axis in range(rank) if axis != op.kernel.output_axis)


def _to_int8(data: Array, axes: tuple[int, ...], moments: Sequence[Moments], least: Array | None) -> Rounded:
    exact = exact_scales(data, axes)
    scales = np.maximum(data.max(axes, keepdims=True), -data.min(axes, keepdims=True)) / 127 if exact is None else exact
    scales = np.maximum(scales, 1e-12 if least is None or least.size != scales.size else least.reshape(scales.shape))
    scaled = data / (scales := np.maximum(scales, 1e-12).astype(np.float32))
    if exact is None and moments and all(each.products for each in moments):
        rows = scaled.reshape(len(data), -1)
        integers = _with_feedback(rows, None, moments, 8).reshape(data.shape)
    else:
        integers = np.clip(np.rint(scaled), -128, 127).astype(np.int8, order="C")
    if not moments:
        return Rounded(integers, scales)
    scaled -= integers
    scaled *= _mean(moments, "mean").reshape(data.shape[1:])
    return Rounded(integers, scales, (scaled.sum(axes, keepdims=True) * scales).ravel())


def _to_int4(data: Array, moments: Sequence[Moments]) -> Rounded:
    energy = _mean(moments, "energy") if moments else np.ones(data.shape[1], np.float32)
    importance = (energy / energy.mean() + _DAMPING).reshape(-1, INT4_BLOCK)
    blocks = data.reshape(len(data), -1, INT4_BLOCK)
    if (exact := exact_int4_scales(data)) is not None:
        return Rounded(np.rint(blocks / exact[..., None]).astype(np.int8).reshape(data.shape), _storable(exact))
    found = [
        _block_scales(part, importance) for part in np.array_split(blocks, min(-(-data.size // _CHUNK), len(data)))
    ]
    scales = np.concatenate([each for each, _ in found])
    noise = sum(error for _, error in found) / (np.einsum("nk,nk->k", data, data) @ importance.ravel() + 1e-30)
    each = np.repeat(scales, INT4_BLOCK, 1)
    if moments and all(x.products for x in moments):
        integers = _with_feedback(data, each, moments, 4)
    else:
        integers = np.clip(np.rint(data / each), *_LIMITS[4]).astype(np.int8)
    shift = (data - integers * each) @ _mean(moments, "mean") if moments else None
    return Rounded(integers, scales, shift, float(noise))


def _block_scales(blocks: Array, importance: Array) -> tuple[Array, float]:
    """The best of a few candidate scales for each block, and the total error with those."""
    low, high = _LIMITS[4]
    widest = np.maximum(blocks.max(-1) / high, blocks.min(-1) / low)
    tried = _storable(widest * np.array(_SHRINKINGS, np.float32)[:, None, None])
    errors = []
    for scales in tried:
        scaled = blocks / scales[..., None]
        scaled -= np.clip(np.rint(scaled), low, high)
        errors.append(np.einsum("nbk,bk->nb", np.square(scaled, out=scaled), importance) * scales**2)
    return np.take_along_axis(tried, np.argmin(errors, 0)[None], 0)[0], float(np.min(errors, 0).sum())


def _storable(scales: Array) -> Array:
    """The file has float16, and XNNPACK turns that into bfloat16."""
    return np.asarray(np.maximum(scales, 2**-24).astype(ml_dtypes.bfloat16).astype(np.float16), np.float32)


def _mean(moments: Sequence[Moments], name: str) -> Array:
    values, counts = zip(*((getattr(each, name), each.count) for each in moments))
    return np.asarray(np.average(values, 0, counts), np.float32)


def _with_feedback(weights: Array, scales: Array | None, moments: Sequence[Moments], bits: int) -> Array:
    """GPTQ: columns are rounded in order of decreasing energy, and later ones compensate for the errors so far.

    With `products = R @ R.T` and R upper triangular, the error of the results is that of `(weights - rounded) @ R`,
    whose column k depends on the columns up to k alone. Without `scales`, the weights are already divided by theirs.
    """
    integers, count = np.empty(weights.shape, np.int8), sum(each.count for each in moments)
    for parts in zip(*(each.blocks() for each in moments)):
        products = functools.reduce(np.add, (block for _, block in parts))
        order = np.argsort(-np.diag(products), kind="stable")
        columns, mixing = parts[0][0].start + order, _mixing(products[order][:, order], count)
        errors, units = weights.T[columns], None if scales is None else scales.T[columns]
        rounded = np.empty_like(errors)
        for start in range(0, len(columns), _AT_ONCE):
            end = min(start + _AT_ONCE, len(columns))
            wanted = errors[start:end] + mixing[start:end, :start] @ errors[:start]
            for k in range(start, end):
                column = wanted[k - start] + mixing[k, start:k] @ errors[start:k]
                np.rint(column if units is None else column / units[k], out=column).clip(*_LIMITS[bits], out=rounded[k])
                errors[k] -= rounded[k] if units is None else rounded[k] * units[k]
        integers[:, columns] = rounded.astype(np.int8).T
    return integers


def _mixing(products: Array, count: int) -> Array:
    """R.T, with each row divided by its diagonal. Products of few rows are trusted less."""
    diagonal, width = np.diag(products).astype(np.float64), len(products)
    damped = products[::-1, ::-1] / (diagonal.mean() or 1)
    damped[np.diag_indices(width)] *= 1 + 0.25 * width / count
    damped[np.diag_indices(width)] += _DAMPING
    upper = np.linalg.cholesky(damped)[::-1, ::-1]
    return np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
