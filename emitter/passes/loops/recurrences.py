"""Runs a linear recurrence, `state = A @ state + input`, as a blocked parallel scan.

Each block is run from zero, which leaves a shorter recurrence over the blocks. Solving that one recursively gives each
block's true initial state. IIR filters, moving averages and discounted returns are of this kind.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from jax2tflite.emitter.ir import Analysis, Array, Program, Value, Values, b, constant, dims, ops, substitute, walk
from jax2tflite.emitter.ir.dtypes import F32, I32
from jax2tflite.emitter.ir.loops import branch, fori_loop
from jax2tflite.emitter.passes.loops.induction import Counted, state_of, with_each_counted
from jax2tflite.emitter.passes.loops.stacks import stacks_of, vectorized

_BLOCK, _SYMBOLIC_LEVELS, _MIN_ITERATIONS, _MOST_STATE = 8, 3, 256, 256
"""With a larger state, the interpreter's overhead per iteration no longer outweighs the arithmetic."""
_NARROW, _ROW = 16, 64
"""A state narrower than this takes one product for each block, of about this many elements."""
_MOST_GAIN = 600
"""The most that the recurrence may amplify rounding errors, over the loop's length."""
_LEAST_HORIZON, _ANY_LENGTH = 1 << 16, 1 << 31
"""A loop of symbolic length needs a bounded gain for this many steps. A longer call runs the original loop."""
_LEAST_DECAY = 2**-11
"""A run-time factor must decay by this much, since its rounding error adds up over 1 / decay steps."""
_LARGEST_TOTAL = 2.0**100

_Additive = ops.Add | ops.Sub | ops.Neg | ops.Concatenate | ops.Pad | ops.UpdateSlice | ops.Select
_LinearUnary = ops.Movement | ops.Sum | ops.Cumsum


def scan_in_parallel(program: Program) -> Program:
    facts = Analysis(program)
    return with_each_counted(program, lambda counted: _solved(counted, facts))


def _solved(counted: Counted, facts: Analysis) -> Values | None:
    (loop, counter, iterations), stacks = counted, stacks_of(counted)
    state = {x: ends for x, ends in state_of(loop).items() if x is not counter and x not in stacks}
    is_short = dims.is_static([iterations]) and iterations < _MIN_ITERATIONS
    size = dims.estimate(sum(x.size for x in state))
    if is_short or not state or any(x.dtype != F32 for x in state) or size > _MOST_STATE:
        return None
    initial, following = map(list, zip(*state.values()))
    steps = walk(following, lambda x: x in state or x.free.isdisjoint(state))
    zeros = {x: b.full(x.shape, 0, F32) for x in state}
    is_linear = all(_is_linear(x, state) for x in steps)
    if not is_linear or not (inputs := vectorized(counted, substitute(following, zeros))):
        return None

    def over_time(parts: Values) -> Value:
        """As [elements, steps], padded by one step, so that the state before that step is the final state."""
        return b.pad_axis(b.concatenate([b.regroup(x, range(1, x.rank), [0]) for x in parts], 0), 1, 0, 1)

    first, added = b.concatenate([b.reshape(x, (x.size, 1)) for x in initial], 0), over_time(inputs)
    if (matrix := _matrix(steps, list(state), following)) is not None:
        horizon = _horizon(matrix, _ANY_LENGTH if dims.is_symbolic(iterations) else iterations)
        if horizon < (_LEAST_HORIZON if dims.is_symbolic(iterations) else iterations):
            return None
        is_safe = constant(iterations, I32) <= min(horizon, _ANY_LENGTH - 1)
        states = _with_matrix(matrix, first, added)
    elif len(state) == 1 and (factors := vectorized(counted, _factor(steps, *state, *following) or loop.variables)):
        sizes = abs(factors[0])
        is_short_sum = b.equal(sizes, 1) & (constant(iterations, I32) <= _MOST_GAIN**2)
        is_safe = b.reduce(ops.AllTrue, (sizes <= 1 - _LEAST_DECAY) | is_short_sum, range(sizes.rank))
        states = _states(over_time(factors), first, added)
    else:
        return None
    # The blocks' products would carry NaN or infinity back to earlier steps, so such a call runs the loop.
    for x in (x for x in (*initial, *inputs) if not facts(x).is_finite):
        is_safe &= b.reduce(ops.Sum, abs(x), range(x.rank)) <= _LARGEST_TOTAL

    before, last, offset = dict[Value, Value](), {counter: constant(iterations, counter.dtype)}, 0
    for x in state:
        own = b.reshape(b.swap_last(b.slice_axis(states, 0, offset, offset + x.size)), (iterations + 1, *x.shape))
        before[x] = b.slice_axis(own, 0, 0, iterations)
        last[x] = b.reshape(b.slice_axis(own, 0, iterations, iterations + 1), x.shape)
        offset += x.size
    if (rows := vectorized(counted, [b.squeeze(stack.row, 0) for stack in stacks.values()], before)) is None:
        return None
    last |= {x: stack.ordered(each) for (x, stack), each in zip(stacks.items(), rows)}
    return branch(is_safe, [last[x] for x in loop.variables], loop.results())


