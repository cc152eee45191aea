"""Judges a quantized model by SNR, top-1 agreement and KL divergence, since elementwise tolerances would fail."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jax2tflite.emitter.frontend.entry import Port
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.comparison import HUGE, compare
from jax2tflite.schemas import Comparison, Options

DEFAULT_SNR = {"float16": 40.0, "int8_weights": 20.0, "int16x8": 20.0, "int8": 15.0, "int4_weights": 10.0, "auto": 20.0}
DEFAULT_TOP1 = 0.9
EXACT = 200.0
"""The SNR in dB that is reported when there is no noise. Its negative is reported when there is no signal."""
_MASK = np.float32(1e8)


class Typical(NamedTuple):
    """How large an output usually is. An error is measured against this where a sample's own result is smaller."""

    size: float = 0
    """The root mean square of its values."""
    spread: float = 0
    """Their standard deviation."""

    @classmethod
    def of(cls, wants: Sequence[Array]) -> Self:
        """The median over JAX's results. Probabilities are often near zero, so they get a high quantile."""
        values = [kept for x in wants if (kept := x[ordinary(x)]).size]
        if not values:
            return cls()
        quantile = 0.95 if all(0 <= x.real.min() <= x.real.max() <= 1 for x in values) else 0.5
        return cls(*np.quantile([(_rms(x), _rms(x - x.mean())) for x in values], quantile, 0, method="lower").tolist())


@dataclasses.dataclass(frozen=True)
class Fidelity:
    """Floats must keep a signal-to-noise ratio and their top choices. Integers, such as labels, must mostly agree."""

    min_snr: float
    min_top1: float
    max_kl: float | None = None
    logits: Sequence[str] = ()
    """The outputs that have a KL divergence, if they are floats with a last axis."""
    tie_snr: float | None = None
    """The SNR that decides which scores count as tied, if it is not `min_snr`."""
    typical: Mapping[str, Typical] = dataclasses.field(default_factory=dict)
    states: Sequence[str] = ()
    """The outputs that are state, whose largest element is no choice."""

    @classmethod
    def of(cls, options: Options, outputs: Sequence[Port] = ()) -> Self:
        """With `auto`, the default SNR must neither override nor loosen a budget in another measure."""
        default = tie_snr = DEFAULT_SNR[options.quantize]
        if options.quantize == "auto" and {options.max_kl, options.min_top1, options.max_accuracy_drop} != {None}:
            default = DEFAULT_SNR["int4_weights"]
        return cls(
            default if options.min_snr is None else options.min_snr,
            DEFAULT_TOP1 if options.min_top1 is None else options.min_top1,
            options.max_kl,
            [port.name for port in outputs if port.role == "logits" or len(outputs) == 1],
            tie_snr if options.min_snr is None and options.min_top1 is not None else None,
            states=[port.name for port in outputs if port.role == "state"],
        )

    def __call__(self, name: str, got: Array, want: Array, *, finite_only: bool = False) -> Comparison:
        result = compare(name, got, want, 0, 0, finite_only)
        if result.mismatch or not result.elements:
            return result
        result.outside, result.passing_rtol = 0, None
        return self._scored(result, np.where(np.isfinite(want), got, want) if finite_only else got, want)

    def measured(self, name: str, got: Array, want: Array) -> Comparison:
        """Like a call, but skips the elementwise errors, which are slow to compute."""
        result = Comparison(name=name, passed=True, shape=list(want.shape), dtype=want.dtype.name)
        return self._scored(result, np.where(np.isfinite(want), got, want), want) if want.size else result

    def _scored(self, result: Comparison, got: Array, want: Array) -> Comparison:
        typical = self.typical.get(result.name, Typical())
        if want.dtype.kind in "biu":
            result.top1 = float(np.mean(got == want))
        else:
            result.snr, result.min_snr = snr(got, want, typical.size), self.min_snr
        if want.dtype.kind == "f" and want.ndim and want.shape[-1] > 1:
            result.top1 = None if result.name in self.states else self._top1(got, want, typical.spread)
            if result.name in self.logits:
                result.kl, result.max_kl = divergence(got, want), self.max_kl
        result.min_top1 = None if result.top1 is None else self.min_top1
        result.passed = not shortfall(result)
        return result

    def _top1(self, got: Array, want: Array, typical_spread: float) -> float:
        """Top-1 agreement along the last axis. If JAX's best two scores are tied, either counts.

        Scores are tied if they are closer than the allowed noise, or than both the actual noise and an int8 step.
        """
        chosen = np.take_along_axis(want, got.argmax(-1)[..., None], -1)[..., 0]
        kept = ordinary(want)
        scores, tie = want[kept], 0.0
        if scores.size:
            spread = max(2 * _rms(scores - scores.mean()), typical_spread)
            allowed = spread * 10 ** (-(self.tie_snr or self.min_snr) / 20)
            tie = max(allowed, min(4 * _rms(got[kept] - scores), float(np.abs(scores).max()) / 128))
        return float(np.mean(~(chosen < want.max(-1) - tie)))


