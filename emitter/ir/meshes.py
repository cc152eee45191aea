"""Lowers an SPMD program over a device mesh to one device, which does the work of them all."""

import functools
import operator

from jax2tflite.emitter.ir import Value, Values, b, walk, with_origin
from jax2tflite.emitter.ir.ops import Exchange, Result, Variable, While


def on_first_device(results: Values, shared: Values, devices: int) -> list[Value]:
    """Clones each value that varies between devices, once for each. `shared` are values known not to vary."""
    order = walk(results, set(shared).__contains__)
    varying, copies = _varying(order), dict[Value, Values]()
    ends: dict[Value, list[Values]] = {}

    def each(x: Value) -> Values:
        return copies.get(x) or [x] * devices

    for node in filter(varying.__contains__, order):
        with with_origin(node.origin):
            match node:
                case Exchange(x, _, rule):
                    copies[node] = [rule(each(x), device) for device in range(devices)]
                case Variable(shape, dtype):
                    copies[node] = [Variable(shape, dtype) for _ in range(devices)]
                case While():
                    parts = node.initial, node.variables, [node.condition], node.following
                    ends[node] = _in_lockstep(*([each(x) for x in part] for part in parts))
                case Result(While() as loop, index):
                    copies[node] = ends[loop][index]
                case _:
                    copies[node] = [node.on(inputs) for inputs in zip(*map(each, node.inputs))]
    return [each(x)[0] for x in results]


def _varying(order: Values) -> set[Value]:
    found, count = set[Value](), -1
    while count < (count := len(found)):
        for node in order:
            if isinstance(node, Exchange) or not found.isdisjoint(node.inputs):
                found.add(node)
            if isinstance(node, While):
                ends = zip(node.variables, node.initial, node.following)
                found.update(x for x, *others in ends if not found.isdisjoint([node.condition, *others]))
    return found


def _in_lockstep(
    initial: list[Values], variables: list[Values], conditions: list[Values], following: list[Values]
) -> list[Values]:
    """One loop for all devices, in which a device that has finished keeps its state. Values come per device."""
    (going,), state = conditions, dict[Value, tuple[Value, Value]]()
    for values in zip(variables, initial, following):
        for x, first, after, goes in zip(*values, going):
            state[x] = first, after if len(set(going)) == 1 else b.where(goes, after, x)
    firsts, afters = zip(*state.values())
    last = dict(zip(state, While(firsts, tuple(state), functools.reduce(operator.or_, going), afters).results()))
    return [[last[x] for x in own] for own in variables]
