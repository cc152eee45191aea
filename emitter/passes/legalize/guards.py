"""Guards around kernels that mishandle NaN, infinity, zero or the largest floats. See docs/internals/guards.md.

A guard is added only where the analysis finds that such a number can arise, and that the error is observable.

By default the rules trust each op's `keeps_nan`, and their guards are arithmetic, which stays inside XNNPACK. For
`numerics=strict` and for other targets they trust only what holds on any runtime, and guard with selects.
"""

import numpy as np

from jax2tflite.emitter.ir import Analysis, Facts, KeepsNan, Program, Rules, Value, b, constant, dims, ops, rule
from jax2tflite.emitter.ir.dtypes import F32, I32
from jax2tflite.emitter.ir.facts import LARGEST, TINY
from jax2tflite.emitter.ir.variances import averaged_terms
from jax2tflite.schemas import Options

_HUGE, _LARGEST_EXPONENT, _LARGEST_LOGIT = 2.0**125, 88, 2.0**84
"""Past these, XNNPACK's SQRT and LOG, its EXP, and its LOGISTIC go wrong."""

_Extreme = ops.Max | ops.Min | ops.MaxPool | ops.SegmentMax | ops.SegmentMin


def add_guards(program: Program, options: Options) -> Program:
    # Integer kernels and TensorFlow's kernels do not have XNNPACK's errors at the ends of the float range.
    is_float = not options.is_calibrated and options.uses_tflite_kernels
    return _GUARDS(program, is_float=is_float, trusts=not program.is_finite and not program.is_strict)


def _needed(original: Value, facts: Analysis, trusts: bool) -> KeepsNan:
    """The `keeps_nan` with which this value's op needs no guard. A NaN that is compared must survive on any CPU."""
    if not facts.shows_nan(original):
        return KeepsNan.NEVER
    return KeepsNan.ALWAYS if not trusts else KeepsNan.ON_CPUS if facts.is_compared(original) else KeepsNan.IN_XNNPACK


def _keeping_nan(x: Value, result: Value, needed: KeepsNan) -> Value:
    """NaN where `x` is, and elsewhere `result`. XNNPACK makes one clamp of the minimum and the ReLU."""
    if needed is KeepsNan.IN_XNNPACK:
        return result - b.minimum(ops.Relu(x), 0)
    return b.where(b.is_nan(x), x, result)


@rule
def computed_filter(node: ops.Layer, *, original: Value, facts: Analysis, program: Program) -> Value | None:
    """XNNPACK takes only stored weights, and the builtin kernel clamps infinity to the largest float.

    The addend is under half an ulp unless the whole mantissa is ones, so it makes the largest float overflow again.
    """
    if program.is_finite or (node.weights.is_constant and node.bias.is_constant) or not facts(original).may_be_infinite:
        return None
    return node + node * (2.0**-25 + 2.0**-48)


@rule
def fused_activation(
    node: ops.Layer | ops.Activated, *, original: Value, facts: Analysis, trusts: bool
) -> Value | None:
    if not node.activation or node.activation.keeps_nan >= (needed := _needed(original, facts, trusts)):
        return None
    plain = node.replace(activation=None) if isinstance(node, ops.Layer) else node.arithmetic(*node.inputs)
    return _keeping_nan(plain, node.activation(plain), needed)


@rule
def elementwise(node: ops.Elementwise, *, original: Value, facts: Analysis, is_float: bool, trusts: bool) -> Value:
    """The guard for each elementwise op that has no rule of its own."""
    if node.dtype != F32 or isinstance(node, ops.Activated):
        return node
    result, keeps_nan = _in_range(node, original, facts) if is_float else node, node.keeps_nan
    match result:
        case ops.Maximum(_, ops.Constant(rank=0)) | ops.Minimum(_, ops.Constant(rank=0)):
            keeps_nan = KeepsNan.IN_XNNPACK  # it becomes a clamp
        case ops.Logistic() if result is not node:
            keeps_nan = KeepsNan.IN_XNNPACK  # the clip before it becomes a clamp too
    if keeps_nan is not KeepsNan.ALWAYS and keeps_nan < (needed := _needed(original, facts, trusts)):
        for x in node.inputs:
            result = _keeping_nan(x, result, needed) if facts(x).may_be_nan else result
    return result


