"""Norms and GELU on integers. RSQRT and GELU have only int8 kernels on most targets, so an operand has 256 levels."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import F32, Analysis, Array, Program, Rules, Value, b, constant, ops, rule
from jax2tflite.emitter.ir.ops import Mean, Rsqrt, Square, Sub
from jax2tflite.emitter.ir.variances import clipped_difference
from jax2tflite.emitter.passes.legalize.decompositions import tanh_gelu
from jax2tflite.emitter.passes.quantize import hazards
from jax2tflite.schemas import Options

Observe = Callable[[Sequence[Program], Sequence[Value]], Mapping[Value, Array]]
"""Runs a model's programs on its samples, and returns the elements that some of their values had."""

_NARROW_SPREAD = 6
"""While the largest variance is within this multiple of the least, 256 levels keep a relative error of about 1%."""
_LARGEST_GELU = 8
_LEVELS = 64
"""The first of two RSQRTs has this fraction of the largest variance added, so that it is never near zero."""


def inverse_root(x: Value) -> Value:
    """rsqrt(x) for an x that may be zero. The result is then large but finite, so that it needs no guard."""
    return Rsqrt(x + 1e-30)


@rule
def centred_variance(node: ops.Relu | ops.Activated) -> Value | None:
    """E[x²] - E[x]² would cancel most of an integer's bits, and the norm needs x - E[x] anyway."""
    match clipped_difference(node):
        case Mean(Square(x), axes), Square(Mean(same, also) as mean) if same is x and also == axes:
            return Mean(Square(Sub(x, mean)), axes)


def fit_to_ranges(observe: Observe, programs: Sequence[Program], options: Options) -> list[Program]:
    """Replaces the int8 kernels whose operands range too widely in the samples."""
    values = [node for program in programs for node in program.values]
    unknown = hazards.unknown_ranges(values, {})
    operands = [x.x for x in values if isinstance(x, Rsqrt | ops.Gelu) and not x.free and x not in unknown]
    seen = observe(programs, operands) if operands else {}
    return [Rules(_refined, _wide_gelu, once=True)(program, seen=seen, options=options) for program in programs]


@rule
def _wide_gelu(node: ops.Gelu, *, original: ops.Gelu, seen: Mapping[Value, Array]) -> Value | None:
    """A trained transformer has outliers here. The decomposition can have 16 bits, and the kernel cannot."""
    is_wide = original.x in seen and seen[original.x].max() > _LARGEST_GELU
    return tanh_gelu(node.x, is_wide) if is_wide else None


@rule
def _refined(
    node: Rsqrt, *, original: Rsqrt, facts: Analysis, seen: Mapping[Value, Array], options: Options
) -> Value | None:
    """For any r > 0, rsqrt(v) = r * rsqrt(v * r²), and with r near rsqrt(v) the second operand has a narrow range.

    A step of Newton's method then removes the second one's rounding. The ops between the kernels compute in int16.
    """
    if (variances := seen.get(original.x)) is None or not 0 < variances.max() < np.inf:
        return None
    # A row of zeros, such as padding, has only the epsilon. Any factor normalizes it, so it need not have its own.
    variance, ordinary = node.x, variances[variances > 1.001 * max(facts(original.x).low, 0)]
    if 0 < ordinary.size < variances.size:
        variance = b.maximum(variance, max(ordinary.min() / 4, variances.min()))
    spread = ordinary.max() / ordinary.min() if ordinary.size else 1
    if spread <= _NARROW_SPREAD:
        return Rsqrt(variance) if options.quantize == "int8" else _improved(variance, Rsqrt(variance))
    rough = Rsqrt(variance + float(ordinary.max()) / _LEVELS)
    match variance:
        case ops.Add(Mean(ops.Mul(x, same), axes), epsilon) if x is same and spread > _LEVELS:
            scaled = x * rough  # beside the largest rows' squares, the others' would round to zero
            rest = Mean(scaled * scaled, axes) + rough * rough * epsilon
        case _:
            rest = variance * rough * rough
    return rough * _improved(rest, inverse_root(rest))


def _improved(x: Value, root: Value) -> Value:
    """One step of Newton's method. The ReLU is free, and shows that the result is not negative."""
    return root * ops.Activated(constant(1.5, F32), x * root * root * 0.5, Sub, ops.Relu)
