"""Sorting and top-k. TOPK_V2 is stable, so one pass for each key, from minor to major, sorts."""

from jax2tflite.emitter.ir import I32, Dim, Value, Values, b, dims, dtypes, ops, substitute
from jax2tflite.emitter.ir.ops import And, Equal, Less, Or
from jax2tflite.emitter.lowering.combiners import Combiner, traced
from jax2tflite.emitter.lowering.elementwise import total_order
from jax2tflite.emitter.lowering.registry import Region, Regions, Types, lowers, sizes_of


@lowers("sort")
def sort(*xs: Value, regions: Regions, dimension: int = -1) -> list[Value]:
    return _first(regions[0], xs, dimension, xs[0].shape[dimension])


def _first(before: Region, xs: Values, axis: int, count: Dim) -> list[Value]:
    """The first `count` in sorted order. The comparator takes the operands' left and right elements alternately."""
    if 0 in xs[0].shape:
        return [b.slice_axis(x, axis, 0, count) for x in xs]

    def precedes(*sides: Value) -> list[Value]:
        return before(*(x for pair in zip(sides[: len(xs)], sides[len(xs) :]) for x in pair))

    xs = [b.move_axis(x, axis, -1) for x in xs]
    *minor, major = (_keys(precedes, xs) or [_elements_after(precedes, xs)])[::-1]
    order = None
    for key, kept in [*((key, xs[0].shape[-1]) for key in minor), (major, count)]:
        places = _largest(b.take_along_axis(key, order, -1) if order else key, kept)
        order = b.take_along_axis(order, places, -1) if order else places
    assert order
    return [b.move_axis(b.take_along_axis(x, order, -1), -1, axis) for x in xs]


def _largest(key: Value, count: Dim) -> Value:
    return ops.TopK(total_order(key) if dtypes.is_float(key.dtype) else key, k=count)


def _keys(precedes: Combiner, xs: Values) -> list[Value] | None:
    """If the comparator is lexicographic, its keys, the major one first. Larger keys come earlier."""
    left, right, (test,) = traced(precedes, xs)
    keys = []
    while True:
        match test:
            case Less(low, high):
                rest = None
            case Or(Less(low, high), And(Equal() as tie, rest)) if set(tie.inputs) == {low, high}:
                pass
            case _:
                return None
        if substitute([low], dict(zip([*left, *right], [*right, *left]))) != [high]:
            return None
        ascending = low.free <= set(left)
        if not ascending and not high.free <= set(left):
            return None
        (key,) = substitute([low if ascending else high], dict(zip(left, xs)))
        # Adding 0 would be simplified away; the comparison itself makes -0 and 0 equal.
        key = total_order(b.where(b.equal(key, 0), 0, key)) if dtypes.is_float(key.dtype) else key
        keys.append(b.broadcast_to(~key if ascending else key, xs[0].shape))
        if rest is None:
            return keys
        test = rest


def _elements_after(precedes: Combiner, xs: Values) -> Value:
    """A sort key for any comparator: how many elements each one precedes, by comparing all pairs."""
    (table,) = precedes(*(b.expand_dims(x, -1) for x in xs), *(b.expand_dims(x, -2) for x in xs))
    return b.reduce(ops.Sum, b.cast(b.broadcast_to(table, (*xs[0].shape, xs[0].shape[-1])), I32), [-1])


@lowers("chlo.top_k", "mhlo.topk", "TopK")
def top_k(x: Value, *, k: Dim) -> list[Value]:
    order = _largest(x, k)
    return [b.take_along_axis(x, order, -1), order]


@lowers("stablehlo.dynamic_top_k")
def top_k_of_symbolic_size(x: Value, k: Value, *_: Value) -> list[Value]:
    return top_k(x, k=sizes_of(k)[0])


@lowers("ApproxTopK", "stablehlo.dynamic_approx_top_k")
def approximate_top_k(
    *operands: Value, regions: Regions, reduction_dim: int, types: Types, top_k: Dim = None
) -> list[Value]:
    """The exact answer, which meets any recall."""
    xs, count = operands[: len(types)], types[0].shape[reduction_dim]
    if count is None:
        extra = operands[2 * len(types) :]
        count = dims.minimum(sizes_of(extra[0])[0] if top_k is None else top_k, xs[0].shape[reduction_dim])
    return _first(regions[0], xs, reduction_dim, count)
