"""Rounds weights to integers, so that a layer's results change least."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import ml_dtypes
import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.grids import exact_scales
from jax2tflite.emitter.ir.pages import release
from jax2tflite.emitter.passes.quantize.patterns import INT4_BLOCK, exact_int4_scales
from jax2tflite.emitter.passes.quantize.statistics import Moments, column_energies
from jax2tflite.emitter.quantize import feedback
from jax2tflite.emitter.quantize.calibration import Progress
from jax2tflite.emitter.quantize.graph import Graph, Place, place_of, weights_of
from jax2tflite.emitter.tflite import Operator, elements, shape_of

_SHRINKINGS = np.array([1.06, 1.0, 0.96, 0.92, 0.88, 0.84, 0.8], np.float32)
_ROW_SHRINKINGS = np.geomspace(1, 0.25, 16, dtype=np.float32)
_CHUNK = 1 << 16


@dataclasses.dataclass(frozen=True)
class Rounded:
    integers: Array
    """As int8, in the shape of the weights. A `Rounder` packs int4 two to a byte, the first in the low bits."""
    scales: Array
    """They broadcast against the integers. For int4 they are [rows, blocks], or [rows] if per channel."""
    shift: Array | None = None
    """The bias correction: the mean that rounding takes from the layer's results."""
    noise: float = 0.0
    """For int4: the energy of the error, as a share of that of the weights, with each column weighted by its data."""

    @property
    def symmetric(self) -> Array:
        """For the kernels that multiply in int8, some of which overflow on -128. Only a user's own weights have it."""
        return np.maximum(self.integers, -127) if self.integers.min() < -127 else self.integers


class Rounder:
    """Rounds each buffer once, however many ops read it. Unless `in_blocks`, int4 has a scale for each channel."""

    def __init__(self, graph: Graph, moments: Mapping[Place, list[Moments]], in_blocks: bool, tell: Progress) -> None:
        self._graph, self._moments, self._in_blocks, self._tell = graph, moments, in_blocks, tell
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
                matrix = np.ascontiguousarray(data).reshape(len(data), -1)
                self._done[key] = _packed(_to_int4(matrix, moments, self._in_blocks))
            else:
                self._done[key] = _to_int8(data, axes, moments, least)
            for mapped in (data, *(x for each in moments for x in each.products)):
                release(mapped)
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
        integers = feedback.to_integers(rows, moments, 127).reshape(data.shape)
    else:
        integers, step = np.empty(data.shape, np.int8), max(1, _CHUNK * len(data) // data.size)
        for at in range(0, len(data), step):  # a table may be a third of the model, so it gets no more copies
            integers[at : at + step] = np.clip(np.rint(scaled[at : at + step]), -128, 127)
    if not moments:
        return Rounded(integers, scales)
    scaled -= integers
    scaled *= _mean(moments, "mean").reshape(data.shape[1:])
    return Rounded(integers, scales, (scaled.sum(axes, keepdims=True) * scales).ravel())


def _to_int4(data: Array, moments: Sequence[Moments], in_blocks: bool = True) -> Rounded:
    blocks = data.reshape(len(data), -1, INT4_BLOCK)
    if (exact := exact_int4_scales(data)) is not None:
        return Rounded(np.rint(blocks / exact[..., None]).astype(np.int8).reshape(data.shape), _storable(exact))
    energy = _mean(moments, "energy") if moments else np.ones(data.shape[1], np.float32)
    importance = energy / energy.mean() + feedback.DAMPING
    has_feedback = bool(moments) and all(x.products for x in moments)
    if not in_blocks:
        # The builtin kernel for scales by channel overflows on -8.
        widest = np.maximum(np.abs(data).max(1) / 7, 1e-12)
        candidates = np.multiply.outer(_ROW_SHRINKINGS, widest)[..., None]
        scales = _best_scales(data[:, None], candidates, importance, -7)[:, 0]
        scaled = data / scales[:, None]
        integers = feedback.to_integers(scaled, moments, 7) if has_feedback else _nearest(scaled, -7).astype(np.int8)
    elif has_feedback:
        integers, scales = feedback.to_int4(data, moments, lambda block: _candidates(block, 0))
    else:
        scales = _best_scales(blocks, _candidates(blocks, -1), importance, -8)
        integers = _nearest(blocks / scales[..., None], -8).astype(np.int8).reshape(data.shape)
    errors = data - (integers.reshape(*scales.shape, -1) * scales[..., None]).reshape(data.shape)
    noise = column_energies(errors) @ importance / (column_energies(data) @ importance + 1e-30)
    return Rounded(integers, scales, errors @ _mean(moments, "mean") if moments else None, float(noise))


def _packed(rounded: Rounded) -> Rounded:
    nibbles = rounded.integers.view(np.uint8)
    return dataclasses.replace(rounded, integers=nibbles[:, ::2] & 15 | nibbles[:, 1::2] << 4)


def _nearest(scaled: Array, least: int) -> Array:
    return np.asarray(np.clip(np.rint(scaled), least, 7))


def _candidates(blocks: Array, axis: int) -> Array:
    """Scales for each block along an axis, stacked. With so few levels, it may pay to clip the largest weights."""
    widest = np.maximum(blocks.max(axis) / 7, blocks.min(axis) / -8)
    return _storable(np.multiply.outer(_SHRINKINGS, widest))


def _best_scales(blocks: Array, candidates: Array, importance: Array, least: int) -> Array:
    """For each block of [rows, blocks, weights], the candidate with the least error when it is rounded to nearest."""
    errors, step = np.empty_like(candidates), max(_CHUNK // importance.size, 1)
    for rows in (slice(start, start + step) for start in range(0, len(blocks), step)):
        for scales, error in zip(candidates[:, rows], errors[:, rows]):
            scaled = blocks[rows] / scales[..., None]
            scaled -= _nearest(scaled, least)
            energies = np.einsum("nbk,bk->nb", np.square(scaled, out=scaled), importance.reshape(blocks.shape[1:]))
            error[:] = energies * scales**2
    return np.take_along_axis(candidates, errors.argmin(0)[None], 0)[0]


def _storable(scales: Array) -> Array:
    """The file has float16, and XNNPACK turns that into bfloat16."""
    return np.asarray(np.maximum(scales, 2**-24).astype(ml_dtypes.bfloat16).astype(np.float16), np.float32)


def _mean(moments: Sequence[Moments], name: str) -> Array:
    values, counts = zip(*((getattr(each, name), each.count) for each in moments))
    return np.asarray(np.average(values, 0, counts), np.float32)
