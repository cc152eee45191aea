"""Rewrites, for one CPU, the ops of an export for accelerators or for a mesh."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from jax2tflite.emitter.parity.reference import collectives, mlir
from jax2tflite.emitter.parity.reference.mlir import NotRunnable

MANUAL = "sdy.manual_computation"

_SHARDINGS = ("Sharding", "xla.sdy.FuncResultSharding", "sdy.sharding_constraint", "sdy.reshard")
_PLACEMENTS = ("annotate_device_placement", "LayoutConstraint")

Cuts = Sequence[Sequence[str]]
"""For each axis of an array, the mesh axes that divide it, the major one first."""


def is_redundant(op: Any) -> bool:
    """Whether the op is only a sharding or placement annotation."""
    return mlir.target(op) in (*_SHARDINGS, *_PLACEMENTS)


def adapt(op: Any) -> None:
    """Drops the op's sharding, and makes a sort stable."""
    for name in ("mhlo.sharding", "sdy.sharding"):
        if name in op.attributes:
            del op.attributes[name]
    if op.name == "stablehlo.sort":
        op.attributes["is_stable"] = ir.BoolAttr.get(True)


def shard_by_shard(op: Any, meshes: Mapping[str, Any], devices: int) -> list[Any]:
    """The results of a `shard_map`, from a copy of its body for each device."""
    exchanges = collectives.are_within(op)
    if exchanges and any(x.name == MANUAL for x in _ancestors(op)):
        raise NotRunnable("it holds collectives in a `shard_map` that is inside another")
    if devices > 1 and not all(x.type.has_static_shape for x in (*op.operands, *op.results)):
        raise NotRunnable("it holds a `shard_map` of symbolic shapes; pin them when you export it")
    manual = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
    inputs, outputs = (
        [sdy.TensorShardingAttr(each) for each in sdy.TensorShardingPerValueAttr(op.attributes[side]).shardings]
        for side in ("in_shardings", "out_shardings")
    )
    sizes: dict[str, int] = {}
    for sharding in inputs + outputs:
        mesh = sharding.mesh_or_ref
        axes = sdy.MeshAttr(meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh).axes
        sizes |= {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, axes) if exchanges or axis.name in manual}

    def cuts(sharding: Any) -> Cuts:
        refs = (sdy.DimensionShardingAttr(each).axes for each in sharding.dimension_shardings)
        return [[name for ref in each if (name := sdy.AxisRefAttr(ref).name) in manual] for each in refs]

    places = [dict(zip(sizes, coordinates)) for coordinates in itertools.product(*map(range, sizes.values()))]
    with ir.InsertionPoint(op):
        copies, wholes = [op.clone(ir.InsertionPoint(op)) for _ in places], [None] * len(outputs)
        for copy, device in zip(copies, places):
            for x, part, sharding in zip(op.operands, mlir.body(copy).arguments, inputs):
                corner = _corner(part.type.shape, cuts(sharding), sizes, device)
                part.replace_all_uses_with(_shard(x, part.type.shape, corner))
        for parts, device in zip(collectives.in_step([mlir.body(copy) for copy in copies], op, places), places):
            wholes = [
                _placed(part, whole, result.type, _corner(part.type.shape, cuts(sharding), sizes, device))
                for part, whole, result, sharding in zip(parts, wholes, op.results, outputs)
            ]
    for copy in copies:
        copy.erase()
    return wholes


def _ancestors(op: Any) -> list[Any]:
    return [] if op.parent is None else [op.parent, *_ancestors(op.parent)]


def _corner(shard: Sequence[int], cuts: Cuts, sizes: Mapping[str, int], device: Mapping[str, int]) -> list[int]:
    """Where a device's shard starts in the whole array."""
    return [
        length * sum(device[name] * math.prod(sizes[minor] for minor in names[i + 1 :]) for i, name in enumerate(names))
        for length, names in zip(shard, cuts)
    ]


def _shard(whole: Any, shape: Sequence[int], corner: Sequence[int]) -> Any:
    if whole.type.shape == shape:
        return whole
    return stablehlo.slice(whole, corner, [start + size for start, size in zip(corner, shape)], [1] * len(shape))


def _placed(part: Any, whole: Any, kind: Any, corner: Sequence[int]) -> Any:
    if part.type == kind:
        return part
    whole = mlir.zeros(kind) if whole is None else whole
    return stablehlo.dynamic_update_slice(whole, part, [mlir.integer(start) for start in corner])
