"""Loops and branches."""

from jax2tflite.emitter.ir import Value, Values, b
from jax2tflite.emitter.ir.loops import branch, while_loop
from jax2tflite.emitter.lowering.registry import Regions, lowers


@lowers("while")
def loop(*initial: Value, regions: Regions) -> list[Value]:
    """A loop-invariant operand is not carried, so that weights and sizes stay known inside the body."""
    condition, body = regions
    changing = [i for i in range(len(initial)) if not body.returns_argument(i)]

    def whole(state: Values) -> list[Value]:
        now = dict(zip(changing, state))
        return [now.get(i, x) for i, x in enumerate(initial)]

    def step(*state: Value) -> list[Value]:
        following = body(*whole(state))
        return [following[i] for i in changing]

    return whole(while_loop(lambda *state: condition(*whole(state))[0], step, [initial[i] for i in changing]))


@lowers("case")
def case(index: Value, *, regions: Regions) -> list[Value]:
    """An index out of range takes the last branch. A dead branch, such as another platform's, is not lowered."""
    tests = [b.equal(index, i) for i in range(len(regions) - 1)]
    last = next((i for i, test in enumerate(tests) if test.scalar), len(tests))
    results = regions[last]()
    for test, region in reversed(list(zip(tests[:last], regions))):
        if test.scalar is None:
            results = branch(test, region(), results)
    return results


@lowers("if")
def if_else(condition: Value, *, regions: Regions) -> list[Value]:
    return branch(condition, regions[0](), regions[1]())
