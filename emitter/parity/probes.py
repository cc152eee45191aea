"""Probes: variations of an ordinary sample that test a program's edge cases."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.uses import Use, uses_of
from jax2tflite.emitter.ir import Array, dims, dtypes
from jax2tflite.emitter.parity import generation
from jax2tflite.emitter.parity.samples import Sample, as_port, format_sizes
from jax2tflite.emitter.parity.thresholds import tests_for_nan, thresholds_of

_MOST_APART, _LARGEST_TRIED = 4, 64
_MISSING = "a missing value"
_FEW_INTEGERS, _REDRAWS = 64, 6
_OCTAVES, _GOLDEN_RATIO = range(-20, 14), (1 + math.sqrt(5)) / 2


@dataclasses.dataclass(frozen=True)
class _Input:
    x: Array
    """The input's value in the ordinary sample."""
    port: Port
    use: Use
    thresholds: Sequence[float]
    random: np.random.Generator
    is_weight: bool
    """Weights keep their values, unless the function takes nothing else."""

    @property
    def is_float(self) -> bool:
        return self.x.dtype.kind in "fc"

    @property
    def is_mask(self) -> bool:
        return self.x.dtype == bool or self.port.role == "mask"


Vary = Callable[[_Input], Array | None]
Variation = tuple[str, Vary, float]
"""A probe's name, what it does to each input, and the scale of its floats."""


def of_values(entry: Entry, ordinary: Sample, keeps_nan: bool) -> Iterator[Sample]:
    """Distinct probes, the most informative first, since a large model gets only the first few."""
    return _varied(entry, ordinary, partial(_variations, keeps_nan=keeps_nan))


def of_finer_values(entry: Entry, ordinary: Sample, keeps_nan: bool) -> Iterator[Sample]:
    """Additional probes, for a program that is cheap to run."""
    return _varied(entry, ordinary, partial(_finer_variations, keeps_nan=keeps_nan))