def _in_range(node: Value, original: Value, facts: Analysis) -> Value:
    """The same function, rewritten so that the kernel's operand stays in the range where the kernel is right."""
    match node:
        case ops.Exp(x) if facts(x).high > _LARGEST_EXPONENT:
            return ops.Square(b.exp(x * 0.5))
        case ops.Logistic(x) if facts(x).magnitude > _LARGEST_LOGIT:
            return ops.Logistic(b.clip(x, -128, 128))
        case ops.Round(x) if facts(x).low < 0 and facts.shows_sign_of_zero(original):
            return b.where(abs(x) <= 0.5, x * 0, node)  # the builtin kernel gives +0
    return node


@rule
def negated_zero(node: ops.Neg, *, original: Value, facts: Analysis, is_float: bool) -> Value | None:
    """XNNPACK's NEG of 0 is +0. Multiplying by -1 gives -0, but the builtin MUL clamps infinity."""
    if not is_float or not facts.shows_sign_of_zero(original):
        return None
    keeps_infinity = facts(node.x).may_be_infinite and facts.shows_infinity(original)
    return b.where(b.equal(node.x, 0), node.x * -1, node) if keeps_infinity else node.x * -1


@rule
def ends_of_the_range(
    node: ops.Log | ops.Sqrt | ops.Rsqrt, *, original: Value, facts: Analysis, is_float: bool, trusts: bool
) -> Value:
    """XNNPACK's RSQRT of 0 is NaN, and its LOG of infinity or NaN is about 88."""
    x, known, is_log = node.x, facts(node.x), isinstance(node, ops.Log)
    is_huge = is_float and known.high > _HUGE and not (trusts and LARGEST / averaged_terms(x) <= _HUGE)
    is_exposed = is_huge or (known.may_be_zero and isinstance(node, ops.Rsqrt))
    shows_nan = facts.shows_nan(original)
    if not is_exposed and ((trusts and not is_log) or not (shows_nan or known.high == np.inf)):
        return node
    result = _scaled_down(x, known, is_log) if is_huge else b.log(x) if is_log else b.sqrt(x)
    if trusts and not is_log:
        return 1 / result if isinstance(node, ops.Rsqrt) else result
    if trusts and not facts.is_compared(original):
        if known.high == np.inf:
            return result + ops.Activated(x * 2.0**-126, constant(8, F32), ops.Sub, ops.Relu)  # 0, inf or NaN
        return _keeping_nan(x, result, KeepsNan.IN_XNNPACK) if known.may_be_nan else result
    if known.high == np.inf or (known.may_be_nan and shows_nan):
        result = b.where(x < np.inf, result, x)
    if known.low < 0 and shows_nan:
        result = b.where(x < 0, np.nan, result)
    if is_log and known.may_be_zero and facts.shows_infinity(original):
        result = b.where(b.equal(x, 0), constant(-np.inf, F32), result)
    return 1 / result if isinstance(node, ops.Rsqrt) else result


def _scaled_down(x: Value, known: Facts, is_log: bool) -> Value:
    """The logarithm or the square root of a huge `x`, by ops that XNNPACK delegates."""
    if known.low >= 4 * TINY and not is_log:
        return b.sqrt(x * 0.25) * 2
    scale = ops.Activated(x, constant(2.0**-124, F32), ops.Mul, ops.Relu6) + 1  # 1 up to 2^100, and at most 7
    return b.log(x / scale) + b.log(scale) if is_log else b.sqrt(x / ops.Square(scale)) * scale


@rule
def whole_power(node: ops.Pow, *, original: Value, facts: Analysis) -> Value | None:
    """With a single integer exponent, POW multiplies like the builtin MUL, which clamps infinity."""
    is_one_number = all(dims.is_symbolic(size) or size == 1 for size in node.y.shape)
    is_exposed = node.dtype == F32 and facts(original).may_be_infinite and facts.shows_infinity(original)
    if not is_exposed or not is_one_number or facts(node.y).high < 1.5 or (node.y.scalar or 0) % 1:
        return None
    is_clamped = b.equal(abs(node), LARGEST) & (node.y > 1)
    return b.where(is_clamped, b.where(node > 0, np.inf, -np.inf), node)