def _is_linear(node: Value, state: Mapping[Value, object]) -> bool:
    """Whether `node` is affine in the state, given that its inputs are."""
    reads = [not x.free.isdisjoint(state) for x in node.inputs]
    if node.dtype != F32:
        return False
    if isinstance(node, ops.Mul | ops.Matmul | ops.Div):
        return reads == [True, False] or (reads == [False, True] and not isinstance(node, ops.Div))
    return isinstance(node, _Additive | _LinearUnary)


def _is_term(node: Value, x: Value) -> bool:
    """Whether this input of a linear op is added or moved, and not a factor, a mask or an index."""
    return isinstance(node, _Additive) and x.dtype == F32


def _matrix(steps: Values, variables: Values, following: Values) -> Array | None:
    """The matrix A, if it is constant. It stays in float64, since rounding it would change the filter."""
    fixed = {x for node in steps for x in node.inputs if not _is_term(node, x)}.difference(steps, variables)
    sizes = (size for x in (*fixed, *steps, *variables) for size in x.shape)
    if any(x.known is None for x in fixed) or not dims.is_static(sizes):
        return None
    columns, ends = [], np.cumsum([x.size for x in variables])
    for unit in np.eye(ends[-1]):
        arrays = {x: part.reshape(x.shape) for x, part in zip(variables, np.split(unit, ends))}
        for node in steps:
            others = {x: np.zeros(x.shape) if _is_term(node, x) else x.data for x in node.inputs if x not in arrays}
            arrays[node] = node.evaluate(*(arrays[x] if x in arrays else others[x] for x in node.inputs))
        columns.append(np.concatenate([np.ravel(arrays.get(x, np.zeros(x.shape))) for x in following]))
    return np.stack(columns, 1)


def _factor(steps: Values, variable: Value, following: Value) -> list[Value] | None:
    """For a diagonal recurrence, in which each element depends only on itself, the factor of each element."""
    slopes = {variable: b.full(variable.shape, 1, F32)}
    for node in steps:
        if not isinstance(node, ops.Elementwise) or node.shape != variable.shape:
            return None
        slopes[node] = node.on(
            slopes.get(x) or (b.full(x.shape, 0, F32) if _is_term(node, x) else x) for x in node.inputs
        )
    return [slopes[following]] if following in slopes else None


@np.errstate(all="ignore")
def _horizon(matrix: Array, wanted: int) -> int:
    """For how many steps the gain stays within `_MOST_GAIN`: a power of two, sought no further than `wanted`."""
    horizon, power, squares = 1, matrix, np.eye(len(matrix))
    while horizon < wanted:
        power, squares = power @ power, squares + power @ squares @ power.T
        if not np.all(np.diag(squares) <= _MOST_GAIN**2):
            break
        horizon *= 2
    return horizon


