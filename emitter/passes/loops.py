"""Takes work out of loops. What does not change between trips leaves by itself: see `ir.schedule`."""

from __future__ import annotations

from collections.abc import Sequence

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.control import Branch, Loop
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.graph import Value, make, walk
from jax2tflite.emitter.ir.rewrite import Program, Uses, rebuild, translate


def project_inputs_first(node: Value, _: Uses) -> Value | None:
    """A scan's dense(xs[i]) becomes dense(xs)[i]: one large product in place of many thin ones."""
    if node.op != "dense":
        return None
    x, weights, bias = node.inputs
    step = x.inputs[0] if x.op == "reshape" else x
    if step.op != "gather" or step.shape[-1:] != x.shape[-1:]:
        return None
    (xs, index), axis = step.inputs, step.attrs["axis"]
    counts_trips = index.size == 1 and len(index.free) == 1 and all(each.dtype == I32 for each in index.free)
    is_pure = counts_trips and all(each.size == 1 for each in walk([index], lambda each: not each.free))
    if not is_pure or xs.is_constant or not index.free.isdisjoint(xs.free) or axis == xs.rank - 1:
        return None
    return b.reshape(b.gather(rebuild(node, [xs, weights, bias]), index, axis), node.shape)


def drop_unused_state(program: Program) -> Program:
    """A scan's stacked outputs, for one, are often thrown away."""
    wanted: dict[Value, set[int]] = {}
    for node in program.values():
        if node.op == "result" and node.inputs[0].op == "while":
            wanted.setdefault(node.inputs[0], set()).add(node.attrs["index"])
    kept = {node: _needed(Loop.of(node.inputs), used) for node, used in wanted.items()}

    def visit(node: Value, inputs: list[Value]) -> Value:
        if node in kept:
            loop = Loop.of(inputs)
            initial, variables, following = ([part[i] for i in kept[node]] for part in (loop[0], loop[1], loop[3]))
            return make("while", *initial, *variables, loop.condition, *following)
        if node.op == "result" and node.inputs[0] in kept:
            return make("result", *inputs, index=kept[node.inputs[0]].index(node.attrs["index"]))
        return rebuild(node, inputs)

    return translate(program, visit)


def _needed(loop: Loop, used: set[int]) -> list[int]:
    while True:
        read = loop.condition.free.union(*(loop.following[i].free for i in used))
        more = {i for i, variable in enumerate(loop.variables) if variable in read} - used
        if not more:
            return sorted(used)
        used = used | more


def separate_results(program: Program) -> Program:
    """WHILE overwrites its state in order, so a swap would lose a value, and IF writes a repeated result only once.

    Such results are copied. Run it without simplification.
    """

    def own(results: Sequence[Value], variables: Sequence[Value] = ()) -> list[Value]:
        taken: list[Value] = []
        for position, x in enumerate(results):
            while not x.is_constant and (x in taken or (x in variables and x is not variables[position])):
                x = b.copy(x)
            taken.append(x)
        return taken

    def visit(node: Value, inputs: list[Value]) -> Value:
        if node.op == "if":
            branch = Branch.of(inputs)
            inputs = [branch.condition, *own(branch.if_true), *own(branch.if_false)]
        elif node.op == "while":
            loop = Loop.of(inputs)
            inputs = [*loop.initial, *loop.variables, loop.condition, *own(loop.following, loop.variables)]
        return rebuild(node, inputs)

    return translate(program, visit)
