"""Stores a KV cache in int8, with a calibrated factor for each channel and a scale for each row of each head.

A row's scale is computed as the row is written, so no text can exceed the range. The factors only keep a few large
channels, which keys often have, from coarsening the others. They are taken over all positions, since a rotary embedding
moves a large channel into its partner only after thousands of tokens.

Before: cache = update(cache, row)
After: scale = max(abs(row / factors)) / 127, cache = update(cache, round(row / factors / scale)), and likewise `scales`
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax2tflite.emitter.ir import F32, Array, Program, Value, b, constant, dims, evaluate, ops, translate, walk
from jax2tflite.emitter.passes.quantize.statistics import Moments

SCALES = "cache_scales"
"""One array has those of all layers, since LiteRT-LM's time for a call grows with the square of their number."""
_INT8 = np.dtype(np.int8)
_STAND_INS = 64
_LEAST_WIDTH = 16
_LEAST_PEAK = 1e-30


class _Cache(NamedTuple):
    """Keys are stored as [1, heads, width, rows], which XNNPACK packs twice as fast as their transpose."""

    is_keys: bool
    factors: Array
    """[1, heads, 1, width]"""


class _Stored(NamedTuple):
    integers: Value
    scales: Value
    """[1, heads, 1, rows]"""
    cache: _Cache


def quantize_caches(
    programs: Sequence[Program], moments: Mapping[Value, Sequence[Moments]], positions: str, most_tokens: int
) -> list[Program]:
    """The first program reads one token, and the input named `positions` is its position.

    An array stays in float unless attention alone reads it, and calibrated layers give its rows.
    """
    caches, decode, roles = {}, programs[0], [dict(_roles(program)) for program in programs]
    for name, role in roles[0].items():
        alike = (each.get(name) in (role, set()) for each, program in zip(roles, programs) if name in program.inputs)
        if len(role) == 1 and all(alike):
            rows = _stand_ins(decode.outputs[name].inputs[1], moments, decode.inputs[positions], most_tokens)
            if rows is not None and np.all(typical := np.median(peaks := np.abs(rows).max(0), -1, keepdims=True)):
                caches[name] = _Cache(role == {"keys"}, np.maximum(peaks / typical, 1))
    return [_quantized(x, {name: each for name, each in caches.items() if name in x.inputs}) for x in programs]


def _roles(program: Program) -> Iterator[tuple[str, set[str]]]:
    """For each array that is written whole rows at a time: whether attention reads it as keys or as values."""
    counted = set(map(dims.variable, program.computed_sizes))
    for name, x in program.inputs.items():
        written = program.outputs.get(name)
        if not isinstance(written, ops.UpdateSlice) or program.users[x] != [written] or x.dtype != F32:
            continue
        if written.update.shape[1::2] != x.shape[1::2] or not dims.at_most(_LEAST_WIDTH, x.shape[3]):
            continue
        parts = program.users[written]
        if all(isinstance(part, ops.Slice) and part.shape[2] in counted for part in parts):
            views = [*parts, *(y for part in parts for y in program.users[part] if isinstance(y, ops.Reshape))]
            roles = {_role(y, view) for view in views for y in program.users[view] if y not in views}
            if None not in roles:
                yield name, {role for role in roles if role}


def _role(reader: Value, rows: Value) -> str | None:
    if isinstance(reader, ops.MatmulTransposed):
        return "keys"
    return "values" if isinstance(reader, ops.Matmul) and reader.y is rows else None


def _stand_ins(row: Value, moments: Mapping[Value, Sequence[Moments]], position: Value, most: int) -> Array | None:
    """Rows at random positions, from layer inputs that have the calibration text's means and variances."""
    random, given = np.random.default_rng(0), {}
    given[position] = random.integers(0, most, (_STAND_INS, 1), np.int32)
    steps = walk([row], lambda x: isinstance(x, ops.Dense) or x is position)
    if not all(x.is_constant or (x.is_evaluable and dims.is_static(x.shape)) for x in steps):
        return None
    for layer in dict.fromkeys(x for step in steps for x in step.inputs if isinstance(x, ops.Dense)):
        if layer.activation or not (measured := moments.get(layer.weights)):
            return None
        mean, energy = measured[0].mean, measured[0].energy
        inputs = random.normal(mean, np.sqrt(np.maximum(energy - mean**2, 0)), (_STAND_INS, *layer.x.shape))
        given[layer] = inputs.astype(F32) @ layer.weights.data.T + layer.bias.data
    rows = np.stack([evaluate([row], {x: each[i] for x, each in given.items()})[0] for i in range(_STAND_INS)])
    return rows if np.isfinite(rows).all() else None