@np.errstate(all="ignore")
def _with_matrix(matrix: Array, first: Value, added: Value) -> Value:
    """Solve with a constant matrix. Independent groups of elements, such as channels, get a matrix each."""
    touches = np.linalg.matrix_power((matrix != 0) | (matrix.T != 0) | np.eye(len(matrix), dtype=bool), len(matrix))
    if len(set(touches.sum(1))) > 1:
        touches[:] = True
    groups = np.argsort(touches.argmax(1), kind="stable").reshape(-1, touches[0].sum())
    first, added = (b.gather(x, constant(groups, I32)) for x in (first, added))
    states = _states(matrix[groups[:, :, None], groups[:, None]], first, added)
    return b.gather(b.regroup(states, [0, 1], [2]), constant(np.argsort(groups.ravel()), I32))


def _states(factor: Array | Value, first: Value, added: Value, level: int = 0) -> Value:
    """The state before each step, along the last axis. `factor` is a stack of matrices, or is as large as `added`."""
    *shape, length = added.shape

    def times(own: Callable[[Value], Value], state: Value) -> Value:
        return own(factor) * state if isinstance(factor, Value) else b.matmul(constant(factor, F32), state)

    if level == _SYMBOLIC_LEVELS if dims.is_symbolic(length) else length <= _BLOCK:

        def step(i: Value, state: Value, states: Value) -> list[Value]:
            def now(x: Value) -> Value:
                return b.gather(x, b.reshape(i, [1]), -1)

            return [times(now, state) + now(added), b.update_slice(states, state, [*[0] * len(shape), i])]

        return fori_loop(length, step, [first, b.full(added.shape, 0, F32)])[1]
    if not isinstance(factor, Value) and dims.product(shape) < _NARROW:
        return _by_products(factor, first, added, level)
    count = dims.ceil_div(length, _BLOCK)

    def at(place: int) -> Callable[[Value], Value]:
        """A function that picks this step of each block."""

        def pick(x: Value) -> Value:
            blocks = b.reshape(b.pad_axis(x, -1, 0, count * _BLOCK - length), (*shape, count, _BLOCK))
            return b.unstack(b.move_axis(blocks, -1, 0), 0)[place]

        return pick

    def run(state: Value, places: range) -> list[Value]:
        states = [state]
        for place in places:
            states.append(times(at(place), states[-1]) + at(place)(added))
        return states

    if isinstance(factor, Value):
        whole: Array | Value = math.prod((at(place)(factor) for place in range(1, _BLOCK)), start=at(0)(factor))
    else:
        whole = np.linalg.matrix_power(factor, _BLOCK)
    starts = _states(whole, first, run(at(0)(added), range(1, _BLOCK))[-1], level + 1)
    states = b.move_axis(b.stack(run(starts, range(_BLOCK - 1))), 0, -1)
    return b.slice_axis(b.reshape(states, (*shape, count * _BLOCK)), -1, 0, length)


def _by_products(matrices: Array, first: Value, added: Value, level: int) -> Value:
    """`_states` by matrix products, a block per row. Input j adds A^(i - j - 1) times itself to state i."""
    groups, size, length = added.shape
    block = min(_ROW // 4, max(_BLOCK, _ROW // size))
    count, places = dims.ceil_div(length, block), np.arange(block + 1)
    powers = np.stack([np.linalg.matrix_power(matrices, n) for n in places])
    lags = places[None] - places[:-1, None] - 1
    effects = np.where((lags >= 0)[..., None, None, None], powers[lags], 0).transpose(2, 4, 0, 3, 1)

    def times(x: Value, weights: Array) -> Value:
        return b.matmul(x, constant(weights.reshape(groups, x.shape[-1], -1), F32))

    rows = b.reshape(b.pad_axis(added, -1, 0, count * block - length), (groups, size, count, block))
    rows = b.regroup(rows, [0], [2], [1, 3])
    starts = _states(powers[-1], first, b.swap_last(times(rows, effects[..., -1])), level + 1)
    states = times(rows, effects[..., :-1]) + times(b.swap_last(starts), powers[:-1].transpose(1, 3, 2, 0))
    states = b.regroup(b.reshape(states, (groups, count, size, block)), [0], [2], [1, 3])
    return b.slice_axis(states, -1, 0, length)
