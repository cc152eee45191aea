"""Judges a quantized model by SNR, top-1 agreement and KL divergence, since elementwise tolerances would fail."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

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

    @classmethod
    def of(cls, options: Options, outputs: Sequence[Port] = ()) -> Self:
        """With `auto`, the default SNR must neither override nor loosen a budget in `max_kl` or `min_top1`."""
        default = tie_snr = DEFAULT_SNR[options.quantize]
        if options.quantize == "auto" and (options.max_kl, options.min_top1) != (None, None):
            default = DEFAULT_SNR["int4_weights"]
        return cls(
            default if options.min_snr is None else options.min_snr,
            DEFAULT_TOP1 if options.min_top1 is None else options.min_top1,
            options.max_kl,
            [port.name for port in outputs if port.role == "logits" or len(outputs) == 1],
            tie_snr if options.min_snr is None and options.min_top1 is not None else None,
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
        if want.dtype.kind in "biu":
            result.top1 = float(np.mean(got == want))
        else:
            result.snr, result.min_snr = snr(got, want), self.min_snr
        if want.dtype.kind == "f" and want.ndim and want.shape[-1] > 1:
            result.top1 = self._top1(got, want)
            if result.name in self.logits:
                result.kl, result.max_kl = divergence(got, want), self.max_kl
        result.min_top1 = None if result.top1 is None else self.min_top1
        result.passed = not shortfall(result)
        return result

    def _top1(self, got: Array, want: Array) -> float:
        """Top-1 agreement along the last axis. If JAX's best two scores are tied, either counts.

        Scores are tied if they are closer than the allowed noise, or than both the actual noise and an int8 step.
        """
        chosen = np.take_along_axis(want, got.argmax(-1)[..., None], -1)[..., 0]
        ordinary = np.abs(want) < _MASK
        scores, tie = want[ordinary], 0.0
        if scores.size:
            allowed = _rms(scores - scores.mean()) * 10 ** (-(self.tie_snr or self.min_snr) / 20)
            tie = max(2 * allowed, min(4 * _rms(got[ordinary] - scores), float(np.abs(scores).max()) / 128))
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


def snr(got: Array, want: Array) -> float:
    """In dB, rounded down. Huge numbers such as a mask's would dominate, so they get a separate, relative SNR."""
    got, want = (np.asarray(x, np.result_type(x, np.float64)) for x in (got, want))
    ordinary = np.abs(want) < _MASK
    others = [np.clip(x[~ordinary].real, -HUGE, HUGE) for x in (got, want)]  # kernels clamp infinity
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(others[0] / others[1] - 1, nan=np.inf)[~(np.isnan(others[0]) & np.isnan(others[1]))]
        noises = np.array([_rms(got[ordinary] - want[ordinary]), _rms(errors)])
        ratios = np.where(noises == 0, np.inf, np.array([_rms(want[ordinary]), 1]) / noises)
        decibels = np.nan_to_num(20 * np.log10(ratios.min()), nan=-EXACT)
    return math.floor(10 * float(np.clip(decibels, -EXACT, EXACT))) / 10


def shortfall(result: Comparison) -> str:
    """A clause that names the threshold which an output misses, or an empty string."""
    if result.snr is not None and result.min_snr is not None and result.snr < result.min_snr:
        return f"has a signal-to-noise ratio of {result.snr:g} dB, and `min_snr` is {result.min_snr:g}"
    if result.top1 is not None and result.min_top1 is not None and result.top1 < result.min_top1:
        return f"agrees with JAX in {result.top1:.1%} of its top choices, and `min_top1` is {result.min_top1:g}"
    if result.kl is not None and result.max_kl is not None and result.kl > result.max_kl:
        return f"has a KL divergence of {result.kl:.3g} from JAX, and `max_kl` is {result.max_kl:g}"
    return ""


def _rms(x: Array) -> float:
    return math.sqrt(np.mean(np.abs(x) ** 2, dtype=np.float64)) if x.size else 0.0
