"""The parity check's judge of a quantized model, which no tolerance on single elements would let pass."""

import dataclasses
import math
from typing import Self

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.comparison import HUGE, compare
from jax2tflite.schemas import Comparison, Options

DEFAULT_SNR = {"float16": 40.0, "int8_weights": 20.0, "int16x8": 20.0, "int8": 15.0, "int4_weights": 10.0}
DEFAULT_TOP1 = 0.9
EXACT = 200.0
"""The ratio in dB that is reported where there is no noise. Its negative is for where there is no signal."""
_MASK = 1e8


@dataclasses.dataclass(frozen=True)
class Fidelity:
    """Floats must keep a signal-to-noise ratio and their top choices. Integers, such as labels, must mostly agree."""

    min_snr: float
    min_top1: float

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(
            DEFAULT_SNR[options.quantize] if options.min_snr is None else options.min_snr,
            DEFAULT_TOP1 if options.min_top1 is None else options.min_top1,
        )

    def __call__(self, name: str, got: Array, want: Array, *, finite_only: bool = False) -> Comparison:
        result = compare(name, got, want, 0, 0, finite_only)
        if result.mismatch or not result.elements:
            return result
        result.outside, result.passing_rtol = 0, None
        if want.dtype.kind in "biu":
            result.top1 = float(np.mean(got == want))
        else:
            got = np.where(np.isfinite(want), got, want) if finite_only else got
            result.snr, result.min_snr = snr(got, want), self.min_snr
            result.top1 = self._top1(got, want)
        result.min_top1 = None if result.top1 is None else self.min_top1
        result.passed = not shortfall(result)
        return result

    def _top1(self, got: Array, want: Array) -> float | None:
        """Along the last axis. Where JAX's best two are closer than the noise that is allowed, either counts."""
        if want.dtype.kind != "f" or not want.ndim or want.shape[-1] < 2:
            return None
        chosen = np.take_along_axis(want, got.argmax(-1)[..., None], -1)[..., 0]
        ordinary = np.abs(want) < _MASK
        allowed = _rms(want[ordinary] - want[ordinary].mean()) * 10 ** (-self.min_snr / 20) if ordinary.any() else 0
        return float(np.mean(~(chosen < want.max(-1) - 2 * allowed)))


def snr(got: Array, want: Array) -> float:
    """In dB, rounded down. Huge numbers, such as a mask's, would drown the rest, so each is held to the ratio apart."""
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
    """A clause on what an output falls short in, or an empty string."""
    if result.snr is not None and result.min_snr is not None and result.snr < result.min_snr:
        return f"has a signal-to-noise ratio of {result.snr:g} dB, and `min_snr` is {result.min_snr:g}"
    if result.top1 is not None and result.min_top1 is not None and result.top1 < result.min_top1:
        return f"agrees with JAX in {result.top1:.1%} of its top choices, and `min_top1` is {result.min_top1:g}"
    return ""


def _rms(x: Array) -> float:
    return math.sqrt(np.mean(np.abs(x) ** 2, dtype=np.float64)) if x.size else 0.0