def _quantized(program: Program, caches: Mapping[str, _Cache]) -> Program:
    if not caches:
        return program
    inputs, names = dict(program.inputs), {program.outputs[name]: name for name in caches}
    ends = list(itertools.accumulate((inputs[name].shape[1] for name in caches), initial=0))
    inputs[SCALES] = ops.Input((1, ends[-1], 1, next(iter(names)).shape[2]), F32)
    scales = {name: b.slice_axis(inputs[SCALES], 1, *span) for name, span in zip(caches, itertools.pairwise(ends))}
    stored: dict[Value, _Stored] = {}

    def visit(node: Value, operands: list[Value]) -> Value:
        new = node.on(operands)
        if name := names.get(node):
            assert isinstance(new, ops.UpdateSlice)
            stored[new] = _written(new, scales[name], caches[name])
            inputs[name] = stored[new].integers.inputs[0]
        elif isinstance(node, ops.MatrixProduct):
            x, y = operands
            if (source := _source(y)) in stored:
                return _product(x, y, *stored[source])
            if (source := _source(x)) in stored:
                return b.swap_last(_product(y, x, *stored[source]))
        return new

    program = translate(program, visit)
    written = {name: stored[program.outputs[name]] for name in caches}
    outputs = {**program.outputs, **{name: each.integers for name, each in written.items()}}
    outputs[SCALES] = b.concatenate([each.scales for each in written.values()], 1)
    return dataclasses.replace(program, inputs=inputs, outputs=outputs)


def _source(x: Value) -> Value:
    x = x.x if isinstance(x, ops.Reshape) else x
    return x.x if isinstance(x, ops.Slice) else x


def _written(write: ops.UpdateSlice, old_scales: Value, cache: _Cache) -> _Stored:
    """The integers are written to a new input."""
    rows, (_, heads, length, width) = write.update / constant(cache.factors, F32), write.shape
    scales = b.maximum(b.reduce(ops.Max, abs(rows), [3], keepdims=True), _LEAST_PEAK) / 127
    rows, first = rows / scales, b.unstack(write.start, 0)[2]
    shape, start = write.shape, [0, 0, first, 0]
    if cache.is_keys:
        rows, shape, start = b.swap_last(rows), (1, heads, width, length), [0, 0, 0, first]
    integers = b.update_slice(ops.Input(shape, _INT8), b.cast(b.round_even(rows), _INT8), start)
    return _Stored(integers, b.update_slice(old_scales, b.swap_last(scales), [0, 0, 0, first]), cache)


def _product(x: Value, rows: Value, integers: Value, scales: Value, cache: _Cache) -> Value:
    """Of the queries or the attention weights `x`, and some `rows` of the cache."""
    *batch, count, width = rows.shape

    def like_rows(part: Value) -> Value:
        return b.reshape(part, (*batch, *part.shape[2:]))

    y = b.cast(b.slice_axis(integers, 3 if cache.is_keys else 2, 0, count), F32)
    scales, factors = b.slice_axis(scales, 3, 0, count), like_rows(constant(cache.factors, F32))
    if dims.at_most(x.shape[-3] // batch[-1] * x.shape[-2], width):  # the scores are smaller than the rows
        y, scales = like_rows(y), like_rows(scales)
        return b.matmul(x * factors, y) * scales if cache.is_keys else b.matmul(x * scales, y) * factors
    if cache.is_keys:
        return b.matmul(x * factors, like_rows(y * scales))
    return b.matmul(x, like_rows(y * b.swap_last(scales))) * factors
