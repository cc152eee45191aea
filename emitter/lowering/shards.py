"""`shard_map`, with collectives only on a mesh of one device. The model runs the body on each shard in turn."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax2tflite.emitter.ir import Array, Value, b, constant
from jax2tflite.emitter.ir.dtypes import U32
from jax2tflite.emitter.lowering.refusals import why_not
from jax2tflite.emitter.lowering.registry import Regions, Unlowerable, lowers

Cut = tuple[int, str]
"""An axis of an array, and a mesh axis that divides it. Of several for one axis, the major one comes first."""


@lowers("sdy.manual_computation")
def manual_computation(
    *operands: Value,
    in_shardings: Any,
    out_shardings: Any,
    manual_axes: Any,
    meshes: Mapping[str, Any],
    regions: Regions,
) -> list[Value]:
    inputs, outputs = (
        [sdy.TensorShardingAttr(each) for each in sdy.TensorShardingPerValueAttr(side).shardings]
        for side in (in_shardings, out_shardings)
    )
    if not inputs and not outputs:
        return regions[0]()
    manual = set(sdy.ManualAxesAttr(manual_axes))
    sizes = _axis_sizes((inputs + outputs)[0].mesh_or_ref, meshes)
    in_cuts, out_cuts = ([_cuts(each, manual) for each in side] for side in (inputs, outputs))
    used = sorted({name for cuts in in_cuts + out_cuts for _, name in cuts})

    results = {}
    for device in itertools.product(*(range(sizes[name]) for name in used)):
        shards = (_shard(x, cuts, sizes, dict(zip(used, device))) for x, cuts in zip(operands, in_cuts))
        results[device] = regions[0](*shards)

    def joined(number: int, cuts: Sequence[Cut], device: Mapping[str, int]) -> Value:
        """Along a mesh axis that does not divide a result, the devices agree on it."""
        if not cuts:
            return results[tuple(device.get(name, 0) for name in used)][number]
        (axis, name), *rest = cuts
        return b.concatenate([joined(number, rest, {**device, name: i}) for i in range(sizes[name])], axis)

    return [joined(number, cuts, {}) for number, cuts in enumerate(out_cuts)]


def _axis_sizes(mesh: Any, meshes: Mapping[str, Any]) -> dict[str, int]:
    mesh = meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh
    return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}


def _cuts(sharding: Any, manual: set[str]) -> list[Cut]:
    """The body sees an array whole along the mesh axes that are not manual."""
    if any(sdy.AxisRefAttr(ref).name in manual for ref in sharding.unreduced_axes):
        raise Unlowerable(why_not("all_reduce"))
    axes = enumerate(sdy.DimensionShardingAttr(each).axes for each in sharding.dimension_shardings)
    return [(axis, name) for axis, refs in axes for ref in refs if (name := sdy.AxisRefAttr(ref).name) in manual]


def _shard(x: Value, cuts: Sequence[Cut], sizes: Mapping[str, int], device: Mapping[str, int]) -> Value:
    for axis, name in cuts:
        length = x.shape[axis] // sizes[name]
        x = b.slice_axis(x, axis, device[name] * length, (device[name] + 1) * length)
    return x


def _require_one(devices: int, name: str) -> None:
    if devices != 1:
        raise Unlowerable(why_not(name))


@lowers("all_reduce", "all_gather", "all_to_all", "reduce_scatter")
@lowers("SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")
def exchange(*operands: Value, devices: int, name: str) -> Sequence[Value]:
    """The custom calls stand around the body of a `shard_map` in exports from before `sdy.manual_computation`."""
    _require_one(devices, name)
    return operands


@lowers("collective_permute")
def collective_permute(x: Value, *, source_target_pairs: Array, devices: int, name: str) -> Value:
    _require_one(devices, name)
    return x if source_target_pairs.size else b.full(x.shape, 0, x.dtype)


@lowers("partition_id")
def partition_id(*, devices: int, name: str) -> Value:
    _require_one(devices, name)
    return constant(0, U32)
