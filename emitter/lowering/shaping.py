"""Constants, and ops that rearrange elements. Each dynamic op is lowered as its static form, on symbolic sizes."""

from collections.abc import Sequence

from jax2tflite.emitter.ir import I32, Array, Shape, Value, b, constant
from jax2tflite.emitter.lowering.gather import as_index
from jax2tflite.emitter.lowering.registry import Types, lowers, sizes_of


@lowers("constant")
def literal(*, value: Array) -> Value:
    is_splat = value.size > 1 and not any(value.strides)
    return b.broadcast_to(constant(value.flat[0]), value.shape) if is_splat else constant(value)


@lowers("AllocateBuffer")
def uninitialized(*shape: Value, types: Types) -> Value:
    return b.full(sizes_of(shape[0]) if shape else types[0].shape, 0, types[0].dtype)


@lowers("get_dimension_size")
def dimension_size(x: Value, *, dimension: int) -> Value:
    return constant(x.shape[dimension], I32)


@lowers("iota", "dynamic_iota")
def iota(*shape: Value, iota_dimension: int, types: Types) -> Value:
    sizes = sizes_of(shape[0]) if shape else types[0].shape
    return b.broadcast_to(b.cast(b.iota(sizes[iota_dimension], iota_dimension, len(sizes)), types[0].dtype), sizes)


@lowers("reshape", "dynamic_reshape")
def reshape(x: Value, *shape: Value, types: Types) -> Value:
    return b.reshape(x, sizes_of(shape[0]) if shape else types[0].shape)


@lowers("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(x: Value, *shape: Value, broadcast_dimensions: Shape, types: Types) -> Value:
    sizes = sizes_of(shape[0]) if shape else types[0].shape
    return b.broadcast_to(b.place_axes(x, broadcast_dimensions, len(sizes)) if x.rank else x, sizes)


@lowers("transpose")
def transpose(x: Value, *, permutation: Shape) -> Value:
    return b.transpose(x, permutation)


@lowers("reverse")
def reverse(x: Value, *, dimensions: Shape) -> Value:
    return b.reverse(x, *dimensions)


@lowers("concatenate")
def concatenate(*parts: Value, dimension: int) -> Value:
    return b.concatenate(parts, dimension)


@lowers("slice")
def static_slice(x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape) -> Value:
    return b.slice_(x, start_indices, limit_indices, strides)


@lowers("dynamic_slice")
def dynamic_slice(x: Value, *start: Value, slice_sizes: Shape) -> Value:
    return b.dynamic_slice(x, [as_index(each) for each in start], slice_sizes)


@lowers("real_dynamic_slice")
def slice_of_symbolic_size(x: Value, start: Value, limit: Value, strides: Value) -> Value:
    if start.known is not None and limit.known is not None:
        return b.slice_(x, sizes_of(start), sizes_of(limit), sizes_of(strides))
    window = b.dynamic_slice(x, b.unstack(as_index(start), 0), sizes_of(limit - start))
    return b.slice_(window, [0] * x.rank, window.shape, sizes_of(strides))


@lowers("dynamic_update_slice")
def dynamic_update_slice(x: Value, update: Value, *start: Value) -> Value:
    return b.update_slice(x, update, [as_index(each) for each in start])


@lowers("pad")
def pad(x: Value, fill: Value, *, edge_padding_low: Shape, edge_padding_high: Shape, interior_padding: Shape) -> Value:
    return b.pad(b.dilate(x, [gap + 1 for gap in interior_padding], fill), edge_padding_low, edge_padding_high, fill)


@lowers("dynamic_pad")
def dynamic_pad(x: Value, fill: Value, low: Value, high: Value, interior: Value) -> Value:
    amounts = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    return pad(x, fill, **{name: sizes_of(each) for name, each in amounts.items()})


@lowers("optimization_barrier", "annotate_device_placement", "LayoutConstraint")
@lowers("Sharding", "sdy.sharding_constraint", "sdy.reshard", "xla.sdy.FuncResultSharding")
def annotation(*operands: Value) -> Sequence[Value]:
    return operands


@lowers("create_token", "after_all")
def token(*_: Value) -> Value:
    return constant(False)
