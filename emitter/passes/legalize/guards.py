"""Guards around kernels that treat NaN, infinity, zero or the largest floats in their own way. See docs/numerics.md.

Each is added only where the analysis says that such a number can arise, and that the program could notice.

By default the rules trust LiteRT's CPU kernels: most of those keep NaN, and the guards around the rest are arithmetic,
which stays inside XNNPACK. For `numerics=strict` and for other targets, every guard is a comparison and a select.
"""

import numpy as np

from jax2tflite.emitter.ir import F32, I32, Analysis, Facts, Program, Rules, Value, b, constant, dims, ops, rule
from jax2tflite.emitter.ir.facts import LARGEST, TINY
from jax2tflite.emitter.ir.variances import averaged_terms
from jax2tflite.schemas import Options

_HUGE, _LARGEST_EXPONENT, _LARGEST_LOGIT = 2.0**125, 88, 2.0**84
"""Past these, XNNPACK's SQRT and LOG, its EXP, and its LOGISTIC go wrong."""

_Clamping = ops.Relu | ops.Relu6 | ops.Elu | ops.LeakyRelu | ops.HardSwish | ops.Gelu | ops.Tanh | ops.Logistic
_Rounding = ops.Sign | ops.Floor | ops.Ceil | ops.Round
_Extreme = ops.Max | ops.Min | ops.MaxPool | ops.SegmentMax | ops.SegmentMin


def add_guards(program: Program, options: Options) -> Program:
    # Neither an integer kernel nor one of TensorFlow's has XNNPACK's faults at the ends of the range.
    is_float = not options.is_calibrated and not options.is_plain_tensorflow
    return _GUARDS(program, is_float=is_float, trusts=not program.is_finite and not program.is_strict)


def _keeping_nan(x: Value, result: Value, by_select: bool = True) -> Value:
    """The arithmetic form relies on XNNPACK's clamp. Near a comparison a select costs little, and holds anywhere."""
    return b.where(b.is_nan(x), x, result) if by_select else result - b.minimum(ops.Relu(x), 0)


@rule
def either_nan(node: ops.Maximum | ops.Minimum, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    by_select = not trusts or facts.is_compared(original)
    if not facts.shows_nan(original) or (not by_select and node.y.is_constant and not node.y.rank):
        return None  # with a scalar, XNNPACK makes it a clamp
    result: Value = node
    for x in node.inputs:
        result = _keeping_nan(x, result, by_select) if facts(x).may_be_nan else result
    return result


@rule
def fused_activation(
    node: ops.Layer | ops.Activated, *, original: Value, facts: Analysis, trusts: bool
) -> Value | None:
    if trusts or not node.activation or not facts.shows_nan(original):
        return None
    plain = node.replace(activation=None) if isinstance(node, ops.Layer) else node.arithmetic(*node.inputs)
    return _keeping_nan(plain, node.activation(plain))


@rule
def one_operand(
    node: _Clamping | _Rounding | ops.Exp, *, original: Value, facts: Analysis, is_float: bool, trusts: bool
) -> Value | None:
    result: Value = node
    by_select = not trusts or facts.is_compared(original)
    loses_nan = not trusts or isinstance(node, ops.Exp) or (by_select and isinstance(node, ops.Sign))
    if is_float and isinstance(node, ops.Exp) and facts(node.x).high > _LARGEST_EXPONENT:
        result = ops.Square(b.exp(node.x * 0.5))
    if is_float and isinstance(node, ops.Logistic) and facts(node.x).magnitude > _LARGEST_LOGIT:
        result, loses_nan = ops.Logistic(b.clip(node.x, -128, 128)), by_select
    if is_float and isinstance(node, ops.Round) and facts(node.x).low < 0 and facts.shows_sign_of_zero(original):
        result = b.where(abs(node.x) <= 0.5, node.x * 0, node)  # the builtin kernel gives +0
    is_exposed = loses_nan and facts.shows_nan(original) and facts(node.x).may_be_nan
    return _keeping_nan(node.x, result, by_select) if is_exposed else result


@rule
def negated_zero(node: ops.Neg, *, original: Value, facts: Analysis, is_float: bool) -> Value | None:
    """XNNPACK's NEG of 0 is +0. The builtin MUL, for its part, clamps infinity."""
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
        return _keeping_nan(x, result, by_select=False) if known.may_be_nan else result
    if known.high == np.inf or (known.may_be_nan and shows_nan):
        result = b.where(x < np.inf, result, x)
    if known.low < 0 and shows_nan:
        result = b.where(x < 0, np.nan, result)
    if is_log and known.may_be_zero and facts.shows_infinity(original):
        result = b.where(b.equal(x, 0), constant(-np.inf, F32), result)
    return 1 / result if isinstance(node, ops.Rsqrt) else result


def _scaled_down(x: Value, known: Facts, is_log: bool) -> Value:
    """The logarithm or the root, by ops that XNNPACK takes."""
    if known.low >= 4 * TINY and not is_log:
        return b.sqrt(x * 0.25) * 2
    scale = ops.Activated(x, constant(2.0**-124, F32), ops.Mul, ops.Relu6) + 1  # 1 up to 2^100, and at most 7
    return b.log(x / scale) + b.log(scale) if is_log else b.sqrt(x / ops.Square(scale)) * scale


@rule
def whole_power(node: ops.Pow, *, original: Value, facts: Analysis) -> Value | None:
    """With one exponent, and that a whole number, POW multiplies as the builtin MUL does, which clamps infinity."""
    is_one_number = all(dims.is_symbolic(size) or size == 1 for size in node.y.shape)
    is_exposed = node.dtype == F32 and facts(original).may_be_infinite and facts.shows_infinity(original)
    if not is_exposed or not is_one_number or facts(node.y).high < 1.5 or (node.y.scalar or 0) % 1:
        return None
    is_clamped = b.equal(abs(node), LARGEST) & (node.y > 1)
    return b.where(is_clamped, b.where(node > 0, np.inf, -np.inf), node)


@rule
def undefined_angles(node: ops.Sin | ops.Cos, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    return b.where(abs(node.x) < np.inf, node, np.nan) if not trusts and facts.shows_nan(original) else None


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
        return _keeping_nan(total, node, by_select=facts.is_compared(original))
    if not (facts.shows_nan(original) or (facts(original).may_be_infinite and facts.shows_infinity(original))):
        return None
    # The same op, on each element's class, tells when the answer is not finite.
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
    return node * 0.5 - node.replace(x=-node.x) * 0.5  # -inf less -inf is NaN


@rule
def undefined_rows(node: ops.AlongRows, *, original: Value, facts: Analysis, trusts: bool) -> Value | None:
    """A softmax is NaN throughout a row that holds NaN or infinity, or only -inf."""
    if trusts or not facts.shows_nan(original):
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


_GUARDS = Rules(
    *(either_nan, fused_activation, one_operand, negated_zero, ends_of_the_range, whole_power, undefined_angles),
    *(extremes, undefined_windows, undefined_rows, first_nan, nan_as_an_integer),
    once=True,
)
