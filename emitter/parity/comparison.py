"""Judges one output of the model against JAX's."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Protocol, Self

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, DType, Value, dtypes
from jax2tflite.emitter.ir.ops import Cast, Constant, Input, Movement
from jax2tflite.schemas import Comparison, Element, Options

HUGE = 1e30
"""A number this large is a mask's sentinel, which must not widen the tolerance of other elements."""

FLOAT32_TOLERANCE = 1e-3
_HALVES, _SMALLER = {dtypes.F16: 1e-2, dtypes.BF16: 4e-2}, 0.15
_DENORMAL = 1e-37  # some runtimes flush denormals to zero


class Judge(Protocol):
    def __call__(self, name: str, got: Array, want: Array, *, finite_only: bool = False) -> Comparison:
        """With `finite_only`, elements that are NaN or infinite in JAX are left out."""


@dataclasses.dataclass(frozen=True)
class Closeness:
    """The judge of a float model: every element must be within a tolerance."""

    defaults: Mapping[str, float]
    options: Options

    @classmethod
    def of(cls, entry: Entry, options: Options) -> Self:
        """An output's default tolerance is that of the narrowest type that it is computed in."""
        widths: dict[Value, float] = {}
        for node in entry.program.values:
            only_holds = isinstance(node, Input | Constant | Movement) or (
                isinstance(node, Cast) and isinstance(node.x, Input)
            )
            own = FLOAT32_TOLERANCE if only_holds else _tolerance(node.dtype)
            widths[node] = max([own, *(widths[x] for x in node.inputs)])
        outputs = entry.program.outputs
        return cls({x.name: max(widths[outputs[x.name]], _tolerance(x.leaf.dtype)) for x in entry.outputs}, options)

    def __call__(self, name: str, got: Array, want: Array, *, finite_only: bool = False) -> Comparison:
        rtol = self.defaults[name] if self.options.rtol is None else self.options.rtol
        return compare(name, got, want, rtol, self.options.atol, finite_only)


def compare(name: str, got: Array, want: Array, rtol: float, atol: float | None, finite_only: bool) -> Comparison:
    """Without `atol`, it is rtol * `typical_size`. Integers must be exact, unless an `atol` is given."""
    result = Comparison(name=name, passed=False, shape=list(got.shape), dtype=got.dtype.name)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        result.mismatch = f"is {got.dtype}{list(got.shape)}, and JAX gives {want.dtype}{list(want.shape)}"
        return result
    is_exact = want.dtype.kind in "biu"
    compared = np.isfinite(want) if finite_only and not is_exact else np.broadcast_to(True, want.shape)
    result.elements, result.passed = int(np.count_nonzero(compared)), True
    if not result.elements:
        return result

    result.cosine = _cosine(got, want)  # first, so that its arrays are freed before the others are made
    # Much of a large output, such as a cache, is often bit-identical.
    places = np.flatnonzero((got != want) & compared)
    places = places if places.size else compared.argmax(keepdims=True).ravel()
    have, wanted = got.ravel()[places], want.ravel()[places]
    error, size, mean = errors(have, wanted), _sizes(wanted), typical_size(want)
    result.rtol = 0 if is_exact else rtol
    result.atol = result.rtol * mean if atol is None else atol
    excess = error / (result.atol + result.rtol * size + _DENORMAL)
    result.outside = int((excess > 1).sum())
    result.passed = not result.outside
    result.max_abs_error = _rounded_up(error.max())
    result.max_rel_error = _rounded_up((error[size > 0] / size[size > 0]).max(initial=0))
    result.passing_rtol = None if is_exact else _rounded_up(_least_rtol(error, size, mean))
    at = np.unravel_index(places[excess.argmax()], want.shape)
    result.worst = Element(index=[int(i) for i in at], got=str(got[at]), want=str(want[at]))
    return result


def typical_size(want: Array) -> float:
    """The mean of |want|, without masks and without zeros, which are exact: the unwritten rows of a cache, say."""
    size = np.abs(want if want.dtype in (dtypes.F32, dtypes.C64) else _widened(want))
    ordinary = size[(size > 0) & (size < HUGE)]
    return float(ordinary.mean(dtype=np.float64)) if ordinary.size else 0.0


def allowed(want: Array, output: Comparison) -> Array:
    """How far each element may be off, under the tolerance of that comparison."""
    return np.asarray(output.atol + output.rtol * _sizes(want) + _DENORMAL)


def outside(got: Array, want: Array, output: Comparison, finite_only: bool) -> Array:
    """The elements that are outside that comparison's tolerance."""
    return np.asarray((errors(got, want) > allowed(want, output)) & (np.isfinite(want) | (not finite_only)))


def distance(got: Array, want: Array) -> float:
    """The least `rtol` that would pass, at most 1. Huge numbers of one sign are alike, since kernels clamp them."""
    got, want = (x.astype(dtypes.in_model(x.dtype), copy=False) for x in (got, want))
    if want.dtype.kind in "biu":
        return float((got != want).any())
    if want.dtype.kind == "f":
        got, want = (np.clip(x.astype(np.float64), -HUGE, HUGE) for x in (got, want))
    size = _sizes(want)
    return min(1.0, _least_rtol(errors(got, want), size, typical_size(want)))


def _tolerance(dtype: DType) -> float:
    return _HALVES.get(dtype, _SMALLER) if dtypes.is_narrow_float(dtype) else FLOAT32_TOLERANCE


def _widened(x: Array) -> Array:
    return np.asarray(x, np.result_type(x, np.float64))


def errors(got: Array, want: Array) -> Array:
    """Absolute errors. An error is infinite where the two differ and either is NaN or infinite."""
    with np.errstate(all="ignore"):
        error = np.abs(_widened(got) - _widened(want))
    if want.dtype.kind in "biu":
        return np.maximum(error, got != want)  # float64 cannot tell all 64-bit integers apart
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(error), np.inf, error))


def _sizes(want: Array) -> Array:
    return np.where(np.isfinite(want), np.abs(_widened(want)), 0)


def _least_rtol(error: Array, size: Array, mean: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.max(error / (size + mean), initial=0, where=error > _DENORMAL))


def _cosine(got: Array, want: Array) -> float | None:
    held = (got != 0) | (want != 0)
    x, y = _widened(got[held]), _widened(want[held])
    if not (ordinary := (np.abs(x) < HUGE) & (np.abs(y) < HUGE)).all():
        x, y = x[ordinary], y[ordinary]
    norms = float(np.linalg.norm(x) * np.linalg.norm(y))
    return round(float(np.vdot(x, y).real) / norms, 9) if norms else None


def _rounded_up(number: float) -> float | None:
    """Rounds up to three digits, so that the number passes when it is given as a tolerance."""
    if not math.isfinite(number):
        return None
    nearest = float(f"{number:.2e}")
    return nearest if nearest >= number else float(f"{nearest + 10 ** (math.floor(math.log10(number)) - 2):.2e}")
