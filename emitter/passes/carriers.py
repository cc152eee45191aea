"""Puts every value in one of the four types that the kernels compute in: bool, int32, int64 and float32.

| Type | Carried as |
| Integers under 32 bits | Their value, in int32 |
| uint32, uint64 | Their bits, in int32 and int64 |
| Floats under 32 bits | float32. See `_Carriers.exact` for when it is rounded |
| float64 | Its bits in int64, so that it can be moved; or float32, if the user chose to narrow |
"""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dtypes, ranges
from jax2tflite.emitter.ir.dtypes import BOOL, CARRIERS, F32, F64, I32, I64, DType
from jax2tflite.emitter.ir.graph import OPS, Value, apply, constant, on_behalf_of, placeholder
from jax2tflite.emitter.ir.ops import MOVEMENT
from jax2tflite.emitter.ir.rewrite import Program, rebuild, translate
from jax2tflite.emitter.ir.rounding import round_like
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import Obstacle, Unsupported

_PASSIVE = {"select", "while", "if", "result", *MOVEMENT}
_PICKING = {"maximum", "minimum", "max", "min", "segment_max", "segment_min"}
_ORDERING = {"less", "less_equal", "argmax", "argmin", "top_k"}
_SENSITIVE = {"equal", "not_equal", "floor", "ceil", "round", "floor_mod", *_ORDERING}
_NEVER_ROUNDS = {"neg", "abs", "sign", "max_pool", "floor", "ceil", "round", *_PASSIVE, *_PICKING}
_NO_FLOAT64 = "TFLite has no float64 arithmetic. Pass `float64=narrow` to compute it in float32, or export without x64."


def is_plain_elementwise(node: Value) -> bool:
    """Whether other ops may move across it. Few kernels take the types beyond a cast at the model's edge."""
    return node.op in OPS and OPS[node.op].elementwise and all(x.dtype in CARRIERS for x in (node, *node.inputs))


def to_carriers(program: Program, options: Options) -> Program:
    carriers = _Carriers(options)
    carried = translate(program, carriers.carry)
    if carriers.obstacles:
        raise Unsupported(carriers.obstacles)
    outputs = {}
    for name, x in program.outputs.items():
        with on_behalf_of(x.origin):
            outputs[name] = carriers.unloaded(carried.outputs[name], x.dtype)
    return Program(program.inputs, outputs, carried.stands_for)


def keep_edge_types_at_the_edge(program: Program, options: Options) -> Program:
    """Few kernels take the types beyond an input's or output's cast. Run this without simplification.

    Simplification moves a broadcast past such a cast, so it is moved back. The TFLite converter moves broadcasts and
    gathers past one too, unless an op that it cannot see through stands in the way.
    """
    carriers, shielded = _Carriers(options), options.backend == "tf"

    def visit(node: Value, inputs: list[Value]) -> Value:
        if node.op == "broadcast" and node.dtype not in CARRIERS:
            spread = rebuild(node, map(carriers.loaded, inputs))
            return carriers.unloaded(b.copy(spread) if shielded else spread, node.dtype)
        if shielded and node.op == "gather" and inputs[0].op == "cast" and inputs[0].inputs[0].dtype not in CARRIERS:
            inputs[0] = inputs[0] * 1
        return rebuild(node, inputs)

    return translate(program, visit)


