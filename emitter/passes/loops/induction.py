"""Induction variable analysis for counted loops, such as those of `lax.scan` and `fori_loop`."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from jax2tflite.emitter.ir import Dim, Program, Rules, Value, Values, b, constant, dims, rule, substitute, with_origin
from jax2tflite.emitter.ir.dtypes import I32
from jax2tflite.emitter.ir.ops import Add, Less, Mul, Reshape, Result, Sub, Variable, While

State = dict[Value, tuple[Value, Value]]
"""For each variable of a loop, its initial and its next value."""


class Counted(NamedTuple):
    """A loop whose `counter` goes from 0 up to `iterations`, which is at least 1."""

    loop: While
    counter: Value
    iterations: Dim

    def affine(self, x: Value) -> tuple[Dim, Dim] | None:
        """The slope and the offset of `x`, if it is an affine function of the counter."""
        if x is self.counter or _number(x) is not None:
            return (1, 0) if x is self.counter else (0, _number(x))
        if isinstance(x, Reshape):
            return self.affine(x.x)
        if not isinstance(x, Add | Sub | Mul) or not (first := self.affine(x.x)) or not (last := self.affine(x.y)):
            return None
        if isinstance(x, Mul):
            return (first[0] * last[1], first[1] * last[1]) if last[0] == 0 else None
        sign = 1 if isinstance(x, Add) else -1
        return first[0] + sign * last[0], first[1] + sign * last[1]


def _number(x: Value) -> Dim | None:
    return None if x.dtype != I32 or x.size != 1 or (known := x.known) is None else known.item()


def _induction_variables(loop: While) -> dict[Value, Dim]:
    """The basic induction variables, each with the known step that an iteration adds to it."""
    pairs = ((x, after) for x, after in zip(loop.variables, loop.following) if isinstance(after, Add) and after.x is x)
    return {x: step for x, after in pairs if not x.rank and (step := _number(after.inputs[1])) is not None}


def _iteration_range(loop: While) -> tuple[Value, Dim, Dim] | None:
    """The induction variable that the condition tests, its initial value, and the number of iterations."""
    if not isinstance(loop.condition, Less) or _induction_variables(loop).get(counter := loop.condition.x) != 1:
        return None
    first, end = _number(loop.initial[loop.variables.index(counter)]), _number(loop.condition.y)
    return None if first is None or end is None or not dims.at_most(1, end - first) else (counter, first, end - first)


def counted(loop: While) -> Counted | None:
    return Counted(loop, span[0], span[2]) if (span := _iteration_range(loop)) and span[1] == 0 else None


def with_each_loop(program: Program, rewrite: Callable[[While], Values | None]) -> Program:
    """Rewrite each loop. `rewrite` returns new values for a loop's results, or None to keep the loop."""
    return Rules(_rewritten_result, once=True)(program, results=cache(rewrite))


def with_each_counted(program: Program, rewrite: Callable[[Counted], Values | None]) -> Program:
    return with_each_loop(program, lambda loop: rewrite(found) if (found := counted(loop)) else None)


@rule
def _rewritten_result(node: Result, *, results: Callable[[While], Values | None]) -> Value | None:
    with with_origin(node.control.origin):
        rewritten = results(node.control) if isinstance(node.control, While) else None
    return rewritten[node.index] if rewritten else None


def state_of(loop: While) -> State:
    return dict(zip(loop.variables, zip(loop.initial, loop.following)))


def loop_of(state: State, condition: Value) -> While:
    initial, following = zip(*state.values())
    return While(initial, tuple(state), condition, following)


def last_of(state: State, condition: Value) -> dict[Value, Value]:
    """Build the loop, and return each variable's final value."""
    return dict(zip(state, loop_of(state, condition).results()))


def canonicalize_counters(program: Program) -> Program:
    """Express all induction variables by one counter from 0, and drop the clamps that its range makes redundant."""
    return with_each_loop(program, _with_one_counter)


def _with_one_counter(loop: While) -> Values | None:
    if not (span := _iteration_range(loop)):
        return None
    state, steps, iterations = state_of(loop), _induction_variables(loop), span[2]

    def after(count: Value) -> dict[Value, Value]:
        return {x: count * step + state[x][0] for x, step in steps.items()}

    # The counter is in range in the body, but one past it in the condition. So a temporary variable has the bounds.
    counter, in_range = Variable((), I32), Variable((), I32)
    in_range.bounds = 0, iterations - 1
    rest = [x for x in state if x not in steps]
    following = substitute(substitute([state[x][1] for x in rest], after(in_range)), {in_range: counter})
    initial = (constant(0, I32), *(state[x][0] for x in rest))
    results = While(initial, (counter, *rest), counter < iterations, (counter + 1, *following)).results()
    last = after(constant(iterations, I32)) | dict(zip(rest, results[1:]))
    return [b.broadcast_to(last[x], x.shape) for x in loop.variables]