def of_missing_data(entry: Entry, ordinary: Sample) -> Iterator[Sample]:
    """Scattered NaNs, if the program tests for them. It is the one probe that a quantized model gets."""

    def vary(each: _Input) -> Array | None:
        return _non_finite([np.nan] * (1 + each.x.size // 16), each)

    return _varied(entry, ordinary, lambda _: [(_MISSING, vary, 1)]) if tests_for_nan(entry.program) else iter(())


def _varied(
    entry: Entry, ordinary: Sample, variations: Callable[[Mapping[str, _Input]], Iterable[Variation]]
) -> Iterator[Sample]:
    random, uses = np.random.default_rng(0), uses_of(entry.program, ordinary.sizes)
    thresholds = thresholds_of(entry.program)
    ports = [port for port in entry.inputs if ordinary.inputs[port.name].size]
    weights = {x for x in ports if x.role == "weight" or (x.role == "state" and uses[x.name].fan_in)}
    has_data = any(port not in weights and uses[port.name].limit is None for port in ports)
    inputs = {
        x.name: _Input(ordinary.inputs[x.name], x, uses[x.name], thresholds[x.name], random, has_data and x in weights)
        for x in ports
    }
    made = [ordinary.inputs]
    for name, vary, scale in variations(inputs):
        changed = {key: as_port(x, each.port) for key, each in inputs.items() if (x := vary(each)) is not None}
        whole = {**ordinary.inputs, **changed}
        is_fit = name.startswith((*_NON_FINITE, _MISSING)) or all(np.isfinite(x).all() for x in changed.values())
        if is_fit and not any(all(np.array_equal(whole[key], other[key]) for key in inputs) for other in made):
            made.append(whole)
            yield Sample(name, "probe", whole, ordinary.sizes, scale=scale)


def _variations(inputs: Mapping[str, _Input], keeps_nan: bool) -> Iterator[Variation]:
    def magnitudes(*scales: float) -> Iterator[Variation]:
        return ((f"magnitudes of {scale:g}", partial(_scaled, scale), scale) for scale in scales)

    yield "a zero row", _zero_row, 1
    yield from [("NaN and infinity", _NON_FINITE["NaN and infinity"], 1)] if keeps_nan else []
    yield "the program's constants", partial(_thresholds, 0), 1
    yield "indices out of range", _out_of_range, 1
    yield "a fully masked row", _masked_row, 1
    yield from magnitudes(1e-4)
    yield "zeros", _zeros, 1
    yield from magnitudes(100)
    yield "ties", _ties, 1
    yield from magnitudes(1e-6, 1e4, 1e-2, 10)
    yield "large negative values", _negative, 300
    yield "negative indices", _from_the_end, 1
    yield "large integers", _large_integers, 1
    yield "indices far out of range", _far_out_of_range, 1
    yield "values just above the program's constants", partial(_thresholds, 1), 1
    yield "values just below the program's constants", partial(_thresholds, -1), 1
    for name in inputs if len(inputs) <= _MOST_APART else ():
        yield f"a zero row in {name}", _only(name, _zero_row), 1
    for step in (0, 1, -1):  # one at a time, as a NaN that one of them makes may hide what the others do
        for name, each in inputs.items():
            for number in each.thresholds if len(each.thresholds) > 1 else ():
                where = ["", "values just above ", "values just below "][step]
                yield f"{where}{number:.9g} in {name}", _only(name, partial(_near, [number], step)), 1
    for number in range(1, _REDRAWS + 1):
        yield f"other integers, draw {number}", partial(_other_integers, number), 1


def _finer_variations(inputs: Mapping[str, _Input], keeps_nan: bool) -> Iterator[Variation]:
    """One NaN may hide what the other numbers do. A formula that switches between ranges may be wrong in one."""
    floats = [name for name, each in inputs.items() if each.is_float]
    for kind, vary in _NON_FINITE.items() if keeps_nan else ():
        yield from [(kind, vary, 1)] if kind != "NaN and infinity" else []
        yield from ((f"{kind} in {name}", _only(name, vary), 1) for name in floats if 1 < len(floats) <= _MOST_APART)
    for least in (2.0**power for power in _OCTAVES):
        yield f"magnitudes from {least:.2g} to {2 * least:.2g}", partial(_in_octave, least), least * math.sqrt(2)


def _only(name: str, vary: Vary) -> Vary:
    return lambda each: vary(each) if each.port.name == name else None


def _zeros(each: _Input) -> Array:
    return np.zeros_like(each.x)


def _zero_row(each: _Input) -> Array:
    """Zeroes the last row, as padding does."""
    result = each.x.copy()
    result[(-1,) * max(result.ndim - 1, min(result.ndim, 1))] = 0
    return result if result.ndim or each.is_float else each.x


def _masked_row(each: _Input) -> Array | None:
    """A length of 0 masks a row too."""
    if each.use.is_length or (each.is_mask and not each.is_float):
        return _zero_row(each) if each.x.ndim else _zeros(each)
    return None


def _scaled(scale: float, each: _Input) -> Array | None:
    if not each.is_float or each.is_weight or each.is_mask:
        return None
    sizes = np.abs(each.x[np.isfinite(each.x) & (each.x != 0)])
    return each.x * np.float64(scale / sizes.mean(dtype=np.float64)) if sizes.size else None


def _in_octave(least: float, each: _Input) -> Array | None:
    """Keeps the signs. Magnitudes spread evenly over the octave, and differ by at most 10% between inputs."""
    if not each.is_float or each.is_weight or each.is_mask:
        return None
    spread = (0.7 + np.arange(each.x.size).reshape(each.x.shape) * _GOLDEN_RATIO) % 1
    return np.asarray(np.sign(each.x) * least * 2**spread * each.random.uniform(0.95, 1.05, each.x.shape))


def _negative(each: _Input) -> Array | None:
    large = _scaled(200, each)
    return None if large is None or each.use.positive else -abs(large) - 100


def _large_integers(each: _Input) -> Array | None:
    if each.is_float or each.is_mask or each.use.limit is not None or each.use.controls_loop:
        return None
    least, greatest = dtypes.limits(each.port.leaf.dtype)
    drawn = np.asarray(each.random.integers(least, greatest, each.x.shape, each.x.dtype, endpoint=True))
    return _sprinkled(drawn, np.array([least, greatest], drawn.dtype)[: drawn.size // 2])


def _other_integers(number: int, each: _Input) -> Array | None:
    """Redraws small integer inputs with both signs, since one draw of a few integers covers few cases."""
    if each.is_float or each.is_mask or each.x.size > _FEW_INTEGERS:
        return None
    least, greatest = dtypes.limits(each.port.leaf.dtype)
    reach = 2**number if each.use.limit is None else each.use.limit + number
    low, high = max(least, -reach), min(greatest, reach)
    return np.asarray(each.random.integers(low, high, each.x.shape, each.x.dtype, endpoint=True))


def _ties(each: _Input) -> Array | None:
    """Few distinct values, including halves, which are ties for rounding."""
    if each.is_mask or each.is_weight:
        return None
    return np.asarray(each.random.choice([-1.5, -0.5, 0.5, 1, 2.5], each.x.shape) if each.is_float else each.x % 2)


def _thresholds(step: int, each: _Input) -> Array | None:
    return None if each.is_weight else _near(each.thresholds, step, each)


def _near(numbers: Sequence[float], step: int, each: _Input) -> Array | None:
    """These numbers, or their neighbours in the input's type, in up to half of its places."""
    if not numbers or each.x.dtype == bool:
        return None
    dtype = each.port.leaf.dtype
    with np.errstate(all="ignore"):
        if not each.is_float:
            least, greatest = dtypes.limits(dtype)
            values = np.array([min(max(round(n) + step, least), greatest) for n in numbers], each.x.dtype)
        else:
            values = np.array(numbers).astype(dtypes.part(dtype) if dtype.kind == "c" else dtype)
            beside = np.nextafter(values, np.array(step * 1e38).astype(values.dtype)) if step else values
            values = np.where(values == 0, step * 1e-6, beside.astype(np.float64))  # kernels flush denormals
    result = each.x.copy()
    count = min(result.size, max(len(values), min(result.size // 2, 8 * len(values))))
    result.flat[each.random.choice(result.size, count, replace=False)] = np.resize(values, count)
    return result


def _out_of_range(each: _Input) -> Array | None:
    if (limit := each.use.limit) is None or each.x.dtype.kind not in "iu":
        return None
    least, greatest = dtypes.limits(each.port.leaf.dtype)
    return _sprinkled(each.x, np.array([min(max(n, least), greatest) for n in (limit, -1, -limit - 1)], each.x.dtype))


def _from_the_end(each: _Input) -> Array | None:
    return None if each.use.limit is None or each.x.dtype.kind != "i" else -1 - each.x


def _far_out_of_range(each: _Input) -> Array | None:
    if each.use.limit is None or each.x.dtype.kind not in "iu" or each.use.controls_loop:
        return None
    return _sprinkled(each.x, np.array(dtypes.limits(each.port.leaf.dtype)[::-1], each.x.dtype))


def _non_finite(values: Sequence[float], each: _Input) -> Array | None:
    is_free = each.x.dtype.kind == "f" and not each.is_weight and not each.use.controls_loop
    return _sprinkled(each.x, np.array(values)) if is_free else None


_NON_FINITE = {
    "NaN and infinity": partial(_non_finite, [np.nan, np.inf, -np.inf]),
    "infinity": partial(_non_finite, [np.inf]),
    "minus infinity": partial(_non_finite, [-np.inf]),
}


def _sprinkled(x: Array, values: Array) -> Array:
    result = x.copy()
    result.flat[np.linspace(0, x.size - 1, min(x.size, len(values))).astype(int)] = values[: x.size]
    return result


def of_sizes(entry: Entry, ordinary: Sequence[Sample]) -> Iterator[Sample]:
    """Boundary sizes: the largest at which each value is empty, the smallest allowed, and the smallest non-empty."""
    constraints, seen = entry.constraints, [sample.sizes for sample in ordinary]
    lengths = {size for x in entry.program.values for size in x.shape if dims.is_symbolic(size)}
    lengths = {size for size in lengths if set(dims.variables(size)) <= set(constraints.names)}

    def empty(sizes: Mapping[str, int]) -> frozenset[str]:
        return frozenset(str(size) for size in lengths if dims.evaluate(size, sizes) < 1)

    def smaller(start: Mapping[str, int], name: str) -> Iterator[Mapping[str, int]]:
        candidates = ({**start, name: size} for size in range(min(start[name], _LARGEST_TRIED), 0, -1))
        return (sizes for sizes in candidates if not constraints.violated(sizes))

    borders: dict[frozenset[str], Mapping[str, int]] = {}
    smallest = entry.example
    for name in constraints.names:
        for sizes in itertools.chain(smaller(entry.example, name), smaller(seen[0], name)):
            borders.setdefault(empty(sizes), sizes)
        smallest = [smallest, *smaller(smallest, name)][-1]
    borders.pop(frozenset(), None)
    for sizes in (*borders.values(), smallest, entry.example):
        if sizes not in seen:
            seen.append(sizes)
            name = f"an empty value at {format_sizes(sizes)}" if empty(sizes) else "smallest sizes"
            yield Sample(name, "probe", generation.draw(entry, sizes, 1).inputs, sizes)
