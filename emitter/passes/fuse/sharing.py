"""Keeps each weight in the file once, within a program and across signatures."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set

from jax2tflite.emitter.ir import Program, Rules, Value, b, rule
from jax2tflite.emitter.ir.content import fingerprint, same_elements, storage
from jax2tflite.emitter.ir.ops import Constant
from jax2tflite.emitter.passes.driver import Pass, run
from jax2tflite.schemas import Options


def _is_weight(x: Value) -> bool:
    return x.is_constant and not x.is_small


def deduplicate_weights(programs: Sequence[Program]) -> list[Program]:
    """A weight that equals an earlier one, or its transpose, becomes a view of that one."""
    seen: dict[Hashable, list[Value]] = defaultdict(list)
    return [Rules(_duplicate_weight, once=True)(program, seen=seen) for program in programs]


@rule
def _duplicate_weight(node: Constant, *, seen: Mapping[Hashable, list[Value]]) -> Value | None:
    if node.is_small:
        return None
    for earlier in seen[fingerprint(node)]:
        if same_elements(earlier, node):
            return b.reshape(earlier, node.shape)
    is_matrix = sum(size != 1 for size in node.shape) == 2 and node.shape[-1] != 1 != node.shape[-2]
    for view in (node, b.swap_last(node)) if is_matrix else (node,):
        seen[fingerprint(view)].append(view)
    return None


def find_exclusive_weights(folding: Sequence[Pass], programs: Sequence[Program], options: Options) -> list[Program]:
    """Mark the weights that only one op reads, except any that `folding` would leave in two forms across programs."""

    def annotated(program: Program, frozen: Set[Hashable]) -> Program:
        users = Counter(storage(x) for node in program.values for x in node.inputs if _is_weight(x))
        return dataclasses.replace(program, exclusive_weights={key for key, n in users.items() if n == 1} - frozen)

    tried = run(folding, [annotated(program, set()) for program in programs], options) if programs[1:] else []
    forms = Counter(map(storage, {x for program in tried for x in program.values if _is_weight(x)}))
    return [annotated(program, {key for key, count in forms.items() if count > 1}) for program in programs]


def can_change(weights: Value, program: Program) -> bool:
    """Whether a layer's weights can be changed without a second copy in the file."""
    return weights.is_constant and (weights.is_small or storage(weights) in program.exclusive_weights)