class _Carriers:
    def __init__(self, options: Options) -> None:
        self.strict, self.narrow = options.numerics == "strict", options.float64 == "narrow"
        self.unrounded: dict[Value, bool] = {}
        """Narrow floats whose carrier has more bits than they do, and whether a cast asked to drop those."""
        self.obstacles: list[Obstacle] = []

    def carrier(self, dtype: DType) -> DType:
        if dtype == BOOL or dtypes.is_complex(dtype):
            return dtype
        if dtypes.is_float(dtype) and (dtype != F64 or self.narrow):
            return F32
        return I64 if dtypes.bits(dtype) == 64 else I32

    def loaded(self, x: Value) -> Value:
        carrier = self.carrier(x.dtype)
        return b.bitcast(x, carrier) if dtypes.bits(x.dtype) == dtypes.bits(carrier) else b.cast(x, carrier)

    def unloaded(self, x: Value, dtype: DType) -> Value:
        return b.bitcast(x, dtype) if dtypes.bits(x.dtype) == dtypes.bits(dtype) else b.cast(x, dtype)

    def exact(self, node: Value, x: Value) -> Value:
        """Like XLA, keep the excess precision of half types through arithmetic, and round where it would show."""
        return round_like(x, node.dtype) if node in self.unrounded else x

    def carry(self, node: Value, inputs: list[Value]) -> Value:
        if node.is_constant and dtypes.is_integer(node.dtype) and dtypes.bits(node.dtype) < 8:
            return self.loaded(constant(node.data, dtypes.in_model(node.dtype)))
        if node.op in ("input", "constant", "sizes", "iota"):
            return self.loaded(node)
        if node.op in ("real", "imag"):
            return self.loaded(rebuild(node, inputs))
        if node.op == "variable":
            result = placeholder("variable", node.shape, self.carrier(node.dtype))
        elif node.op == "bitcast" and dtypes.is_complex(node.dtype):
            return b.bitcast(self.unloaded(inputs[0], dtypes.part(node.dtype)), node.dtype)
        elif not self.can_compute(node):
            assert node.origin, node
            self.obstacles.append(Obstacle(op=node.origin.op, reason=_NO_FLOAT64, source=node.origin.source))
            return placeholder("input", node.shape, self.carrier(node.dtype))
        elif node.op == "cast":
            result = self.converted(node.inputs[0], inputs[0], node.dtype)
        elif node.op == "bitcast":
            result = self.loaded(b.bitcast(self.unloaded(inputs[0], node.inputs[0].dtype), node.dtype))
        elif dtypes.is_integer(node.inputs[0].dtype) and node.op not in _PASSIVE:
            result = _on_integers(node, inputs)
        else:
            result = rebuild(node, map(self.exact, node.inputs, inputs) if node.op in _SENSITIVE else inputs)
        return self.settled(node, result) if dtypes.is_narrow_float(node.dtype) else result

    def can_compute(self, node: Value) -> bool:
        types = {node.dtype, *(x.dtype for x in node.inputs)}
        if self.narrow or F64 not in types or node.op in _PASSIVE or node.op == "bitcast":
            return True
        return node.op == "cast" and (node.dtype == F64 or dtypes.is_float(node.dtype))

    def settled(self, node: Value, result: Value) -> Value:
        """Round a narrow float now, or note that it is still to be rounded."""
        eager = self.strict or dtypes.bits(node.dtype) < 16
        if node.op in ("variable", "result"):
            if not eager:
                self.unrounded[node] = False
        elif node.op in _NEVER_ROUNDS:
            if found := [self.unrounded[x] for x in node.inputs if x in self.unrounded]:
                self.unrounded[node] = any(found)
        elif eager:
            return round_like(result, node.dtype)
        else:
            self.unrounded[node] = node.op == "cast"
        return result

    def converted(self, source: Value, x: Value, dtype: DType) -> Value:
        if self.unrounded.get(source) or not dtypes.is_float(dtype):
            x = self.exact(source, x)
        if dtype == BOOL:
            return b.not_equal(x, 0)
        if source.dtype == F64 and not self.narrow:
            return b.cast(b.bitcast(x, F64), F32)
        if dtypes.is_float(source.dtype) and dtypes.is_integer(dtype):
            return _saturated(b.where(b.is_nan(x), 0, x) if self.strict else x, dtype)
        if (
            source.dtype == dtypes.U32
            and _uses_top_bit(source)
            and not (dtypes.is_integer(dtype) and dtypes.bits(dtype) <= 32)
        ):
            x = b.cast(x, I64) % 2**32
        if dtypes.is_integer(dtype):
            return _wrapped(b.cast(x, self.carrier(dtype)), dtype)
        real = F64 if dtype == F64 and not self.narrow else F32
        if source.dtype == dtypes.U64 and _uses_top_bit(source) and real == F32:
            return b.cast(x, F32) + b.where(x < 0, 2.0**64, 0)
        return self.loaded(b.cast(x, real))


def _uses_top_bit(x: Value) -> bool:
    """Whether the carrier of an unsigned value can be negative."""
    return x.dtype in (dtypes.U32, dtypes.U64) and not ranges.within(x, 0, dtypes.limits(x.dtype)[1] // 2)


def _wrapped(x: Value, dtype: DType) -> Value:
    low, high = dtypes.limits(dtype)
    if dtypes.bits(dtype) >= 32 or ranges.within(x, low, high):
        return x
    return (x - low) % (high - low + 1) + low


def _saturated(x: Value, dtype: DType) -> Value:
    """A float as an integer. Runtimes disagree on what is out of range, so nothing is."""
    low, high = dtypes.limits(dtype)
    if dtypes.bits(dtype) < 32:
        return b.clip(b.cast(b.clip(x, low, high), I32), low, high)
    if dtype == dtypes.U32:
        return b.cast(b.clip(_saturated(x, I64), low, high), I32)
    if dtype == dtypes.U64:
        upper = b.where(x >= 2.0**64, -1, _saturated(x - 2.0**64, I64))
        return b.where(x >= 2.0**63, upper, b.maximum(_saturated(x, I64), 0))
    below_high = np.nextafter(np.float32(high + 1), np.float32(0))
    return b.where(x > below_high, high, b.cast(b.clip(x, float(low), below_high), dtype))


def _on_integers(node: Value, inputs: list[Value]) -> Value:
    data = node.inputs[:1] if node.op.startswith("segment") else node.inputs
    if any(map(_uses_top_bit, data)):
        least = dtypes.limits(inputs[0].dtype)[0]  # adding it turns unsigned order into signed order
        if node.op in _ORDERING | _PICKING:
            result = rebuild(node, [*(x + least for x in inputs[: len(data)]), *inputs[len(data) :]])
            return result + least if node.op in _PICKING else result
        if node.op == "shift_right":
            return apply("shift_right_unsigned", *inputs)
        if node.op in ("div", "floor_div", "floor_mod"):
            x, y = inputs
            return x - _unsigned_quotient(x, y) * y if node.op == "floor_mod" else _unsigned_quotient(x, y)
        if node.op == "abs":
            return inputs[0]
    result = rebuild(node, inputs)
    stays_in_range = node.op in ("floor_mod", "shift_right", "and", "or", "xor", *_PICKING) or node.dtype == BOOL
    return result if stays_in_range else _wrapped(result, node.dtype)


def _unsigned_quotient(x: Value, y: Value) -> Value:
    """Half the dividend fits a signed division, whose double is then at most 1 short."""
    least = dtypes.limits(x.dtype)[0]
    quotient = b.where(y < 0, 0, apply("shift_right_unsigned", x, 1) / b.maximum(y, 1) * 2)
    return quotient + b.cast(x - quotient * y + least >= y + least, x.dtype)
