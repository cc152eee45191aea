"""Recognizes float weights that lie on a quantization grid, as dequantized ones do: small integers times a scale."""

import numpy as np

from jax2tflite.emitter.ir.ops import Constant
from jax2tflite.emitter.ir.value import Array, Value


def exact_scales(data: Array, axes: tuple[int, ...]) -> Array | None:
    """The largest scales, each shared along `axes`, that make all of `data` integers up to 128. None if none do."""
    rows = np.moveaxis(data, axes, range(-len(axes), 0))
    kept = rows.shape[: data.ndim - len(axes)]
    first = rows[(0,) * len(kept)].reshape(1, -1)
    if first.size < 4 or not np.isfinite(largest := np.abs(first).max()):
        return None
    if largest and not _are_integers(first[:, :64] / largest * np.arange(1, 129)[:, None]).any():
        return None  # the usual case, decided without reading the other rows
    scales = _row_scales(rows.reshape(-1, first.size))
    return None if scales is None else np.expand_dims(scales.reshape(kept), axes)


def _are_integers(rows: Array) -> Array:
    return np.asarray(np.abs(rows - np.rint(rows)).max(1) < 1e-4)


def _row_scales(rows: Array) -> Array | None:
    largest = np.abs(rows).max(1)
    if not np.isfinite(largest).all():
        return None
    scales = np.where(largest == 0, np.float32(1e-12), 0)
    for count in range(1, 129):
        (left,) = np.nonzero(scales == 0)
        for columns in (slice(16), slice(None)):
            left = left[_are_integers(rows[left, columns] / (largest[left, None] / count))]
        scales[left] = largest[left] / count
    return scales if scales.all() else None


def is_from_integers(x: object) -> bool:
    """Whether `x` is a lazily folded constant whose largest source is integers, as dequantized weights are."""
    level = {x} if isinstance(x, Constant) else set()
    while level and not any(each.is_discrete and not isinstance(each.source, Value) for each in level):
        operands = [each.source.inputs for each in level if isinstance(each.source, Value)]
        largest = (y for ys in operands for y in ys if y.size == max(other.size for other in ys))
        level = {y for y in largest if isinstance(y, Constant)}
    return bool(level)
