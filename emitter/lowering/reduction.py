"""Reductions and scans, with any body."""

import itertools
from collections.abc import Sequence, Set

import numpy as np

from jax2tflite.emitter.ir import BOOL, I32, Shape, Value, Values, apply, b, constant, dims, dtypes, evaluate, ops, walk
from jax2tflite.emitter.ir.loops import fori_loop, while_loop
from jax2tflite.emitter.lowering.combiners import REPLACE, Combiner, simple_ops, traced
from jax2tflite.emitter.lowering.registry import Regions, lowers

_UNROLLED = 16
_BLOCK, _LEAST_BLOCKED = 8, 1 << 12


@lowers("reduce")
def reduce(*operands: Value, dimensions: Shape, regions: Regions) -> Values:
    count = len(operands) // 2
    return reduce_axes(regions[0], operands[:count], operands[count:], dimensions)


def reduce_axes(body: Combiner, xs: Values, initial: Values, axes: Shape) -> Values:
    if (simple := simple_ops(body, xs)) and REPLACE not in simple:
        return [apply(op, repeat(op, x, axes), first) for op, x, first in zip(simple, xs, initial)]
    if len(axes) == 1 and (found := _as_argmax_or_argmin(body, xs, initial, axes[0])):
        return found
    rest = [[axis] for axis in b.other_axes(xs[0].rank, axes)]
    return fold(body, [b.regroup(x, sorted(axes), *rest) for x in xs], initial)


def repeat(op: type[Value], x: Value, axes: Sequence[int]) -> Value:
    """Reduce by an associative and commutative binary op."""
    has_kernel = x.dtype == BOOL if op in (ops.And, ops.Or) else op in ops.REDUCTION_OF
    if has_kernel and (op is ops.Add or not dtypes.is_complex(x.dtype)):
        return b.reduce(ops.REDUCTION_OF[op], x, axes)
    x = b.regroup(x, axes, *([axis] for axis in b.other_axes(x.rank, axes)))
    if x.shape[0] == 0:
        return b.full(x.shape[1:], ops.identity(op, x.dtype), x.dtype)
    if dims.is_symbolic(x.shape[0]):
        x = x if dims.at_most(1, x.shape[0]) else b.pad_axis(x, 0, 1, 0, ops.identity(op, x.dtype))
        return b.gather(scan(lambda p, q: [apply(op, p, q)], [x], 0)[0], constant(x.shape[0] - 1, I32))
    return b.squeeze(pairwise(op, x, [0]), 0)


def pairwise(op: type[Value], x: Value, axes: Sequence[int]) -> Value:
    """Reduce static axes to size 1: each round combines one half of an axis with the other."""
    for axis in axes:
        while half := (length := x.shape[axis]) // 2:
            pairs = apply(op, b.slice_axis(x, axis, 0, half), b.slice_axis(x, axis, half, 2 * half))
            x = b.concatenate([pairs, b.slice_axis(x, axis, length - 1, length)], axis) if length % 2 else pairs
    return x


def fold(body: Combiner, xs: Values, initial: Values) -> Values:
    """Combine along the first axis, in order, as XLA does on a CPU."""
    length, *shape = xs[0].shape

    def step(i: Value, *state: Value) -> list[Value]:
        return [b.broadcast_to(x, shape) for x in body(*state, *(b.gather(x, i) for x in xs))]

    state = [b.broadcast_to(x, shape) for x in initial]
    if not dims.at_most(length, _UNROLLED) or dims.is_symbolic(length):
        return fori_loop(length, step, state)
    for i in range(length):
        state = step(constant(i, I32), *state)
    return state


def _as_argmax_or_argmin(body: Combiner, xs: Values, initial: Values, axis: int) -> list[Value] | None:
    """Recognize the body of `argmax` or `argmin` by its behaviour, since JAX releases write it differently."""
    if len(xs) != 2 or not _is_iota(xs[1], axis) or initial[1].scalar != 0 or dtypes.is_complex(xs[0].dtype):
        return None
    x, index = xs
    old, new, results = traced(body, xs)
    given = {*old, *new}
    steps = walk(results, given.__contains__)
    if not all(_only_compares(node, given) for node in steps) or _mixes(steps, {old[0], new[0]}, {old[1], new[1]}):
        return None
    # The body depends only on how its arguments compare, so these cases are exhaustive.
    numbers = [0, 1, *([np.nan] if dtypes.is_float(x.dtype) else [])]
    left, right, second = map(np.array, zip(*itertools.product(numbers, numbers, [1, 0])))
    arrays = [left.astype(x.dtype), np.zeros_like(second, index.dtype)]
    arrays += [right.astype(x.dtype), second.astype(index.dtype)]
    kept, chosen = evaluate(results, dict(zip([*old, *new], arrays)))
    for op, extreme in ((ops.Argmax, ops.Maximum), (ops.Argmin, ops.Minimum)):
        is_alike = np.array_equal(chosen, op.numpy([left, right], 0) * second)
        is_alike &= np.array_equal(kept.astype(float), extreme.numpy(left, right), equal_nan=True)
        if is_alike and initial[0].scalar == ops.identity(extreme, x.dtype):
            position = op(x, axis)
            value = b.take_along_axis(x, b.expand_dims(position, axis), axis)
            return [b.squeeze(value, axis), b.cast(position, index.dtype)]
    return None