@np.errstate(all="ignore")
def log_softmax(x: Array) -> Array:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def divergence(got: Array, want: Array) -> float:
    """KL(want, got) in nats, along the last axis, averaged. Rows that are probabilities already are taken as such."""
    is_shares = bool((want >= 0).all()) and np.allclose(want.sum(-1), 1, atol=1e-3)

    def logarithms(x: Array) -> Array:
        x = np.log(np.maximum(x, 1e-6), dtype=np.float64) if is_shares else np.clip(x.astype(np.float64), -HUGE, HUGE)
        return log_softmax(x)

    with np.errstate(all="ignore"):
        first, second = logarithms(want), logarithms(got)
        mean = (np.exp(first) * (first - second)).sum(-1)[~np.isnan(first).any(-1)].sum() / first[..., 0].size
    return max(0.0, float(f"{np.nan_to_num(mean, nan=HUGE, posinf=HUGE):.4g}"))


def ordinary(want: Array) -> Array:
    """The elements that are neither NaN nor as huge as a mask's."""
    return np.asarray(np.abs(want) < _MASK)


def snr(got: Array, want: Array, typical_size: float = 0) -> float:
    """In dB. Huge numbers such as a mask's would dominate, so they get a separate, relative SNR."""
    got, want = (np.asarray(x, np.result_type(x, np.float64)) for x in (got, want))
    kept = ordinary(want)
    others = [np.clip(x[~kept].real, -HUGE, HUGE) for x in (got, want)]  # kernels clamp infinity
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(others[0] / others[1] - 1, nan=np.inf)[~(np.isnan(others[0]) & np.isnan(others[1]))]
        signal, noise = max(_rms(want[kept]), typical_size), _rms(got[kept] - want[kept])
        return min(decibels(signal, noise), decibels(1, _rms(errors)))


@np.errstate(all="ignore")
def decibels(signal: float, noise: float) -> float:
    """The ratio of two amplitudes, rounded down."""
    ratio = np.nan_to_num(20 * np.log10(np.divide(signal, noise)), nan=-EXACT) if noise else EXACT
    return math.floor(10 * float(np.clip(ratio, -EXACT, EXACT))) / 10


def shortfall(result: Comparison) -> str:
    """A clause that names the threshold which an output misses, or an empty string."""
    if result.snr is not None and result.min_snr is not None and result.snr < result.min_snr:
        return f"has a signal-to-noise ratio of {result.snr:g} dB, and `min_snr` is {result.min_snr:g}"
    if (part := result.channels) and part.snr < part.min_snr:
        return (
            f"has a signal-to-noise ratio of {part.snr:g} dB in the channels {part.channels} of axis {part.axis}, "
            f"where `min_snr` asks for {part.min_snr:g}"
        )
    if (accuracy := result.accuracy) and accuracy.is_over_budget:
        return f"has {accuracy}, and `max_accuracy_drop` is {accuracy.max_drop:g}"
    if result.top1 is not None and result.min_top1 is not None and result.top1 < result.min_top1:
        return f"agrees with JAX in {result.top1:.1%} of its top choices, and `min_top1` is {result.min_top1:g}"
    if result.kl is not None and result.max_kl is not None and result.kl > result.max_kl:
        return f"has a KL divergence of {result.kl:.3g} from JAX, and `max_kl` is {result.max_kl:g}"
    return ""


def _rms(x: Array) -> float:
    return math.sqrt(np.mean(np.abs(x) ** 2, dtype=np.float64)) if x.size else 0.0
