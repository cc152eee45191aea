"""The program for TF.js, which has fewer ops than TensorFlow, three types, and integers that compute as doubles."""

import numpy as np

from jax2tflite.emitter.formats.plain.layers import LAYERS
from jax2tflite.emitter.formats.plain.passes import PLAIN, finished, raw
from jax2tflite.emitter.ir import Program, Value, b, constant, dims, dtypes, ops, ranges, rule, translate
from jax2tflite.emitter.ir.dtypes import BOOL, F16, F32, I32, DType
from jax2tflite.emitter.ir.rounding import round_like
from jax2tflite.emitter.lowering.reduction import scan
from jax2tflite.emitter.passes.legalize import float_bits
from jax2tflite.schemas import Obstacle, Source, Unsupported

_Compared = ops.SegmentMax | ops.SegmentMin | ops.SegmentProduct

_EXACT_IN_A_DOUBLE = 2**53
_LARGEST_TABLE = 2**26
_NO_TYPE = "TF.js has no {} arithmetic. Keep to 32 bits, and pass a complex number as its two parts."
_NO_SCATTER = (
    f"TF.js can only scatter by adding, and doing this scatter by comparing takes over {_LARGEST_TABLE} elements. "
    "Scatter fewer rows at a time."
)


def adapt(program: Program) -> Program:
    _refuse(program)
    return finished(_retyped(program), {**PLAIN, **LAYERS, **_STEPS})


def tfjs_type(dtype: DType) -> DType | None:
    """The TF.js type that holds the values of `dtype`, or for uint32 its bits."""
    if dtypes.bits(dtype) > 32:
        return None
    return BOOL if dtype == BOOL else F32 if dtypes.is_float(dtype) else I32


def _refuse(program: Program) -> None:
    """A type is reported where it first appears, and not at every op that then carries it."""
    foreign = {name: x.dtype for name, x in program.inputs.items() if not tfjs_type(x.dtype)}
    obstacles = [Obstacle(op=f"the input {name}", reason=_NO_TYPE.format(dtype)) for name, dtype in foreign.items()]
    for node in program.values:
        computed = [x for x in node.inputs if not x.is_constant]
        if not tfjs_type(node.dtype) and node.inputs and all(tfjs_type(x.dtype) for x in computed):
            obstacles.append(_obstacle(node, _NO_TYPE.format(node.dtype)))
        if isinstance(node, _Compared) and dims.at_most(_LARGEST_TABLE + 1, node.shape[0] * node.inputs[0].size):
            obstacles.append(_obstacle(node, _NO_SCATTER))
    if not obstacles:  # constants and loop variables have no op of their own to blame
        obstacles = [_obstacle(x, _NO_TYPE.format(x.dtype)) for x in program.values if not tfjs_type(x.dtype)]
    if obstacles:
        raise Unsupported(obstacles)


def _obstacle(node: Value, reason: str) -> Obstacle:
    origin = node.origin
    return Obstacle(op=origin.op if origin else node.name, reason=reason, source=origin.source if origin else Source())


def _retyped(program: Program) -> Program:
    """Other types are left only in inputs, outputs and stored constants, next to a cast."""
    inputs = {x: ops.Input(x.shape, tfjs_type(x.dtype) or x.dtype) for x in program.inputs.values()}

    def visit(node: Value, operands: list[Value]) -> Value:
        dtype = tfjs_type(node.dtype) or node.dtype
        if isinstance(node, ops.Input):
            return inputs[node]
        if node.is_constant:
            return node if dtype == node.dtype else constant(node.data, dtype)
        if isinstance(node, ops.Cast):
            x = b.cast(operands[0], dtype)
            return round_like(x, F16) if node.dtype == F16 else x
        return b.bitcast(operands[0], dtype) if isinstance(node, ops.Bitcast) else node.on(operands)

    return Program({name: inputs[x] for name, x in program.inputs.items()}, translate(program, visit).outputs)


@rule
def _xor(node: ops.Xor) -> Value:
    """Looks up each hexadecimal digit in a table. The graph executor's only bitwise op, BitwiseAnd, throws in 4.22."""
    places = b.vector(16**n for n in range(8))
    first, second = (b.expand_dims(each, -1) // places % 16 for each in node.inputs)
    table = b.vector(p ^ q for p in range(16) for q in range(16))
    return b.reduce(ops.Sum, b.gather(table, first * 16 + second) * places, [-1])


@rule
def _shift_right(node: ops.ShiftRight) -> Value:
    """Divides twice, since 2**31 overflows int32."""
    powers = [constant([2 ** min(n, 30) for n in range(33)], I32), constant([1] * 31 + [2, 2], I32)]
    return node.x // b.gather(powers[0], node.y) // b.gather(powers[1], node.y)


@rule
def _bitcast(node: ops.Bitcast) -> Value:
    return float_bits.from_bits(node.x) if node.dtype == F32 else float_bits.to_bits(node.x)


@rule
def _by_comparing(node: _Compared) -> Value:
    belongs = b.equal(b.iota(node.count, 0, node.rank + 1), b.place_axes(node.segments, [1], node.rank + 1))
    spread = b.where(belongs, b.expand_dims(node.x, 0), ops.identity(node.repeats, node.dtype))
    return b.reduce(ops.REDUCTION_OF[node.repeats], spread, [1])


@rule
def _divide(node: ops.Div) -> Value | None:
    """Div floors integers, where it should truncate."""
    x, y = node.inputs
    return x // y + b.cast(b.not_equal(x % y, 0) & b.not_equal(x < 0, y < 0), I32) if node.dtype == I32 else None


@rule
def _matmul(node: ops.MatrixProduct) -> Value | None:
    """The kernel broadcasts a batch only if it is a single matrix."""

    def whole(each: Value) -> Value:
        return each if dims.product(each.shape[:-2]) == 1 else b.broadcast_to(each, node.shape[:-2] + each.shape[-2:])

    return node.on(map(whole, node.inputs))


@rule
def _product(node: ops.Product) -> Value | None:
    """Multiplies pairwise, so that integers wrap before they exceed a double's precision."""
    if node.dtype != I32:
        return None
    rows = b.regroup(node.x, node.axes, *([axis] for axis in b.other_axes(node.rank, node.axes)))
    (running,) = scan(lambda p, q: [p * q], [rows], 0)
    return b.reshape(b.slice_axis(running, 0, rows.shape[0] - 1, rows.shape[0]), node.shape)


@rule
def _multiply(node: ops.Mul) -> Value | None:
    """A large product loses its low bits, which are the ones that int32 keeps. So multiply by 16 bits at a time."""
    x, y = node.inputs
    if node.dtype != I32 or _magnitude(x) * _magnitude(y) <= _EXACT_IN_A_DOUBLE:
        return None
    upper = raw("Mul", node, x=raw("Mul", node, x=x, y=y // 2**16), y=constant(2**16, I32))
    return upper + raw("Mul", node, x=x, y=y % 2**16)


def _magnitude(x: Value) -> int:
    """A symbolic bound counts elements, of which a browser's tensor has far fewer than this."""
    return max(2**26 if dims.is_symbolic(end) else int(np.abs(end)) for end in ranges.bounds(x))


_STEPS = {
    "decompose ops that tfjs lacks": [_xor, _shift_right, _bitcast, _by_comparing],
    "decompose ops that differ in tfjs": [_divide, _matmul, _product],
    "multiply in halves": [_multiply],
}
