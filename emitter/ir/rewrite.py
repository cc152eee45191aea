"""Programs, and the one engine that rewrites them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from jax2tflite.emitter.ir.graph import Value, make, on_behalf_of, walk


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    stands_for: Mapping[Hashable, Value] = dataclasses.field(default_factory=dict)
    """For results of the artifact's ops, the value that holds each. One that a pass fuses away drops out."""

    def values(self) -> list[Value]:
        return walk(self.outputs.values())

    def uses(self) -> Counter[Value]:
        return Counter([*self.outputs.values(), *(x for node in self.values() for x in node.inputs)])

    def with_values(self, new: Mapping[Value, Value]) -> Program:
        outputs = {name: new[x] for name, x in self.outputs.items()}
        return Program(self.inputs, outputs, {key: new[x] for key, x in self.stands_for.items() if x in new})


def rebuild(node: Value, inputs: Iterable[Value], **changes: object) -> Value:
    """The same op on other inputs, or with other attributes."""
    inputs = tuple(inputs)
    return node if inputs == node.inputs and not changes else make(node.op, *inputs, **node.attrs | changes)


def translate(program: Program, rule: Callable[[Value, list[Value]], Value]) -> Program:
    """Replace each value by `rule(value, its inputs' replacements)`."""
    new: dict[Value, Value] = {}
    for node in program.values():
        with on_behalf_of(node.origin):
            new[node] = rule(node, [new[x] for x in node.inputs])
    return program.with_values(new)


Uses = Callable[[Value], int]
Rule = Callable[[Value, Uses], Value | None]
"""Takes a value and a count of any value's uses. Returns an equal value, or None if it does not apply."""


def rewrite(program: Program, *rules: Rule) -> Program:
    """Visit each value, inputs first, and apply the rules to it and to what they make, until none matches."""
    before, after = program.uses(), Counter[Value]()
    final: dict[Value, Value] = {}

    def uses(x: Value) -> int:
        return after[x] or 1

    def settled(value: Value) -> Value:
        for node in walk([value], final.__contains__):
            better: Value | None = rebuild(node, (final[x] for x in node.inputs))
            if better is node:
                better = next((found for rule in rules if (found := rule(node, uses)) and found is not node), None)
            final[node] = settled(better) if better else node
        return final[value]

    def visit(node: Value, inputs: list[Value]) -> Value:
        value = settled(rebuild(node, inputs))
        # A value that takes the place of its own user loses that use, and gains the user's.
        after[value] += before[node] - inputs.count(value)
        return value

    return translate(program, visit)


def substitute(results: Sequence[Value], given: Mapping[Value, Value]) -> list[Value]:
    """`results` with other values in the place of some variables."""
    new = dict(given)
    for node in walk(results, lambda x: x in given or x.free.isdisjoint(given)):
        with on_behalf_of(node.origin):
            new[node] = rebuild(node, (new.get(x, x) for x in node.inputs))
    return [new.get(x, x) for x in results]
