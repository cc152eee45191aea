"""The program for TF.js, which has fewer ops than TensorFlow, three types, and integers that compute as doubles."""

from __future__ import annotations

from typing import Any

import numpy as np

from jax2tflite.emitter.formats import float_bits
from jax2tflite.emitter.formats.layers import LAYERS
from jax2tflite.emitter.formats.plain import PLAIN
from jax2tflite.emitter.formats.raw import Rules, finished, raw
from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims, dtypes, ranges
from jax2tflite.emitter.ir.dtypes import BOOL, F16, F32, I32, DType
from jax2tflite.emitter.ir.graph import Value, constant, placeholder
from jax2tflite.emitter.ir.ops import REDUCTIONS, identity
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate
from jax2tflite.emitter.ir.rounding import round_like
from jax2tflite.emitter.lowering.reduction import scan
from jax2tflite.schemas.problem import Obstacle, Source, Unsupported

_EXACT_IN_A_DOUBLE = 2**53
_LARGEST_TABLE = 2**26
_NO_TYPE = "TF.js has no {} arithmetic. Keep to 32 bits, and pass a complex number as its two parts."
_NO_SCATTER = (
    f"TF.js can only scatter by adding, and doing this scatter by comparing takes over {_LARGEST_TABLE} elements. "
    "Scatter fewer rows at a time."
)


def adapt(program: Program) -> Program:
    _refuse(program)
    program = _retyped(program)
    return finished(program, PLAIN, *LAYERS, _MISSING, _DIFFERENT, {"mul": _multiply})


def held_as(dtype: DType) -> DType | None:
    """The TF.js type that holds the values of `dtype`, or for uint32 its bits."""
    if dtypes.bits(dtype) > 32:
        return None
    return BOOL if dtype == BOOL else F32 if dtypes.is_float(dtype) else I32


def _refuse(program: Program) -> None:
    """A type is reported where it first appears, and not at every op that then carries it."""
    obstacles = [
        Obstacle(op=f"the input {name}", reason=_NO_TYPE.format(x.dtype))
        for name, x in program.inputs.items()
        if not held_as(x.dtype)
    ]
    for node in program.values():
        computed = [x for x in node.inputs if not x.is_constant]
        if not held_as(node.dtype) and node.inputs and all(held_as(x.dtype) for x in computed):
            obstacles.append(_obstacle(node, _NO_TYPE.format(node.dtype)))
        if node.op in _COMPARED and dims.at_most(_LARGEST_TABLE + 1, node.shape[0] * node.inputs[0].size):
            obstacles.append(_obstacle(node, _NO_SCATTER))
    if not obstacles:  # constants and loop variables have no op of their own to blame
        obstacles = [_obstacle(x, _NO_TYPE.format(x.dtype)) for x in program.values() if not held_as(x.dtype)]
    if obstacles:
        raise Unsupported(obstacles)


def _obstacle(node: Value, reason: str) -> Obstacle:
    origin = node.origin
    return Obstacle(op=origin.op if origin else node.op, reason=reason, source=origin.source if origin else Source())


def _retyped(program: Program) -> Program:
    """Other types are left only in inputs, outputs and stored constants, next to a cast."""
    inputs = {x: placeholder("input", x.shape, held_as(x.dtype) or x.dtype) for x in program.inputs.values()}

    def visit(node: Value, operands: list[Value]) -> Value:
        dtype = held_as(node.dtype) or node.dtype
        if node.op == "input":
            return inputs[node]
        if node.is_constant:
            return node if dtype == node.dtype else constant(node.data, dtype)
        if node.op == "cast":
            x = b.cast(operands[0], dtype)
            return round_like(x, F16) if node.dtype == F16 else x
        return b.bitcast(operands[0], dtype) if node.op == "bitcast" else rebuild(node, operands)

    return Program({name: inputs[x] for name, x in program.inputs.items()}, translate(program, visit).outputs)


