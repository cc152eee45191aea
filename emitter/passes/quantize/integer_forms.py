"""Rewrites the ops that have no integer kernel as ops that have one.

Each result equals the original in float too, up to rounding, so the quantizer may still leave any of them in float.
The exception is the exact GELU, whose tanh approximation is within 5e-4 of it.
"""

from collections.abc import Callable, Container

import numpy as np

from jax2tflite.emitter.ir import F32, Analysis, Program, Rules, Value, b, constant, dims, evaluate, fusion, ops, rule
from jax2tflite.emitter.ir.ops import Add, Cast, Div, Maximum, Mul, Select, Sqrt
from jax2tflite.emitter.passes.fuse import layers
from jax2tflite.emitter.passes.fuse.sharing import can_change
from jax2tflite.emitter.passes.legalize.decompositions import tanh_gelu
from jax2tflite.emitter.passes.quantize import hazards, masks, norms
from jax2tflite.emitter.passes.quantize.norms import inverse_root
from jax2tflite.emitter.passes.quantize.patterns import SMALL_INTEGERS, is_on_a_grid, kind_of, with_activation

Computes = Callable[[str], bool]
"""Whether the target has a builtin in the model's integer type."""


def decompose(computes: Computes, program: Program) -> Program:
    unsafe = hazards.before_a_logarithm(program.values) | hazards.unknown_ranges(program.values, {})
    program = Rules(_quotient, _root, once=True)(masks.simplify_masks(program), unsafe=unsafe)
    program = Rules(_gelu, _hard_swish, _sum, _log_softmax, once=True)(program, computes=computes)
    return Rules(_square, _mean_in_steps)(Rules(norms.centred_variance)(program))


@rule
def _constant_divisor(node: Div | ops.Activated) -> Value | None:
    if kind_of(node) is not Div or node.dtype != F32 or not node.y.is_constant:
        return None
    with np.errstate(all="ignore"):
        inverse = 1 / node.y.data
    return with_activation(node.x * constant(inverse), node) if np.isfinite(inverse).all() else None


@rule
def _negation(node: ops.Neg) -> Value | None:
    return node.x * -1 if node.dtype == F32 else None


@rule
def _parametric_relu(node: Select) -> Value | None:
    """where(x < 0, slope * x, x), however its comparison is written."""
    match node:
        case Select(ops.Less(x, zero) | ops.LessEqual(x, zero), Mul(scaled, slope), kept) | Select(
            ops.Less(zero, x) | ops.LessEqual(zero, x), kept, Mul(scaled, slope)
        ) if zero.scalar == 0 and x is scaled is kept and x.dtype == F32 and slope.is_constant:
            return b.maximum(x, x * slope) if slope.data.max() <= 1 else ops.Relu(x) + b.minimum(x, 0) * slope


@rule
def _clamp(node: Select) -> Value | None:
    """where(x < low, low, x) and where(x > high, high, x), also of a value that is clamped at its other end."""
    match node:
        case Select(ops.Less(low, high) | ops.LessEqual(low, high), limit, kept) if node.dtype == F32:
            x, clamp = (high, b.minimum) if low is limit else (low, b.maximum)
            if limit.scalar is None or limit not in (low, high):
                return None
            other = kept.y.scalar if isinstance(kept, Maximum | ops.Minimum) and kept.x is x else None
            is_apart = other is not None and (isinstance(kept, Maximum) == (low is limit) == (other < limit.scalar))
            return clamp(kept, limit) if kept is x or is_apart else None


@rule
def _zero_state(node: Mul | ops.Dense, *, facts: Analysis) -> Value | None:
    """The first step of an unrolled recurrence."""
    if isinstance(node, Mul):
        is_zero = node.dtype == F32 and node.y.scalar == 0 and not facts(node.x).may_be_nan
        return b.full(node.shape, 0, F32) if is_zero else None
    if not node.x.is_fixed or not node.is_small or not (node.weights.is_constant and node.bias.is_constant):
        return None
    (state,) = evaluate([node.x], {})
    return with_activation(constant(state @ node.weights.data.T + node.bias.data), node)


@rule
def _constant_fill(node: ops.Broadcast) -> Value | None:
    """Such as an initial state that is concatenated with later ones."""
    is_stored = node.dtype == F32 and node.x.is_constant and node.is_small
    return constant(np.broadcast_to(node.x.data, node.shape)) if is_stored else None


@fusion
def _bias_of_a_sum(node: Add) -> Value | None:
    """A recurrent cell adds its bias to the sum of two layers."""
    match node:
        case Add(Add(other, ops.Layer() as layer), ops.Constant() as shift):
            return (biased := layers.bias.function(Add(layer, shift))) and other + biased


@fusion
def _gate_after_mean(node: ops.Mean) -> Value | None:
    """A gate that is the same for all pixels, as in squeeze and excitation, multiplies only their mean."""
    match node.x:
        case Mul(x, gate) if x.shape == node.x.shape and gate.rank and all(gate.shape[i] == 1 for i in node.axes):
            return node.replace(x=x) * gate


def _is_from_bytes(x: Value) -> bool:
    """Whether it is an input of integers, such as pixels, at most shifted."""
    x = x.x if isinstance(x, Add | ops.Sub) and x.y.is_constant else x
    return isinstance(x, Cast) and isinstance(x.x, ops.Input) and x.x.dtype.name in SMALL_INTEGERS


