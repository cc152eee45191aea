"""Store sinking: moves a loop's writes to a buffer after the loop, where they become one scatter."""

from jax2tflite.emitter.ir import BOOL, Program, Value, Values, b, constant, dims, rule
from jax2tflite.emitter.ir.loops import branch
from jax2tflite.emitter.ir.ops import If, Result, Scatter, Select, UpdateSlice
from jax2tflite.emitter.lowering.combiners import REPLACE
from jax2tflite.emitter.lowering.scatter import expanded
from jax2tflite.emitter.passes.loops.induction import Counted, last_of, state_of, with_each_counted
from jax2tflite.emitter.passes.loops.stacks import stacking, stacks_of, vectorized

_LEAST_BUFFER, _LEAST_SHARE, _MOST_STACKED = 1 << 12, 16, 1 << 24


@rule
def expand_scatter(node: Scatter) -> Value:
    return expanded(node)


def as_scatter(node: Value) -> Scatter | None:
    if not isinstance(node, UpdateSlice):
        return node if isinstance(node, Scatter) and node.axes else None
    x, update, start = node.inputs
    room = {axis: size - own for axis, (size, own) in enumerate(zip(x.shape, update.shape)) if size != own}
    starts = tuple(b.clip(b.unstack(start, 0)[axis], 0, most) for axis, most in room.items())
    return Scatter(x, update, constant(True, BOOL), starts, tuple(room), REPLACE)


@rule
def conditional_write(node: Select | Result) -> Value | None:
    """A choice between a buffer and an updated copy of it becomes a predicated write."""
    match node:
        case Select(condition, yes, no) if condition.size == 1:
            pass
        case Result(If(condition, if_true, if_false), index):
            yes, no = if_true[index], if_false[index]
        case _:
            return None
    for changed, same, when in ((yes, no, condition), (no, yes, ~condition)):
        if same.free and not same.is_small and (write := as_scatter(changed)) and write.x is same:
            nothing = [b.full(x.shape, 0, x.dtype) for x in write.inputs[1:]]
            return write.on([same, *branch(b.reshape(when, ()), write.inputs[1:], nothing)])
    return None


def sink_writes(program: Program) -> Program:
    """Sink the writes to each buffer that its loop never reads."""
    return with_each_counted(program, _with_sunk_writes)


def _only_writes(counted: Counted, buffer: Value) -> list[Scatter]:
    """An iteration's writes to the buffer, if it never reads it and there is one write, or several that commute."""
    state, writes = state_of(counted.loop), list[Scatter]()
    version = state.pop(buffer)[1]
    while write := as_scatter(version):
        writes, version = [write, *writes], write.x
    rest = [*(after for _, after in state.values()), *(x for write in writes for x in write.inputs[1:])]
    combines = {write.combine for write in writes}
    commute = len(writes) == 1 or (len(combines) == 1 and REPLACE not in combines)
    return writes if version is buffer and commute and not any(buffer in x.free for x in rest) else []


def _with_sunk_writes(counted: Counted) -> Values | None:
    loop, stacks, state = counted.loop, stacks_of(counted), state_of(counted.loop)
    buffers = {x: writes for x in loop.variables if x not in stacks and (writes := _only_writes(counted, x))}
    buffers = {x: writes for x, writes in buffers.items() if all(_is_profitable(counted, each) for each in writes)}
    if not buffers:
        return None
    operands = {x: stacking(counted, x) for writes in buffers.values() for write in writes for x in write.inputs[1:]}
    carried = {x: ends for x, ends in state.items() if x not in buffers}
    last = last_of(carried | {x: ends for stack in operands.values() for x, ends in stack.items()}, loop.condition)
    for x, writes in buffers.items():
        last[x] = state[x][0]
        for write in writes:
            every = write.on([last[x], *(last[next(iter(operands[each]))] for each in write.inputs[1:])])
            last[x] = _coalesced(counted, write, every) or every
    return [last[x] for x in loop.variables]


def _is_profitable(counted: Counted, write: Scatter) -> bool:
    buffer, update = dims.estimate(write.size), dims.estimate(write.updates.size)
    is_large = dims.is_symbolic(write.size) or buffer >= max(_LEAST_BUFFER, _LEAST_SHARE * update)
    fits_memory = dims.estimate(counted.iterations) * update <= max(_MOST_STACKED, 2 * buffer)
    return fits_memory and (is_large or vectorized(counted, write.inputs[1:]) is not None)


def _coalesced(counted: Counted, write: Scatter, every: Value) -> Value | None:
    """Writes to adjacent windows along an axis become one write."""
    if write.combine is not REPLACE or write.fits.size != 1 or not write.fits.scalar or len(write.axes) != 1:
        return None
    (axis,), (x, updates), iterations = write.axes, every.inputs[:2], counted.iterations
    length, (slope, offset) = write.window[axis], counted.affine(write.starts[0]) or (None, None)
    if slope not in (length, -length):
        return None
    windows = b.reshape(updates, (iterations, *write.window))
    windows = b.move_axis(windows if slope == length else b.reverse(windows, 0), 0, axis)
    first = offset if slope == length else offset + slope * (iterations - 1)
    joined = b.reshape(windows, dims.replaced(write.window, axis, iterations * length))
    return b.update_slice(x, joined, dims.replaced((0,) * x.rank, axis, first))