def _xor(node: Value, x: Value, y: Value) -> Value:
    """By looking up each hexadecimal digit. The graph executor's only bitwise op, BitwiseAnd, throws in 4.22."""
    places = b.vector(16**n for n in range(8))
    first, second = (b.expand_dims(each, -1) // places % 16 for each in (x, y))
    table = b.vector(p ^ q for p in range(16) for q in range(16))
    return b.reduce("sum", b.gather(table, first * 16 + second) * places, [-1])


def _shift_right(node: Value, x: Value, by: Value) -> Value:
    """In two steps at most, since int32 does not hold 2 to the 31."""
    powers = [constant([2 ** min(n, 30) for n in range(33)], I32), constant([1] * 31 + [2, 2], I32)]
    return x // b.gather(powers[0], by) // b.gather(powers[1], by)


def _by_comparing(node: Value, rows: Value, segments: Value, count: dims.Dim) -> Value:
    reduction = node.op.removeprefix("segment_")
    belongs = b.equal(b.iota(count, 0, rows.rank + 1), b.place_axes(segments, [1], rows.rank + 1))
    spread = b.where(belongs, b.expand_dims(rows, 0), identity(REDUCTIONS[reduction], rows.dtype))
    return b.reduce(reduction, spread, [1])


def _divide(node: Value, x: Value, y: Value, **_: Any) -> Value | None:
    """Div floors integers, where it should truncate."""
    if node.dtype != I32:
        return None
    return x // y + b.cast(b.not_equal(x % y, 0) & b.not_equal(x < 0, y < 0), I32)


def _floor_divide(node: Value, x: Value, y: Value) -> Value | None:
    """FloorDiv gives an integer, whatever it is given."""
    return b.floor(x / y) if node.dtype == F32 else None


def _matmul(node: Value, x: Value, y: Value, **_: Any) -> Value | None:
    """The kernel broadcasts a batch only if it is a single matrix."""

    def whole(each: Value) -> Value:
        return each if dims.product(each.shape[:-2]) == 1 else b.broadcast_to(each, node.shape[:-2] + each.shape[-2:])

    return rebuild(node, (whole(x), whole(y)))


def _product(node: Value, x: Value, axes: tuple[int, ...]) -> Value | None:
    """Pair by pair, so that integers wrap before they outgrow a double."""
    if node.dtype != I32:
        return None
    rows = b.regroup(x, axes, *([axis] for axis in b.other_axes(x.rank, axes)))
    (running,) = scan(lambda p, q: [p * q], [rows], 0)
    return b.reshape(b.slice_axis(running, 0, rows.shape[0] - 1, rows.shape[0]), node.shape)


def _multiply(node: Value, x: Value, y: Value, **_: Any) -> Value | None:
    """A large product loses its low bits, which are the ones that int32 keeps. So multiply by 16 bits at a time."""
    if node.dtype != I32 or _magnitude(x) * _magnitude(y) <= _EXACT_IN_A_DOUBLE:
        return None
    upper = raw("Mul", node, x=raw("Mul", node, x=x, y=y // 2**16), y=constant(2**16, I32))
    return upper + raw("Mul", node, x=x, y=y % 2**16)


def _magnitude(x: Value) -> int:
    """A symbolic bound counts elements, of which a browser's tensor has far fewer than this."""
    return max(2**26 if dims.is_symbolic(end) else int(np.abs(end)) for end in ranges.bounds(x))


_COMPARED = ("segment_max", "segment_min", "segment_product")
_MISSING: Rules = {
    "xor": _xor,
    "shift_right": _shift_right,
    "bitcast": lambda node, x, dtype: float_bits.from_bits(x) if dtype == F32 else float_bits.to_bits(x),
    **dict.fromkeys(_COMPARED, _by_comparing),
}
_DIFFERENT: Rules = {
    "div": _divide,
    "floor_div": _floor_divide,
    "matmul": _matmul,
    "product": _product,
    "square": lambda node, x: _multiply(node, x, x),
}
