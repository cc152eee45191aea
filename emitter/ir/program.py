"""Programs, and the traversals that rebuild a program or substitute values in it."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import cached_property
from typing import Self

from jax2tflite.emitter.ir.value import WORKSPACE, Value, walk, with_origin


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    stands_for: Mapping[Hashable, Value] = dataclasses.field(default_factory=dict)
    """Maps results of the artifact's ops to the values that hold them. A value that is fused away drops out."""
    tracked: Mapping[Value, Value] = dataclasses.field(default_factory=dict)
    """Likewise for values of an earlier form of this program, which the quantizer has analysed."""
    exclusive_weights: Set[Hashable] = frozenset()
    """The `content.storage` of each weight that only one op reads, and so can change without being stored twice."""
    is_finite: bool = False
    """Whether the compiler may assume that the outputs are finite, and that no sum, product or quotient overflows.

    Inputs are then assumed finite too, except those that the program tests for NaN.
    """
    is_strict: bool = False
    """Whether results must be right however the kernels treat NaN and infinity, and keep the sign of each zero."""
    has_dynamic_quantization: bool = False
    """Whether layers that rounded their inputs to int8 have become plain products, for kernels that round likewise."""
    least_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The lower bound of each symbolic dimension that the artifact constrains to be more than 1."""
    computed_sizes: Mapping[str, Value] = dataclasses.field(default_factory=dict)
    """The symbolic dimensions that no input's shape gives. Each is a positive int32 scalar, which no pass rewrites."""

    @cached_property
    def values(self) -> list[Value]:
        return walk(self.outputs.values())

    @cached_property
    def uses(self) -> Counter[Value]:
        return Counter([*self.outputs.values(), *(x for node in self.values for x in node.inputs)])

    @cached_property
    def users(self) -> Mapping[Value, list[Value]]:
        """The ops that read each value, once for each operand."""
        users = defaultdict(list)
        for node in self.values:
            for x in node.inputs:
                users[x].append(node)
        return users

    def with_values(self, new: Mapping[Value, Value]) -> Self:
        if all(new.get(x) is x for x in self.values):
            return self
        outputs = {name: new[x] for name, x in self.outputs.items()}
        stands_for = {key: new[x] for key, x in self.stands_for.items() if x in new}
        tracked = {key: new[x] for key, x in self.tracked.items() if x in new}
        return dataclasses.replace(self, outputs=outputs, stands_for=stands_for, tracked=tracked)


def translate(program: Program, visit: Callable[[Value, list[Value]], Value]) -> Program:
    """Replace each value by `visit(value, its inputs' replacements)`, which may have another type."""
    new: dict[Value, Value] = {}
    with with_origin(None):
        space = WORKSPACE.get()
        for node in program.values:
            space.origin = node.origin
            new[node] = visit(node, [new[x] for x in node.inputs])
    return program.with_values(new)


def substitute(results: Sequence[Value], given: Mapping[Value, Value]) -> list[Value]:
    """`results`, with each variable in `given` replaced by its value."""
    new = dict(given)
    for node in walk(results, lambda x: x in given or x.free.isdisjoint(given)):
        with with_origin(node.origin):
            new[node] = node.on(new.get(x, x) for x in node.inputs)
    return [new.get(x, x) for x in results]
