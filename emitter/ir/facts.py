"""The abstract domain for floats, and each op's transfer function. `analysis` applies them to a program."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jax2tflite.emitter.ir import dims, dtypes, ops, ranges, variances
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.value import Array, Value

INF, LARGEST, TINY = math.inf, float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
LARGEST_PRODUCT = 1e15
"""Where overflow is assumed not to occur, this is the assumed bound on any layer or matrix product."""
_MOST_TERMS, _PIECE = 2**31, 1 << 16


class Facts(NamedTuple):
    """Each element is between `low` and `high`, which may be infinite, or else it is NaN."""

    low: float
    high: float
    may_be_nan: bool = False
    skips_zero: bool = False

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high and not self.skips_zero

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def may_be_infinite(self) -> bool:
        return self.magnitude == INF

    @property
    def is_finite(self) -> bool:
        return not self.may_be_nan and not self.may_be_infinite


ANYTHING, FINITE = Facts(-INF, INF, True), Facts(-LARGEST, LARGEST)
Known = Callable[[Value], Facts]


def hull(*all_facts: Facts) -> Facts:
    lows, highs, nans, _ = zip(*all_facts)
    return Facts(min(lows), max(highs), any(nans), not any(each.may_be_zero for each in all_facts))


def of_array(data: Array) -> Facts:
    if not data.size:
        return Facts(0, 0)
    # Weights are unaligned views of a file, which NumPy reduces quickly only from a buffer that fits the cache.
    pieces: Any = np.nditer(data, ("external_loop", "buffered"), ("readonly", "aligned"), buffersize=_PIECE)
    ends = np.array([(piece.min(), piece.max()) for piece in pieces]) if data.size > _PIECE else data
    low, high = float(ends.min()), float(ends.max())
    if not math.isnan(low):
        return Facts(0 if 0 < low < TINY else low, 0 if -TINY < high < 0 else high)
    return of_array(data[~np.isnan(data)])._replace(may_be_nan=True)


@np.errstate(all="ignore")
def derived(node: Value, known: Known, overflows: bool) -> Facts:
    """The facts of a float32 op. Unless `overflows`, sums, products and quotients of finite numbers are finite."""
    match node:
        case ops.Input():
            return ANYTHING if overflows else FINITE
        case ops.Cast(x) if x.is_discrete:
            low, high = ranges.bounds(x)
            return _rounded([_least(low), _MOST_TERMS if dims.is_symbolic(high) else high], False)
        case ops.Cast(ops.Input(dtype=dtype)) | ops.Part(ops.Input(dtype=dtype)):
            return ANYTHING if overflows or dtypes.part(dtype) == dtypes.F64 else FINITE
        case ops.Movement(sources=sources):
            return hull(*map(known, sources))
        case ops.Select(condition, yes, no):
            return hull(_chosen(yes, condition, True, known), _chosen(no, condition, False, known))
        case ops.Sub(x) if shifted_axes(node):
            return _sum(known(x), _negated(known(x)), overflows)._replace(high=0, skips_zero=False)
        case ops.Mul(x, y) if x is y:
            return _square(known(x), overflows)
        case ops.Mul(x, ops.Logistic(y)) | ops.Mul(ops.Logistic(y), x) if x is y:
            return _gated(known(x))
        case ops.Mul(x, y) if (most := variances.normalized_bound(node)) < INF:
            found = _times(known(x), known(y), overflows)
            return Facts(min(max(found.low, -most), 0), max(min(found.high, most), 0), found.may_be_nan)
        case ops.Activated(x, y, arithmetic, activation):
            return _UNARY[activation](_ARITHMETIC[arithmetic](known(x), known(y), overflows))
        case ops.Layer() | ops.MatrixProduct():
            return _product(node, known, overflows)
        case ops.Reduction() | ops.Segments() | ops.Cumsum() | ops.Pool():
            return _combined(node, known(node.x), overflows)
        case ops.Resize(x) | ops.ResizeImage(x) | ops.DepthToSpace(x):
            return _rounded(known(x)[:2], not known(x).is_finite, False, 1e-3)
        case ops.Square(x):
            return _square(known(x), overflows)
        case ops.FakeQuantize(x, low, high):
            return Facts(low, high, known(x).may_be_nan)
        case ops.LeakyRelu(x, alpha):
            return hull(known(x), _times(known(x), Facts(alpha, alpha), overflows))
    if type(node) in _ARITHMETIC:
        return _ARITHMETIC[type(node)](known(node.inputs[0]), known(node.inputs[1]), overflows)
    return _UNARY[type(node)](known(node.inputs[0])) if type(node) in _UNARY else ANYTHING


def shifted_axes(node: Value) -> tuple[int, ...]:
    """If `node` is `x - max(x)`, the axes of that maximum."""
    if not isinstance(node, ops.Sub):
        return ()
    top = node.y
    while isinstance(top, ops.Reshape) or (isinstance(top, ops.Transpose) and _keeps_order(top)):
        top = top.x
    return top.axes if isinstance(top, ops.Max) and top.x is node.x and top.shape == node.y.shape else ()


def _keeps_order(node: ops.Transpose) -> bool:
    moved = [axis for axis in node.order if node.x.shape[axis] != 1]
    return moved == sorted(moved)


def _least(size: Dim) -> int:
    if not dims.is_symbolic(size):
        return int(size)
    return next((least for least in (1, 0) if dims.at_most(least, size)), -_MOST_TERMS)


def _rounded(ends: Iterable[float], may_be_nan: bool, overflows: bool = True, slack: float = 0) -> Facts:
    """Exact bounds rounded to float32, with denormals flushed. `slack` is the relative error of an inexact op."""

    def single(end: float, away: float) -> float:
        end *= 1 + slack * math.copysign(1, end * away)
        if abs(end) <= LARGEST:
            return float(np.float32(end)) if abs(end) >= TINY else math.copysign(TINY * (end * away > 0), end)
        return math.copysign(INF if end * away > 0 and (overflows or math.isinf(end)) else LARGEST, end)

    ends = [end for end in ends if not math.isnan(end)] or [0]
    low, high = single(min(ends), -1), single(max(ends), 1)
    return Facts(low, INF if low == LARGEST else high, may_be_nan) if high > -LARGEST else Facts(-INF, high, may_be_nan)


def _negated(x: Facts) -> Facts:
    return x._replace(low=-x.high, high=-x.low)


def _absolute(x: Facts) -> Facts:
    return x._replace(low=max(x.low, -x.high, TINY * x.skips_zero), high=x.magnitude)


def _sum(x: Facts, y: Facts, overflows: bool) -> Facts:
    cancels = (x.high == INF and y.low == -INF) or (x.low == -INF and y.high == INF)
    return _rounded([p + q for p in x[:2] for q in y[:2]], x.may_be_nan or y.may_be_nan or cancels, overflows)


def _times(x: Facts, y: Facts, overflows: bool, slack: float = 0) -> Facts:
    undefined = (x.may_be_zero and y.may_be_infinite) or (y.may_be_zero and x.may_be_infinite)
    ends = [p * q if p and q else 0 for p in x[:2] for q in y[:2]]
    return _rounded(ends, x.may_be_nan or y.may_be_nan or undefined, overflows, slack)


def _square(x: Facts, overflows: bool) -> Facts:
    return _times(_absolute(x), _absolute(x), overflows)._replace(may_be_nan=x.may_be_nan)


def _quotient(x: Facts, y: Facts, overflows: bool) -> Facts:
    if y.low > 0 or y.high < 0:
        inverse = Facts(1 / y.high, 1 / y.low, y.may_be_nan)
    else:  # a zero may have either sign
        most = INF if y.may_be_zero else 1 / TINY
        inverse = Facts(-most, most, y.may_be_nan, not y.may_be_infinite)
    return _times(x, inverse, overflows, 1e-6)


def _maximum(x: Facts, y: Facts, _: bool = False) -> Facts:
    return Facts(max(x.low, y.low), max(x.high, y.high), x.may_be_nan or y.may_be_nan)


def _modulus(x: Facts, y: Facts, _: bool) -> Facts:
    return Facts(min(y.low, 0), max(y.high, 0), not x.is_finite or y.may_be_nan or y.may_be_zero)


def _power(x: Facts, y: Facts, overflows: bool) -> Facts:
    """A power may always overflow, as `exp` may, unless its exponent is one known number."""
    is_one_number = y.low == y.high and y.is_finite
    is_whole = is_one_number and y.low % 1 == 0
    sizes = np.array(_absolute(x)[:2], np.float64)[:, None] ** np.array(y[:2], np.float64)
    ends = [*sizes.ravel(), *(-sizes.ravel() if x.low <= 0 else ())]
    may_be_nan = x.may_be_nan or y.may_be_nan or (x.low < 0 and not is_whole)
    return _rounded(map(float, ends), may_be_nan, overflows or not is_one_number, 1e-4)


def _monotone(op: type[Value], least: float = -INF) -> Callable[[Facts], Facts]:
    """The transfer function of a monotone op, whose result is NaN for operands below `least`."""

    def rule(x: Facts) -> Facts:
        ends = op.numpy(np.array([max(x.low, least), max(x.high, least)], np.float64)).tolist()
        return _rounded(ends, x.may_be_nan or x.low < least, slack=0 if op in _EXACT else 1e-5)

    return rule


def _within(low: float, high: float, keeps_infinity: bool = True) -> Callable[[Facts], Facts]:
    return lambda x: Facts(low, high, x.may_be_nan if keeps_infinity else not x.is_finite)


def _inverse_root(x: Facts) -> Facts:
    found = _monotone(ops.Rsqrt, 0)(x)
    return found._replace(low=-INF, high=INF) if x.may_be_zero else found  # of -0, it is -inf


def _gated(x: Facts) -> Facts:
    """x times a factor between 0 and 1."""
    return Facts(max(min(x.low, 0), -1), max(x.high, 0), x.may_be_nan or x.low == -INF)


def _log_softmax(x: Facts) -> Facts:
    return Facts(_sum(x, _negated(x), True).low * 1.001 - 22, 0, not x.is_finite)


_EXACT = (ops.Floor, ops.Ceil, ops.Round, ops.Sign, ops.Relu, ops.Relu6)
_UNARY: dict[type[Value], Callable[[Facts], Facts]] = {
    **{op: _monotone(op) for op in (*_EXACT, ops.Exp, ops.Elu)},
    **{op: _monotone(op, 0) for op in (ops.Sqrt, ops.Log)},
    **{ops.Neg: _negated, ops.Abs: _absolute, ops.Rsqrt: _inverse_root, ops.Gelu: _gated, ops.HardSwish: _gated},
    **{ops.Tanh: _within(-1, 1), ops.Logistic: _within(0, 1), ops.LogSoftmax: _log_softmax},
    **{ops.Sin: _within(-1, 1, False), ops.Cos: _within(-1, 1, False), ops.Softmax: _within(0, 1, False)},
}
_ARITHMETIC: dict[Any, Callable[[Facts, Facts, bool], Facts]] = {
    **{ops.Add: _sum, ops.Mul: _times, ops.Div: _quotient, ops.Maximum: _maximum},
    **{ops.FloorMod: _modulus, ops.Pow: _power},
    ops.Sub: lambda x, y, overflows: _sum(x, _negated(y), overflows),
    ops.Minimum: lambda x, y, _: _negated(_maximum(_negated(x), _negated(y))),
    ops.Atan2: lambda x, y, _: Facts(-4, 4, x.may_be_nan or y.may_be_nan),
}


def _chosen(x: Value, condition: Value, holds: bool, known: Known) -> Facts:
    """The facts of `x`, refined to the elements at which `condition` equals `holds`."""
    found = known(x)
    if isinstance(condition, ops.Not):
        return _chosen(x, condition.x, not holds, known)
    if not isinstance(condition, ops.Comparison) or condition.x.dtype != x.dtype:
        return found
    is_first = x is condition.x or (isinstance(condition.x, ops.Abs) and condition.x.x is x)
    tested, other = condition.inputs if is_first else condition.inputs[::-1]
    if tested is not x and not (isinstance(tested, ops.Abs) and tested.x is x):
        return found
    limit = known(other)
    if isinstance(condition, ops.Equal | ops.NotEqual):
        if holds == isinstance(condition, ops.Equal):
            return found._replace(may_be_nan=False)
        excluded = other.scalar
        low = -LARGEST if found.low == -INF and excluded == (-INF if tested is x else INF) else found.low
        high = LARGEST if found.high == excluded == INF else found.high
        return Facts(min(low, high), max(low, high), found.may_be_nan, found.skips_zero or excluded == 0)
    if not holds and limit.may_be_nan:
        return found
    is_strict, low, high = holds == isinstance(condition, ops.Less), found.low, found.high
    if holds == is_first:
        cap = min(limit.high, LARGEST) if is_strict else limit.high
        low, high, skips_zero = low if tested is x else max(low, -cap), min(high, cap), cap < 0 or cap == 0 < is_strict
    else:
        floor = max(limit.low, -LARGEST) if is_strict else limit.low
        low, skips_zero = max(low, floor) if tested is x else low, floor > 0 or floor == 0 < is_strict
    low = TINY if skips_zero and low == 0 else low
    return Facts(min(low, high), max(low, high), found.may_be_nan and not holds, found.skips_zero or skips_zero)


def _product(node: Value, known: Known, overflows: bool) -> Facts:
    found = _bounded_product(node, known) if overflows else _moderate_product(node, known)
    return _UNARY[node.activation](found) if isinstance(node, ops.Layer) and node.activation else found


def _moderate_product(node: Value, known: Known) -> Facts:
    """Large weights are not scanned: they count as inputs, which are assumed finite here."""
    operands = [known(x) for x in node.inputs if x.is_small or not x.is_constant]
    if any(x.may_be_infinite for x in operands):
        return ANYTHING
    return Facts(-LARGEST_PRODUCT, LARGEST_PRODUCT, any(x.may_be_nan for x in operands))


def _bounded_product(node: Value, known: Known) -> Facts:
    x, y, *bias = node.inputs
    if known(x).may_be_infinite:  # returning early avoids scanning the weights
        return ANYTHING
    terms = node.fan_in if isinstance(node, ops.Layer) else x.shape[-1]
    terms = 1 if isinstance(x, ops.Softmax) and not bias else _MOST_TERMS if dims.is_symbolic(terms) else terms
    most = 2 * (terms * known(x).magnitude * known(y).magnitude + sum(known(each).magnitude for each in bias))
    may_be_nan = any(known(each).may_be_nan for each in node.inputs)
    return _rounded([-most, most], may_be_nan) if most < LARGEST else ANYTHING


def _combined(node: ops.Reduction | ops.Segments | ops.Cumsum | ops.Pool, x: Facts, overflows: bool) -> Facts:
    if isinstance(node, ops.Reduction):
        count = dims.product(node.x.shape[axis] for axis in node.axes)
        fewest = max(_least(count), 0)
    elif isinstance(node, ops.Pool):
        count, fewest = dims.product(node.window), 1
    else:
        count, fewest = node.x.shape[getattr(node, "axis", 0)], int(isinstance(node, ops.Cumsum))
    terms = Facts(fewest, _MOST_TERMS if dims.is_symbolic(count) else count, skips_zero=True)
    total = _times(x, terms, overflows, 0.5)
    total = total._replace(may_be_nan=total.may_be_nan or (total.low == -INF and total.high == INF))
    match node:
        case ops.Max() | ops.Min() | ops.MaxPool():
            return x if fewest else hull(x, Facts(-INF, INF))
        case ops.SegmentMax() | ops.SegmentMin():
            return hull(x, FINITE)
        case ops.Mean() | ops.AveragePool():
            least, most = (end if math.isinf(end) else end / max(fewest, 1) for end in total[:2])
            low, high, *_ = _rounded(x[:2], False, slack=0.5)
            low, high = least if least == -INF else max(low, least), most if most == INF else min(high, most)
            return Facts(min(low, high), max(low, high), total.may_be_nan or not fewest)
        case ops.Product() | ops.SegmentProduct():
            most = INF if overflows or x.may_be_infinite else LARGEST
            return Facts(0 if x.low >= 0 else -most, most, x.may_be_nan or most == INF)
    return total