@rule
def undefined_angles(node: ops.Sin | ops.Cos, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    is_exposed = node.keeps_nan < _needed(original, facts, trusts)
    return b.where(abs(node.x) < np.inf, node, np.nan) if is_exposed else None


@rule
def extremes(node: _Extreme, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    """These kernels skip NaN. Outside XNNPACK they also turn infinity into the largest float."""
    if (x := node.x).dtype != F32:
        return None
    if trusts and not isinstance(node, ops.Segments):
        if not facts.shows_nan(original):
            return None
        if isinstance(node, ops.MaxPool):
            return node - _nan_in_windows(node, facts)
        total = ops.Sum(x if facts(x).low >= 0 else abs(x), node.axes)
        return _keeping_nan(total, node, _needed(original, facts, trusts))
    if not (facts.shows_nan(original) or (facts(original).may_be_infinite and facts.shows_infinity(original))):
        return None
    # Reducing each element's class (NaN, infinite or finite) by the same op shows when the result is not finite.
    nan_class = -2 if isinstance(node, ops.Min | ops.SegmentMin) else 2
    found = node.replace(x=b.where(b.is_nan(x), nan_class, b.where(abs(x) < np.inf, 0, b.where(x > 0, 1, -1))))
    special = b.where(b.equal(found, nan_class), np.nan, b.where(found > 0, np.inf, -np.inf))
    return b.where(b.equal(found, 0), node, special)


def _nan_in_windows(pool: ops.Pool, facts: Analysis) -> Value:
    """NaN for each window that holds one, and otherwise 0. Only such a window has an average of -inf or NaN."""
    is_bounded = facts(pool.x).low > -(2.0**64)
    averages = ops.AveragePool(pool.x if is_bounded else abs(pool.x), **pool.attributes)
    return b.minimum(constant(-(2.0**65), F32), averages) * -0.0


@rule
def undefined_windows(node: ops.AveragePool, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    """On x86, XNNPACK gives -inf for a window that holds NaN, or both infinities."""
    if not facts.shows_nan(original):
        return None
    if not trusts or facts.is_compared(original):
        above, below = (node.replace(x=b.cast(~test, F32)) > 0 for test in (node.x < np.inf, node.x > -np.inf))
        return b.where(above & below, np.nan, node)
    if facts(node.x).low >= 0:
        return node - b.minimum(node, 0)
    return node * 0.5 - node.replace(x=-node.x) * 0.5  # -inf minus -inf is NaN


@rule
def undefined_rows(node: ops.AlongRows, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    """A softmax is NaN throughout a row that holds NaN or infinity, or only -inf."""
    if node.keeps_nan >= _needed(original, facts, trusts):
        return None
    x, last = node.x, [node.rank - 1]
    is_defined = b.reduce(ops.AllTrue, x < np.inf, last, True) & b.reduce(ops.AnyTrue, x > -np.inf, last, True)
    return node + b.where(is_defined, 0, np.nan)


@rule
def first_nan(node: ops.Position, *, facts: Analysis) -> Value | None:
    if node.x.dtype != F32 or not facts(node.x).may_be_nan:
        return None
    is_nan = b.is_nan(node.x)
    return b.where(b.reduce(ops.AnyTrue, is_nan, [node.axis]), ops.Argmax(b.cast(is_nan, I32), node.axis), node)


@rule
def nan_as_an_integer(node: ops.Cast, *, facts: Analysis) -> Value | None:
    is_exposed = node.is_discrete and node.x.dtype == F32 and facts(node.x).may_be_nan
    return node.replace(x=b.where(b.is_nan(node.x), 0, node.x)) if is_exposed else None


RULES = (
    *(computed_filter, fused_activation, negated_zero, ends_of_the_range, whole_power, undefined_angles),
    *(extremes, undefined_windows, undefined_rows, first_nan, nan_as_an_integer, elementwise),
)
_GUARDS = Rules(*RULES, once=True)