@fusion
def _offset_before_scale(node: Add | ops.Sub | Mul) -> Value | None:
    """Gathers an image's normalization into (x + offset) * scale."""
    match node.x:
        case Mul(x, scale) if _is_from_bytes(x) and scale.is_constant and node.y.is_constant and scale.data.all():
            return x * (scale * node.y) if isinstance(node, Mul) else node.on([x, node.y / scale]) * scale
        case Add(x, first) | ops.Sub(x, first) if _is_from_bytes(node.x) and node.y.is_constant:
            signs = [-1 if isinstance(each, ops.Sub) else 1 for each in (node.x, node)]
            return None if isinstance(node, Mul) else x + (first * signs[0] + node.y * signs[1])


@fusion
def _scale_into_weights(node: ops.Conv | ops.Dense, *, program: Program) -> Value | None:
    match node.x:
        case Mul(x, scale) if _is_from_bytes(x) and x.shape == node.x.shape and x.shape[-1] == node.weights.shape[-1]:
            factors = layers.per_channel(scale, x.shape[-1])
            if factors is not None and can_change(node.weights, program) and not is_on_a_grid(node):
                return node.replace(x=x, weights=node.weights * constant(factors))


NO_SLOWER = Rules(
    _constant_divisor,
    _negation,
    _parametric_relu,
    _clamp,
    _zero_state,
    _constant_fill,
    _bias_of_a_sum,
    _gate_after_mean,
    _offset_before_scale,
    _scale_into_weights,
)
"""The forms that also suit a model with float ops."""


@rule
def _quotient(node: Div | ops.Activated, *, original: Value, facts: Analysis, unsafe: Container[Value]) -> Value | None:
    """For a divisor that is never negative, such as a vector's length or a count.

    A division by zero becomes finite, so the program must not test for it.
    """
    if kind_of(node) is not Div or node.dtype != F32 or node.y.is_constant:
        return None
    divisor = facts(original.inputs[1])
    if original in unsafe or divisor.low < 0 or (divisor.may_be_zero and facts.is_compared(original)):
        return None
    match node.y:
        case Mul(square, ops.Rsqrt() as root) if root is inverse_root(square):
            return with_activation(node.x * root, node)
        case Maximum(Mul(square, ops.Rsqrt() as root), least) if (
            root is inverse_root(square) and (least.scalar or 0) > 1e-15
        ):
            return with_activation(node.x * ops.Rsqrt(b.maximum(square, least.scalar**2)), node)
    factor = inverse_root(node.y) if divisor.may_be_zero else ops.Rsqrt(node.y)
    return with_activation(node.x * (factor * factor), node)


@rule
def _root(node: Sqrt, *, original: Value, unsafe: Container[Value]) -> Value | None:
    return None if original in unsafe else node.x * inverse_root(node.x)


@rule
def _gelu(node: ops.Gelu, *, computes: Computes) -> Value | None:
    return None if computes("GELU") else tanh_gelu(node.x)


@rule
def _hard_swish(node: ops.HardSwish, *, computes: Computes) -> Value | None:
    """The usual x * relu6(x + 3) / 6 is one that the TFLite converter would fuse again."""
    if computes("HARD_SWISH"):
        return None
    return node.x * (b.minimum(ops.Activated(node.x, constant(3, F32), Add, ops.Relu), 6) * (1 / 6))


@rule
def _sum(node: ops.Sum, *, computes: Computes) -> Value | None:
    """SUM has no dependable int16 kernel, which a sum of squares may need."""
    count = dims.product(node.x.shape[axis] for axis in node.axes)
    may_be_wide = isinstance(node.x, ops.Square) or not computes("SUM")
    is_plain = node.dtype == F32 and not dims.is_symbolic(count)
    return ops.Mean(node.x, node.axes) * count if may_be_wide and is_plain else None


@rule
def _log_softmax(node: ops.LogSoftmax, *, computes: Computes) -> Value:
    """The integer kernel clips its result at -16, so it gives only each row's largest value, which is above that."""
    last = (node.rank - 1,)
    shifted = node.x - ops.Max(node.x, last)
    if computes("EXP") and computes("LOG"):
        return shifted - b.log(ops.Sum(b.exp(shifted), last))
    return shifted + ops.Max(ops.LogSoftmax(shifted), last)


@rule
def without_nan_fill(node: Select, *, facts: Analysis) -> Value | None:
    """`jnp.take` fills in NaN for a bad index. No integer output could show it, so the nearest row stands in."""
    is_filled = node.dtype == F32 and np.isnan(node.no.scalar or 0) and node.yes.shape == node.shape
    return node.yes if is_filled and not facts.is_compared(facts.originals.get(node, node)) else None


@rule
def _square(node: ops.Square) -> Value:
    return node.x * node.x


@rule
def _mean_in_steps(node: ops.Mean) -> Value | None:
    """So that an int16 kernel's accumulator holds each sum."""
    sizes = [node.x.shape[axis] for axis in node.axes]
    if len(sizes) < 2 or not dims.is_static(sizes) or dims.product(sizes) < hazards.most_terms("int16"):
        return None
    return ops.Mean(ops.Mean(node.x, node.axes[-1:]), node.axes[:-1])
