"""`shard_map`, `pmap` and their collectives. The model does each device's work in turn."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from jax2tflite.emitter.ir import Array, Value, Values, b, constant, ops
from jax2tflite.emitter.ir.dtypes import U32
from jax2tflite.emitter.ir.meshes import on_first_device
from jax2tflite.emitter.lowering.refusals import why_not
from jax2tflite.emitter.lowering.registry import Mesh, Region, Regions, Unlowerable, lowers

Cut = tuple[int, str]
"""An array axis, and a mesh axis that shards it. Of several for one array axis, the major one comes first."""


@lowers("sdy.manual_computation")
def manual_computation(
    *operands: Value, in_shardings: Any, out_shardings: Any, manual_axes: Any, mesh: Mesh, regions: Regions
) -> list[Value]:
    inputs, outputs = (
        [sdy.TensorShardingAttr(each) for each in sdy.TensorShardingPerValueAttr(side).shardings]
        for side in (in_shardings, out_shardings)
    )
    if not inputs and not outputs:
        return regions[0]()
    manual = set(sdy.ManualAxesAttr(manual_axes))
    sizes, inside = _axis_sizes((inputs + outputs)[0].mesh_or_ref, mesh.named), mesh._replace(is_per_device=True)
    strides = {name: math.prod(list(sizes.values())[i + 1 :]) for i, name in enumerate(sizes)}

    def shard(cuts: Sequence[Cut], xs: Values, device: int) -> Value:
        x = xs[device]
        for axis, name in cuts:
            x = _part(x, axis, device // strides[name] % sizes[name], sizes[name])
        return x

    def joined(cuts: Sequence[Cut], xs: Values, device: int) -> Value:
        """Concatenate the shards. Along a mesh axis that does not shard it, a result is replicated."""
        if not cuts:
            return xs[device]
        (axis, name), *rest = cuts
        first = device - device // strides[name] % sizes[name] * strides[name]
        return b.concatenate([joined(rest, xs, first + i * strides[name]) for i in range(sizes[name])], axis)

    def moved(rule: Callable[..., Value], values: Values, shardings: Sequence[Any]) -> list[Value]:
        pairs = zip(values, (_cuts(each, manual) for each in shardings))
        return [_exchanged(x, inside, functools.partial(rule, cuts)) if cuts else x for x, cuts in pairs]

    results = moved(joined, regions[0](*moved(shard, operands, inputs)), outputs)
    return results if mesh.is_per_device else on_first_device(results, operands, mesh.devices)


def _axis_sizes(mesh: Any, meshes: Mapping[str, Any]) -> dict[str, int]:
    mesh = meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh
    return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}


def _cuts(sharding: Any, manual: set[str]) -> list[Cut]:
    """The body sees an array whole along the mesh axes that are not manual."""
    if any(sdy.AxisRefAttr(ref).name in manual for ref in sharding.unreduced_axes):
        raise Unlowerable(why_not("all_reduce"))
    axes = enumerate(sdy.DimensionShardingAttr(each).axes for each in sharding.dimension_shardings)
    return [(axis, name) for axis, refs in axes for ref in refs if (name := sdy.AxisRefAttr(ref).name) in manual]


def _part(x: Value, axis: int, place: int, count: int) -> Value:
    length = x.shape[axis] // count
    return b.slice_axis(x, axis, place * length, (place + 1) * length)


def _exchanged(x: Value, mesh: Mesh, rule: Callable[[Values, int], Value]) -> Value:
    if mesh.devices == 1:
        return rule([x], 0)
    if not mesh.is_per_device:
        raise Unlowerable(why_not("all_reduce"))
    return ops.Exchange(x, rule([x] * mesh.devices, 0).shape, rule)


def _rows(groups: Any, mesh: Mesh) -> Array:
    """A row of devices for each group. JAX lists them, or names the mesh axes that a group spans."""
    if isinstance(groups, np.ndarray):
        return groups
    named = stablehlo.ReplicaGroupMeshAxesAttr(groups)
    sizes = _axis_sizes(ir.FlatSymbolRefAttr(named.mesh), mesh.named)
    names = [stablehlo.AxisRefAttr(ref).name for ref in ir.ArrayAttr(named.axes)]
    grid = np.arange(mesh.devices).reshape(*sizes.values())
    grid = np.moveaxis(grid, [list(sizes).index(name) for name in names], range(-len(names), 0))
    return grid.reshape(-1, math.prod(sizes[name] for name in names))


def _in_groups(operands: Values, mesh: Mesh, groups: Any, rule: Callable[[Values, int], Value]) -> list[Value]:
    """`rule` takes the operands of a device's replica group, and the device's rank in that group."""
    places = {int(device): (group, place) for group in _rows(groups, mesh) for place, device in enumerate(group)}

    def of_device(xs: Values, device: int) -> Value:
        group, place = places[device]
        return rule(tuple(xs[member] for member in group), place)

    return [_exchanged(x, mesh, of_device) for x in operands]


def _total(body: Region) -> Callable[[Values], Value]:
    return functools.cache(lambda xs: functools.reduce(lambda x, y: body(x, y)[0], xs))


@lowers("all_reduce")
def all_reduce(*operands: Value, replica_groups: Any, regions: Regions, mesh: Mesh) -> Values:
    total = _total(regions[0])
    return _in_groups(operands, mesh, replica_groups, lambda xs, _: total(xs))


@lowers("reduce_scatter")
def reduce_scatter(x: Value, *, scatter_dimension: int, replica_groups: Any, regions: Regions, mesh: Mesh) -> Values:
    total = _total(regions[0])
    return _in_groups([x], mesh, replica_groups, lambda xs, place: _part(total(xs), scatter_dimension, place, len(xs)))


@lowers("all_gather")
def all_gather(*operands: Value, all_gather_dim: int, replica_groups: Any, mesh: Mesh) -> Values:
    return _in_groups(operands, mesh, replica_groups, lambda xs, _: b.concatenate(xs, all_gather_dim))


@lowers("all_to_all")
def all_to_all(
    *operands: Value, split_dimension: int, concat_dimension: int, replica_groups: Any, mesh: Mesh
) -> Values:
    def received(xs: Values, place: int) -> Value:
        return b.concatenate([_part(x, split_dimension, place, len(xs)) for x in xs], concat_dimension)

    return _in_groups(operands, mesh, replica_groups, received)


@lowers("collective_broadcast")
def collective_broadcast(x: Value, *, replica_groups: Any, mesh: Mesh) -> Value:
    pairs = [(group[0], device) for group in _rows(replica_groups, mesh) for device in group]
    return collective_permute(x, source_target_pairs=np.array(pairs), mesh=mesh)


@lowers("collective_permute")
def collective_permute(x: Value, *, source_target_pairs: Array, mesh: Mesh) -> Value:
    sources = {int(target): int(source) for source, target in source_target_pairs.reshape(-1, 2)}
    return _exchanged(x, mesh, lambda xs, to: xs[sources[to]] if to in sources else b.full(x.shape, 0, x.dtype))


@lowers("partition_id")
def partition_id(*, mesh: Mesh) -> Value:
    return _exchanged(constant(0, U32), mesh, lambda _, device: constant(device, U32))


@lowers("SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")
def old_shard_map(*operands: Value, mesh: Mesh, name: str) -> Values:
    """These stand around the body of a `shard_map` in exports from before `sdy.manual_computation`."""
    if mesh.devices != 1:
        raise Unlowerable(why_not(name))
    return operands
