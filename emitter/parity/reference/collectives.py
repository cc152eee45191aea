"""Rewrites the collectives of a `shard_map` as plain ops, between the copies of its body that stand for the devices."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.parity.reference import mlir

_NAMES = tuple(f"stablehlo.{name}" for name in ("all_", "collective_", "reduce_scatter", "partition_id"))

Places = Sequence[Mapping[str, int]]
"""Where each device is along each axis of the mesh."""


def are_within(op: Any) -> bool:
    return any(x.name.startswith(_NAMES) for x in mlir.within(op))


def in_step(blocks: Sequence[Any], before: Any, places: Places) -> list[list[Any]]:
    """Interleaves the ops of identical blocks in lockstep, and returns each block's results."""
    for ops in zip(*([x.operation for x in block.operations][:-1] for block in blocks)):
        if not are_within(ops[0]):
            for op in ops:
                op.move_before(before)
            continue
        with ir.InsertionPoint(before):
            is_loop = ops[0].name == "stablehlo.while"
            results = _one_loop(ops, places) if is_loop else [_received(ops, i, places) for i in range(len(ops))]
        mlir.substitute((x for op in ops for x in op.results), (x for own in results for x in own))
    return [list(mlir.terminator(block).operands) for block in blocks]


def _one_loop(loops: Sequence[Any], places: Places) -> list[list[Any]]:
    """A device whose own loop has ended keeps its state."""
    initial, count = [x for loop in loops for x in loop.operands], len(loops[0].operands)
    types = [x.type for x in initial]
    joint = stablehlo.WhileOp(types, initial)

    def inlined(copies: Sequence[Any], region: int, block: Any) -> list[list[Any]]:
        bodies = [mlir.body(loop, region) for loop in copies]
        mlir.substitute((x for body in bodies for x in body.arguments), block.arguments)
        return in_step(bodies, mlir.terminator(block), places)

    test, body = (region.blocks.append(*types) for region in joint.regions)
    for block in (test, body):
        stablehlo.ReturnOp([], ip=ir.InsertionPoint(block))
    copies = [loop.clone(ir.InsertionPoint(loop)) for loop in loops]
    with ir.InsertionPoint(mlir.terminator(test)):
        going = functools.reduce(stablehlo.or_, (x for (x,) in inlined(copies, 0, test)))
    with ir.InsertionPoint(mlir.terminator(body)):
        steps = zip(inlined(loops, 0, body), inlined(loops, 1, body))
        pairs = [(goes, x) for (goes,), own in steps for x in own]
        following = [stablehlo.select(goes, x, old) for (goes, x), old in zip(pairs, body.arguments)]
    mlir.return_instead(test, [going])
    mlir.return_instead(body, following)
    return [list(joint.results)[i * count : (i + 1) * count] for i in range(len(loops))]


def _received(ops: Sequence[Any], device: int, places: Places) -> list[Any]:
    op, name = ops[device], ops[device].name.removeprefix("stablehlo.")
    if name == "partition_id":
        return [mlir.converted(mlir.integer(device), op.result.type.element_type)]
    if name == "collective_permute":
        pairs = np.array(op.attributes["source_target_pairs"]).reshape(-1, 2)
        sent = [ops[source].operands[0] for source, target in pairs if target == device]
        return sent or [mlir.zeros(op.result.type)]
    if name not in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
        raise mlir.NotRunnable(f"it holds a `shard_map` whose devices meet in a {name}")
    group = _group(op.attributes["replica_groups"], device, places)

    def axis(attribute: str) -> int:
        return int(op.attributes[attribute].value)

    def part(x: Any, along: int) -> Any:
        start, stop = [0] * x.type.rank, list(x.type.shape)
        start[along], stop[along] = (stop[along] // len(group) * (group.index(device) + i) for i in range(2))
        return stablehlo.slice(x, start, stop, [1] * x.type.rank)

    def combined(x: Any, y: Any) -> Any:
        return ir.Operation.create(mlir.body(op).operations[0].operation.name, [x.type], [x, y]).result

    def result(xs: Sequence[Any]) -> Any:
        if name == "all_gather":
            return stablehlo.concatenate(xs, axis("all_gather_dim"))
        if name == "all_to_all":
            return stablehlo.concatenate([part(x, axis("split_dimension")) for x in xs], axis("concat_dimension"))
        total = functools.reduce(combined, xs)
        return total if name == "all_reduce" else part(total, axis("scatter_dimension"))

    return [result(xs) for xs in zip(*(ops[member].operands for member in group))]


def _group(groups: Any, device: int, places: Places) -> list[int]:
    """The groups are listed, or else are the lines of the mesh along some axes."""
    if not stablehlo.ReplicaGroupMeshAxesAttr.isinstance(groups):
        return next(list(each) for each in np.array(groups) if device in each)
    axes = [stablehlo.AxisRefAttr(ref).name for ref in ir.ArrayAttr(stablehlo.ReplicaGroupMeshAxesAttr(groups).axes)]
    others = places[device].keys() - axes
    members = (i for i, place in enumerate(places) if all(place[name] == places[device][name] for name in others))
    return sorted(members, key=lambda i: [places[i][name] for name in axes])
