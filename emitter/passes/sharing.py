"""Keeps each weight in the file once, within a program and across signatures."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence, Set

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.content import fingerprint, same_elements, storage
from jax2tflite.emitter.ir.graph import Value
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate

Changeable = Callable[[Value], bool]
"""Whether a layer's weights can be changed without a second copy in the file."""


def _is_weight(x: Value) -> bool:
    return x.is_constant and not x.is_small


def merge_equal_weights(programs: Sequence[Program]) -> list[Program]:
    """A weight that equals an earlier one, or its transpose, becomes a view of that one."""
    seen: dict[Hashable, list[Value]] = defaultdict(list)

    def visit(node: Value, inputs: list[Value]) -> Value:
        if not _is_weight(node):
            return rebuild(node, inputs)
        for earlier in seen[fingerprint(node)]:
            if same_elements(earlier, node):
                return b.reshape(earlier, node.shape)
        is_matrix = sum(size != 1 for size in node.shape) == 2 and node.shape[-1] != 1 != node.shape[-2]
        for view in (node, b.swap_last(node)) if is_matrix else (node,):
            seen[fingerprint(view)].append(view)
        return node

    return [translate(program, visit) for program in programs]


def stored_twice(programs: Sequence[Program]) -> set[Hashable]:
    """The weights of which the programs hold more than one form."""
    forms = Counter(map(storage, {x for program in programs for x in program.values() if _is_weight(x)}))
    return {key for key, count in forms.items() if count > 1}


def changeable(program: Program, frozen: Set[Hashable]) -> Changeable:
    readers = Counter(storage(x) for node in program.values() for x in node.inputs if _is_weight(x))
    return lambda x: x.is_constant and (x.is_small or (readers[storage(x)] == 1 and storage(x) not in frozen))