def _only_compares(node: Value, arguments: Set[Value]) -> bool:
    """Whether `node` only compares arguments, combines such comparisons, or selects by them."""
    if isinstance(node, ops.Cast):  # booleans are compared as integers
        return node.x.dtype == BOOL and node.x in arguments
    return node.dtype == BOOL or isinstance(node, ops.Select | ops.Maximum | ops.Minimum)


def _mixes(steps: Values, elements: set[Value], positions: set[Value]) -> bool:
    """Whether a step compares an element with a position, or chooses between the two."""
    for node in steps:
        kinds = [kind for kind in (elements, positions) if not kind.isdisjoint(node.inputs)]
        if len(kinds) > 1:
            return True
        if kinds and node.dtype != BOOL:
            kinds[0].add(node)
    return False


def _is_iota(x: Value, axis: int) -> bool:
    """Whether `x` is an iota along `axis`. Equal values are one object."""
    return x is b.broadcast_to(b.cast(b.iota(x.shape[axis], axis, x.rank), x.dtype), x.shape)


def scan(body: Combiner, xs: Values, axis: int, reverse: bool = False) -> Values:
    """An inclusive parallel prefix scan, or a suffix scan if `reverse`. The body must be associative."""
    if simple_ops(body, xs) == [ops.Add] * len(xs):
        return [ops.Cumsum(x, axis=axis, reverse=reverse) for x in xs]
    length = xs[0].shape[axis]
    if dims.at_most(_BLOCK**2, length) and dims.estimate(xs[0].size) >= _LEAST_BLOCKED:
        if not reverse:
            return _scan_in_blocks(body, xs, axis)
        flipped = [b.reverse(x, axis) for x in xs]
        scanned = _scan_in_blocks(lambda *both: body(*both[len(xs) :], *both[: len(xs)]), flipped, axis)
        return [b.reverse(x, axis) for x in scanned]
    position = b.iota(length)

    def double(reach: Value, *state: Value) -> list[Value]:
        partner = position + reach if reverse else position - reach
        inside = b.place_axes((partner >= 0) & (partner < length), [axis], xs[0].rank)
        others = [b.gather(x, b.clip(partner, 0, length - 1), axis) for x in state]
        combined = body(*state, *others) if reverse else body(*others, *state)
        return [reach * 2, *(b.where(inside, new, old) for new, old in zip(combined, state))]

    state = [constant(1, I32), *xs]
    if dims.is_symbolic(length):
        return while_loop(lambda reach, *_: reach < length, double, state)[1:]
    while state[0].scalar < length:
        state = double(*state)
    return state[1:]


def _scan_in_blocks(body: Combiner, xs: Values, axis: int) -> Values:
    """Scan all short blocks in parallel, and then combine each with the scan of the earlier blocks' totals."""
    shape = xs[0].shape
    count = dims.ceil_div(shape[axis], _BLOCK)

    def then(earlier: Values, later: Values) -> Values:
        return [b.broadcast_to(x, later[0].shape) for x in body(*earlier, *later)]

    def by_place(x: Value) -> list[Value]:
        x = b.pad_axis(x, axis, 0, count * _BLOCK - shape[axis])
        return b.unstack(b.move_axis(b.reshape(x, dims.replaced(shape, axis, count, _BLOCK)), axis + 1, 0), 0)

    def joined(alone: Value, later: Value) -> Value:
        x = b.move_axis(b.concatenate([b.slice_axis(alone, axis + 1, 0, 1), later], axis + 1), 0, axis + 1)
        return b.slice_axis(b.reshape(x, dims.replaced(shape, axis, count * _BLOCK)), axis, 0, shape[axis])

    running = list(itertools.accumulate(zip(*map(by_place, xs)), then))
    totals = scan(body, [b.slice_axis(x, axis, 0, count - 1) for x in running[-1]], axis)
    blocks = [b.stack(each) for each in zip(*running)]
    later = then([b.expand_dims(x, 0) for x in totals], [b.slice_axis(x, axis + 1, 1, count) for x in blocks])
    return list(map(joined, blocks, later))


@lowers("chlo.scan")
def associative_scan(
    *operands: Value, regions: Regions, dimension: int, is_reverse: bool = False, is_associative: bool = False
) -> list[Value] | None:
    """The cumulative ops of an export for CUDA. The body takes (element, carry) and gives (result, carry)."""
    if len(operands) != 2 or not is_associative or not regions or not dims.at_most(1, operands[0].shape[dimension]):
        return None
    x, initial = operands
    result, carry = traced(regions[0], [x])[2]
    if result is not carry:
        return None

    def body(earlier: Value, later: Value) -> list[Value]:
        return regions[0](later, earlier)[:1]

    (scanned,) = body(b.expand_dims(initial, dimension), scan(body, [x], dimension, is_reverse)[0])
    last = 0 if is_reverse else x.shape[dimension] - 1
    return [scanned, b.squeeze(b.slice_axis(scanned, dimension, last, last + 1), dimension)]
