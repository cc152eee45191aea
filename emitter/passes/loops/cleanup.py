"""Removes dead state from loops and hoists work out of them. `ir.schedule` hoists loop-invariant values."""

from collections import defaultdict
from collections.abc import Mapping

from jax2tflite.emitter.ir import I32, Analysis, Program, Rules, Value, b, dims, ops, reachable, rule, walk
from jax2tflite.emitter.ir.ops import Activated, Add, Dense, Gather, Reshape, Result, Slice, While

_Kept = Mapping[Value, list[int]]


@rule
def hoist_input_projection(node: Dense) -> Value | None:
    """A scan's dense(xs[i]) becomes dense(xs)[i]: one large product in place of many thin ones."""
    match node.x:
        case (Gather() as step) | Reshape(Gather() as step) if step.shape[-1:] == node.x.shape[-1:]:
            xs, index = step.inputs
            is_counter = index.size == 1 and len(index.free) == 1 and all(x.dtype == I32 for x in index.free)
            is_pure = is_counter and all(x.size == 1 for x in walk([index], lambda x: not x.free))
            if is_pure and not xs.is_constant and index.free.isdisjoint(xs.free) and step.axis != xs.rank - 1:
                return b.reshape(step.replace(x=node.replace(x=xs)), node.shape)


def eliminate_dead_state(program: Program) -> Program:
    """Dead code elimination for loop variables, such as a scan's unused outputs, and for the results of branches."""
    used: dict[Value, set[int]] = defaultdict(set)
    for node in program.values:
        if isinstance(node, Result):
            used[node.control].add(node.index)
    kept = {x: _live_variables(x, indices) if isinstance(x, While) else sorted(indices) for x, indices in used.items()}
    return Rules(_without_dead_results, once=True)(program, kept=kept) if kept else program


@rule
def _without_dead_results(node: Result, *, original: Result, facts: Analysis, kept: _Kept) -> Value | None:
    if facts.originals.get(node.control) is not original.control:  # simplified to a result of something else
        return None
    state, fields = kept[original.control], node.control.fields
    fewer = {name: tuple(each[i] for i in state) for name, each in fields.items() if isinstance(each, tuple)}
    return Result(node.control.replace(**fewer), state.index(node.index))


def _live_variables(loop: While, used: set[int]) -> list[int]:
    following = dict(zip(loop.variables, loop.following))
    starts = [*loop.condition.free, *(loop.variables[i] for i in used)]
    live = reachable(starts, lambda x: following[x].free if x in following else ())
    return [i for i, variable in enumerate(loop.variables) if variable in live]


@rule
def merge_gate_additions(node: Add | Activated) -> Value | None:
    """A recurrent cell adds two projections gate by gate. Adding them whole takes fewer kernel dispatches."""
    match node:
        case Add(Slice(x) as gate, Slice(y) as other) | Activated(Slice(x) as gate, Slice(y) as other, ops.Add):
            is_alike = node.free and gate.attributes == other.attributes and x.shape == y.shape
            is_gate = is_alike and gate.shape[:-1] == x.shape[:-1] and dims.at_most(x.shape[-1], 4 * gate.shape[-1])
            return gate.replace(x=node.on([x, y])) if is_gate else None
