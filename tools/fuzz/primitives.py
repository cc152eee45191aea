"""JAX's primitives on NumPy arrays. XLA takes longer to compile a program than all else takes to test it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from tools.fuzz.programs import Array

ADDITIONS = {"add", "add_any", "sub"}
PRODUCTS = {"mul", "square", "integer_pow", "one_minus_square"}
FUNCTIONS = {"div", "sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic"}
FUNCTIONS |= {"erf", "erfc", "erf_inv", "atan", "atan2", "asin", "asinh", "sinh", "cosh", "sin", "cos"}
_EXACT = {"neg", "abs", "sign", "max", "min", "clamp", "rem", "floor", "ceil", "round", "is_finite", "reduce_precision"}
_EXACT |= {"shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count", "clz"}
_EXACT |= {"convert_element_type", "complex", "real", "imag", "conj"}
_ELEMENTWISE = ADDITIONS | PRODUCTS | FUNCTIONS | _EXACT


def apply(primitive: Primitive, operands: Sequence[Array], parameters: Mapping[str, Any]) -> Any:
    """Its result, or the list of them. The types may be wider than JAX's."""
    if primitive.name in _IN_NUMPY:
        return _IN_NUMPY[primitive.name](*operands, **parameters)
    if primitive.name not in _ELEMENTWISE:
        return primitive.bind(*operands, **parameters)
    # XLA's own arithmetic, on vectors of a few lengths, so that each is compiled once.
    like = np.broadcast(*operands)
    length = next((length for length in (256, 4096) if length >= like.size), like.size)
    vectors = [np.zeros(length, x.dtype) for x in operands]
    for vector, x in zip(vectors, operands):
        vector[: like.size].reshape(like.shape)[...] = x
    return np.asarray(_compiled(primitive, **parameters)(*vectors))[: like.size].reshape(like.shape)


@functools.cache
def _compiled(primitive: Primitive, **parameters: Any) -> Callable[..., Any]:
    return jax.jit(lambda *operands: primitive.bind(*operands, **parameters))


def _broadcast(x: Array, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(x: Array, y: Array, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip([*y_summed, *y_batch], [*x_summed, *x_batch]))
    x_axes, y_axes = list(range(x.ndim)), [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    kept = [*x_batch, *(axis for axis in x_axes + y_axes if axis not in shared.values())]
    return np.einsum(x, x_axes, y, y_axes, kept, dtype=preferred_element_type, casting="unsafe")


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    clamped = [min(max(int(start), 0), whole - size) for start, size, whole in zip(starts, sizes, x.shape)]
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes))


def _updated(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


def _padded(x: Array, filling: Array, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (low, high, interior) in enumerate(padding_config):
        rows, places = np.moveaxis(x, axis, 0), low + np.arange(x.shape[axis]) * (interior + 1)
        result = np.full((low + len(rows) + max(len(rows) - 1, 0) * interior + high, *rows.shape[1:]), filling)
        inside = (places >= 0) & (places < len(result))
        result[places[inside]] = rows[inside]
        x = np.moveaxis(result, 0, axis)
    return x


def _places(
    x: Array, indices: Array, shape: Sequence[int], numbers: Any, sizes: Sequence[int] | None = None
) -> tuple[tuple[Array, ...], Array]:
    """For each element of a gather or of a scatter's update, its clamped place in `x`, and whether it was inside."""
    window_axes, dropped, indexed, batched, index_batches = numbers
    grid, kept = np.indices(shape), [axis for axis in range(x.ndim) if axis not in (*dropped, *batched)]
    batch = [grid[axis] for axis in range(len(shape)) if axis not in window_axes]
    own = {axis: grid[source] for axis, source in zip(kept, window_axes)}
    own |= {axis: batch[source] for axis, source in zip(batched, index_batches)}
    lengths = dict(enumerate(sizes)) if sizes else {axis: shape[source] for axis, source in zip(kept, window_axes)}
    places, inside = [own.get(axis, np.zeros(shape, int)) for axis in range(x.ndim)], np.ones(shape, bool)
    for position, axis in enumerate(indexed):
        start = indices[(*batch, position)].astype(np.int64)
        clamped = np.clip(start, 0, x.shape[axis] - lengths.get(axis, 1))
        places[axis], inside = places[axis] + clamped, inside & (start == clamped)
    return tuple(places), inside


def _gather(x: Array, indices: Array, **parameters: Any) -> Array:
    shape = jax.lax.gather_p.abstract_eval(jax.typeof(x), jax.typeof(indices), **parameters)[0].shape
    if not x.size:
        return np.asarray(jax.lax.gather_p.bind(x, indices, **parameters))
    places, inside = _places(x, indices, shape, parameters["dimension_numbers"], parameters["slice_sizes"])
    is_filled = parameters["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    return np.where(inside, x[places], np.array(parameters["fill_value"], x.dtype)) if is_filled else x[places]


def _scatter(combine: Callable[..., object]) -> Callable[..., Array]:
    def scatter(x: Array, indices: Array, update: Array, dimension_numbers: Any, mode: Any, **_: Any) -> Array:
        places, inside = _places(x, indices, update.shape, dimension_numbers)
        written, result = (inside | (mode == jax.lax.GatherScatterMode.CLIP)) & (x.size > 0), x.copy()
        combine(result, tuple(each[written] for each in places), update[written])
        return result

    return scatter


def _fourier(x: Array, fft_type: Any, fft_lengths: Sequence[int]) -> Array:
    return getattr(np.fft, f"{fft_type.name.lower()}n")(x, fft_lengths, range(-len(fft_lengths), 0))


def _extreme(function: Any, sign: int) -> Callable[..., Array]:
    def reduced(x: Array, axes: Sequence[int], **_: Any) -> Array:
        limits = {"f": (-np.inf, np.inf), "b": (False, True)}.get(x.dtype.kind)
        least, most = limits or (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return function(x, tuple(axes), initial=least if sign > 0 else most)

    return reduced


def _reduction(function: Any) -> Callable[..., Array]:
    return lambda x, axes, **_: function(x, tuple(axes))


def _cumulative(function: Any) -> Callable[..., Array]:
    return lambda x, axis, reverse: np.flip(function(np.flip(x, axis), axis), axis) if reverse else function(x, axis)


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "broadcast_in_dim": _broadcast,
    "iota": lambda shape, dimension, **_: _broadcast(np.arange(shape[dimension]), shape, [dimension]),
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "tile": lambda x, reps: np.tile(x, reps),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: np.unstack(x, axis=axis),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "pad": _padded,
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _updated,
    "gather": _gather,
    "scatter": _scatter(operator.setitem),
    "scatter-add": _scatter(np.add.at),
    "scatter-mul": _scatter(np.multiply.at),
    "scatter-max": _scatter(np.maximum.at),
    "scatter-min": _scatter(np.minimum.at),
    "fft": _fourier,
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "dot_general": _dot,
    "reduce_sum": _reduction(np.sum),
    "reduce_prod": _reduction(np.prod),
    "reduce_and": _reduction(np.bitwise_and.reduce),
    "reduce_or": _reduction(np.bitwise_or.reduce),
    "reduce_max": _extreme(np.max, 1),
    "reduce_min": _extreme(np.min, -1),
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    "argmin": lambda x, axes, **_: x.argmin(*axes),
    "cumsum": _cumulative(np.cumsum),
    "cumprod": _cumulative(np.cumprod),
    "cummax": _cumulative(np.maximum.accumulate),
    "cummin": _cumulative(np.minimum.accumulate),
}
