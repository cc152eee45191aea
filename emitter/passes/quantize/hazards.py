"""Finds the values that are unsafe in integers, however good the samples look, and gives the reason for each.

Each function takes all values of a model's programs before the guards, inputs first.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from jax2tflite.emitter.ir import BOOL, Value, Values, dims, ops, reachable
from jax2tflite.emitter.ir.facts import shifted_axes
from jax2tflite.emitter.passes.quantize.patterns import Moving, kind_of

_DYNAMIC = "Its range depends on a symbolic size, so no sample bounds it. `dims` pins the size."
_LOGARITHM = "A logarithm follows, which magnifies the small numbers that rounding loses."
_COARSE = (
    "Float is more accurate here, and on a CPU no slower. With `quantize_io=integer`, only the budget keeps it so."
)
_Bounded = ops.Tanh | ops.Logistic | ops.Sin | ops.Cos | ops.FakeQuantize
_Magnitude = ops.Square | ops.Sqrt | ops.Abs
_Linear = Moving | ops.Add | ops.Sub | ops.Neg


def unknown_ranges(values: Values, inputs: Mapping[Value, str]) -> dict[Value, str]:
    """Ops whose range depends on a dynamic dimension or on one of `inputs`, up to the next norm or bounded function."""
    unknown, found, sizes = dict(inputs), {}, set[Value]()
    for node in values:
        carried = node.sources if isinstance(node, ops.Movement) else node.inputs
        is_size = isinstance(node, ops.Sizes | ops.ShapeOf) or (isinstance(node, ops.Iota) and not node.is_fixed)
        if node.is_discrete and node.dtype != BOOL and (is_size or not sizes.isdisjoint(carried)):
            sizes.add(node)
        is_dynamic = not dims.is_static(_summed_sizes(node)) or (isinstance(node, ops.Cast) and node.x in sizes)
        if reason := _DYNAMIC if is_dynamic else next((unknown[x] for x in node.inputs if x in unknown), ""):
            found[node] = reason
            is_norm = kind_of(node) is ops.Mul and any(isinstance(x, ops.Rsqrt) for x in node.inputs)
            is_count = isinstance(node, ops.Add | ops.Sub | ops.Reshape | ops.Broadcast) and node.dtype != BOOL
            if (
                isinstance(node, ops.Control)
                or is_count
                or not (node.is_discrete or is_norm or isinstance(node, _Bounded))
            ):
                unknown[node] = reason
    return found


def overflowing(values: Values, integer: str) -> dict[Value, str]:
    """Reductions whose 32-bit accumulator may not hold the sum."""
    sums = (x for x in values if isinstance(x, ops.Reduction | ops.AveragePool) and dims.is_static(_summed_sizes(x)))
    reason = f"It adds up so many numbers that its {integer} kernel could overflow."
    return {x: reason for x in sums if dims.product(_summed_sizes(x)) >= most_terms(integer)}


def most_terms(integer: str) -> int:
    return 2**31 // (2**15 if integer == "int16" else 2**8)


def norm_statistics(values: Values) -> list[set[Value]]:
    """For each RSQRT, the values from the squares that it starts from to the factor that it ends in."""

    def operands(node: Value) -> list[Value]:
        found = (x for x in node.inputs if isinstance(x, ops.Elementwise | ops.Reshape | ops.Reduction))
        return [] if _takes_magnitude(node) else list(found)

    statistics: dict[Value, set[Value]] = {}
    for node in values:
        earlier = [statistics[x] for x in node.inputs if x in statistics and x.size == node.size]
        if isinstance(node, ops.Rsqrt):
            statistics[node] = reachable(list[Value]([node]), operands)
        elif earlier and isinstance(node, ops.Elementwise | ops.Reshape):
            statistics[node] = {node}.union(*earlier)
    return list(statistics.values())


def needs_16_bits(values: Values) -> set[Value]:
    """The statistics that an RSQRT's result is multiplied into, as in a step of Newton's method."""
    products = {x for x in values if isinstance(x, ops.Mul) and any(isinstance(y, ops.Rsqrt) for y in x.inputs)}
    return {x for each in norm_statistics(values) if not products.isdisjoint(each) for x in each}


def better_in_float(values: Values) -> dict[Value, str]:
    """The ops whose integer kernels are coarse. Only a model that avoids float ops uses them."""
    coarse = (x for x in values if isinstance(x, ops.Exp | ops.Log | ops.LogSoftmax))
    return dict.fromkeys(itertools.chain(coarse, *norm_statistics(values)), _COARSE)


def _summed_sizes(node: Value) -> dims.Shape:
    match node:
        case ops.Sum(x, axes) | ops.Mean(x, axes) | ops.Product(x, axes):
            return tuple(x.shape[axis] for axis in axes)
        case ops.Cumsum(x, axis):
            return (x.shape[axis],)
        case ops.AlongRows(x) | ops.MatrixProduct(x):
            return x.shape[-1:]
        case ops.SegmentSum(_, segments):
            return segments.shape
    return node.window if isinstance(node, ops.AveragePool) else ()


def before_a_logarithm(values: Values) -> dict[Value, str]:
    """The ops that compute a logarithm's operand, back to the last activation or norm: a spectrum and its mel bands."""
    found, squared, readers = dict[Value, str](), set[Value](), defaultdict[Value, list[Value]](list)
    for node in (x for x in reversed(values) if not x.is_discrete):
        users = readers[node]
        for x in node.inputs:
            readers[x].append(node)
        if users and all(_takes_magnitude(x) or (x in squared and _is_linear_in(x, node)) for x in users):
            squared.add(node)
        if any(_magnifies(x) or x in found for x in users) and _keeps_small_numbers(node, node in squared):
            found[node] = _LOGARITHM
    return found


def _magnifies(node: Value) -> bool:
    """Whether it is a logarithm, other than that of a softmax's denominator, which is at least 1."""
    match node:
        case ops.Log(ops.Sum(ops.Exp(exponent), axes)) if shifted_axes(exponent) == axes:
            return False
    return isinstance(node, ops.Log)


def _keeps_small_numbers(node: Value, is_squared: bool) -> bool:
    if isinstance(node, ops.Layer | ops.MatrixProduct):
        # Sums of both signs are not small by design, unless they are squared, as a Fourier transform's are.
        weights = (x for x in node.inputs[:2] if x.is_constant)
        return not getattr(node, "activation", None) and (is_squared or any(x.data.min() >= 0 for x in weights))
    return _is_scaling(node) or isinstance(node, _Linear | _Magnitude | ops.Sum | ops.Mean | ops.Cast)


def _is_scaling(node: Value) -> bool:
    """A product or quotient of one signal. JAX's `hypot` rescales its operands by a choice among constants."""
    return isinstance(node, ops.Mul | ops.Div) and len({x for x in node.inputs if not _is_a_factor(x)}) == 1


def _is_a_factor(x: Value) -> bool:
    return x.is_constant or (isinstance(x, ops.Select) and _is_a_factor(x.yes) and _is_a_factor(x.no))


def _takes_magnitude(node: Value) -> bool:
    return isinstance(node, _Magnitude) or (isinstance(node, ops.Mul) and node.x is node.y)


def _is_linear_in(node: Value, operand: Value) -> bool:
    is_data = isinstance(node, ops.Layer | ops.MatrixProduct) and node.x is operand
    return is_data or _is_scaling(node) or issubclass(kind_of(node), _Linear)
