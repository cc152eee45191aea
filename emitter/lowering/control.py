"""Loops and branches."""

from __future__ import annotations

from collections.abc import Sequence

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir.control import Branch, while_loop
from jax2tflite.emitter.ir.graph import Value
from jax2tflite.emitter.lowering.registry import Region, lowers


@lowers("while")
def loop(*initial: Value, regions: Sequence[Region]) -> list[Value]:
    """What the body passes on unchanged is not carried, so that weights and sizes stay known inside."""
    condition, body = regions
    changing = [i for i in range(len(initial)) if not body.returns_argument(i)]

    def whole(state: Sequence[Value]) -> list[Value]:
        now = dict(zip(changing, state))
        return [now.get(i, x) for i, x in enumerate(initial)]

    def step(*state: Value) -> list[Value]:
        following = body(*whole(state))
        return [following[i] for i in changing]

    return whole(while_loop(lambda *state: condition(*whole(state))[0], step, [initial[i] for i in changing]))


@lowers("case")
def case(index: Value, *, regions: Sequence[Region]) -> list[Value]:
    """An index out of range takes the last branch. One that cannot be taken, as another platform's, is not read."""
    tests = [b.equal(index, i) for i in range(len(regions) - 1)]
    last = next((i for i, test in enumerate(tests) if test.scalar), len(tests))
    results = regions[last]()
    for test, region in reversed(list(zip(tests[:last], regions))):
        if test.scalar is None:
            results = Branch(test, region(), results).results()
    return results


@lowers("if")
def if_else(condition: Value, *, regions: Sequence[Region]) -> list[Value]:
    return Branch(condition, regions[0](), regions[1]()).results()
