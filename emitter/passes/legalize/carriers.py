"""Type legalization: each value moves to a carrier type, one that kernels compute in: bool, int32, int64 or float32.

| Type | Carried as |
| Integers under 32 bits | Their value, in int32 |
| uint32, uint64 | Their bits, in int32 and int64 |
| Floats under 32 bits | float32. See `_Carriers.exact` for when it is rounded |
| float64 | Its bits in int64, so that it can be moved; or float32, if the user chose to narrow |
"""

import dataclasses

import numpy as np

from jax2tflite.emitter.ir import Program, Value, apply, b, constant, dtypes, ops, ranges, rule, translate, with_origin
from jax2tflite.emitter.ir.dtypes import BOOL, CARRIERS, F32, F64, I32, I64, DType
from jax2tflite.emitter.ir.rounding import round_like
from jax2tflite.emitter.passes.legalize.narrowing import narrowed_bits, narrowed_constant
from jax2tflite.schemas import Obstacle, Options, Unsupported

_Passive = ops.Select | ops.Control | ops.Result | ops.Movement
_Picking = ops.Maximum | ops.Minimum | ops.Max | ops.Min | ops.SegmentMax | ops.SegmentMin
_Ordering = ops.Less | ops.LessEqual | ops.Position | ops.TopK
_Rounding = ops.Floor | ops.Ceil | ops.Round
_Sensitive = ops.Comparison | ops.FloorMod | ops.Sin | ops.Cos | ops.Pow | _Rounding | _Ordering
_NeverRounds = ops.Neg | ops.Abs | ops.Sign | ops.MaxPool | _Rounding | _Passive | _Picking
_NO_FLOAT64 = "TFLite has no float64 arithmetic. Pass `float64=narrow` to compute it in float32, or export without x64."


def is_in_carriers(node: Value) -> bool:
    """False for a cast of a model input or output. No op may move across one, since few kernels take other types."""
    return all(x.dtype in CARRIERS for x in (node, *node.inputs))


def legalize_types(program: Program, options: Options) -> Program:
    carriers = _Carriers(options)
    carried = translate(program, carriers.carry)
    if carriers.obstacles:
        raise Unsupported(carriers.obstacles)
    outputs = {}
    for name, x in program.outputs.items():
        with with_origin(x.origin):
            outputs[name] = carriers.as_type(carried.outputs[name], x.dtype)
    return dataclasses.replace(carried, outputs=outputs)


@rule
def broadcast_in_a_carrier(node: ops.Broadcast, *, options: Options) -> Value | None:
    """Simplification sinks a broadcast below an output's cast, to a type that its kernel may not take. Undo that."""
    carriers = _Carriers(options)
    return None if node.dtype in CARRIERS else carriers.as_type(node.replace(x=carriers.to_carrier(node.x)), node.dtype)


class _Carriers:
    def __init__(self, options: Options) -> None:
        self.strict, self.narrow = options.numerics == "strict", options.float64 == "narrow"
        self.unrounded: dict[Value, bool] = {}
        """Narrow floats with excess precision in their carrier, and whether an explicit cast asked to round it."""
        self.obstacles: list[Obstacle] = []

    def carrier(self, dtype: DType) -> DType:
        if dtype == BOOL or dtypes.is_complex(dtype):
            return dtype
        if dtypes.is_float(dtype) and (dtype != F64 or self.narrow):
            return F32
        return I64 if dtypes.bits(dtype) == 64 else I32

    def to_carrier(self, x: Value) -> Value:
        return self.as_type(x, self.carrier(x.dtype))

    def as_type(self, x: Value, dtype: DType) -> Value:
        return b.bitcast(x, dtype) if dtypes.bits(x.dtype) == dtypes.bits(dtype) else b.cast(x, dtype)

    def exact(self, node: Value, x: Value) -> Value:
        """Like XLA, keep the excess precision of half types through arithmetic, and round where it would show."""
        return round_like(x, node.dtype) if node in self.unrounded else x

    def carry(self, node: Value, inputs: list[Value]) -> Value:
        if node.is_constant and dtypes.is_integer(node.dtype) and dtypes.bits(node.dtype) < 8:
            return self.to_carrier(constant(node.data, dtypes.in_model(node.dtype)))
        if node.is_constant and node.dtype == F64 and self.narrow:
            return narrowed_constant(node)
        if isinstance(node, ops.Input | ops.Unknown | ops.Constant | ops.Sizes | ops.Iota):
            return self.to_carrier(node)
        if isinstance(node, ops.Part):
            return self.to_carrier(node.on(inputs))
        if isinstance(node, ops.Variable):
            result: Value = ops.Variable(node.shape, self.carrier(node.dtype))
        elif isinstance(node, ops.Bitcast) and dtypes.is_complex(node.dtype):
            return b.bitcast(self.as_type(inputs[0], dtypes.part(node.dtype)), node.dtype)
        elif not self.can_compute(node):
            assert node.origin, node
            self.obstacles.append(Obstacle(op=node.origin.op, reason=_NO_FLOAT64, source=node.origin.source))
            return ops.Unknown(node.shape, self.carrier(node.dtype))
        elif isinstance(node, ops.Cast):
            result = self.converted(node.inputs[0], inputs[0], node.dtype)
        elif isinstance(node, ops.Bitcast) and node.dtype == F64 and self.narrow:
            result = narrowed_bits(inputs[0])
        elif isinstance(node, ops.Bitcast):
            result = self.to_carrier(b.bitcast(self.as_type(inputs[0], node.inputs[0].dtype), node.dtype))
        elif dtypes.is_integer(node.inputs[0].dtype) and not isinstance(node, _Passive):
            result = _on_integers(node, inputs)
        else:
            result = node.on(map(self.exact, node.inputs, inputs) if _shows_rounding(node) else inputs)
        return self.track_rounding(node, result) if dtypes.is_narrow_float(node.dtype) else result

    def can_compute(self, node: Value) -> bool:
        types = {node.dtype, *(x.dtype for x in node.inputs)}
        if self.narrow or F64 not in types or isinstance(node, _Passive | ops.Bitcast):
            return True
        return isinstance(node, ops.Cast) and (node.dtype == F64 or dtypes.is_float(node.dtype))

    def track_rounding(self, node: Value, result: Value) -> Value:
        """Round a narrow float now, or record that it has excess precision."""
        eager = self.strict or dtypes.bits(node.dtype) < 16
        if isinstance(node, ops.Variable | ops.Result):
            if not eager:
                self.unrounded[node] = False
        elif isinstance(node, _NeverRounds):
            if found := [self.unrounded[x] for x in node.inputs if x in self.unrounded]:
                self.unrounded[node] = any(found)
        elif eager or _narrows_an_input(node):
            return round_like(result, node.dtype)
        else:
            self.unrounded[node] = isinstance(node, ops.Cast)
        return result

    def converted(self, source: Value, x: Value, dtype: DType) -> Value:
        if self.unrounded.get(source) or not dtypes.is_float(dtype):
            x = self.exact(source, x)
        if dtype == BOOL:
            return b.not_equal(x, 0)
        if source.dtype == F64 and not self.narrow:
            return b.cast(b.bitcast(x, F64), F32)
        if dtypes.is_float(source.dtype) and dtypes.is_integer(dtype):
            return _saturated(x, dtype)
        keeps_the_bits = dtypes.is_integer(dtype) and dtypes.bits(dtype) <= 32
        if source.dtype == dtypes.U32 and _uses_top_bit(source) and not keeps_the_bits:
            x = b.cast(x, I64) % 2**32
        if dtypes.is_integer(dtype):
            return _wrapped(b.cast(x, self.carrier(dtype)), dtype)
        real = F64 if dtype == F64 and not self.narrow else F32
        if source.dtype == dtypes.U64 and _uses_top_bit(source) and real == F32:
            return b.cast(x, F32) + b.where(x < 0, 2.0**64, 0)
        return self.to_carrier(b.cast(x, real))


def _narrows_an_input(node: Value) -> bool:
    """An input may be far outside float16's range, where the cast gives infinity or loses digits."""
    return isinstance(node, ops.Cast) and node.dtype == np.float16 and isinstance(node.x, ops.Input)


def _shows_rounding(node: Value) -> bool:
    """Whether an op magnifies rounding. `exp` does, except in a softmax or logistic, where large ones vanish."""
    return not isinstance(node.x, ops.Sub | ops.Neg) if isinstance(node, ops.Exp) else isinstance(node, _Sensitive)


def _uses_top_bit(x: Value) -> bool:
    """Whether the carrier of an unsigned value can be negative."""
    return x.dtype in (dtypes.U32, dtypes.U64) and not ranges.within(x, 0, dtypes.limits(x.dtype)[1] // 2)


def _wrapped(x: Value, dtype: DType) -> Value:
    low, high = dtypes.limits(dtype)
    if dtypes.bits(dtype) >= 32 or ranges.within(x, low, high):
        return x
    return (x - low) % (high - low + 1) + low


def _saturated(x: Value, dtype: DType) -> Value:
    """Cast a float to an integer. It is clamped first, since runtimes disagree on out-of-range casts."""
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
    data = node.inputs[:1] if isinstance(node, ops.Segments) else node.inputs
    if any(map(_uses_top_bit, data)):
        least = dtypes.limits(inputs[0].dtype)[0]  # adding it turns unsigned order into signed order
        if isinstance(node, _Ordering | _Picking):
            result = node.on([*(x + least for x in inputs[: len(data)]), *inputs[len(data) :]])
            return result + least if isinstance(node, _Picking) else result
        if isinstance(node, ops.ShiftRight):
            return apply(ops.ShiftRightUnsigned, *inputs)
        if isinstance(node, ops.Div | ops.FloorDiv | ops.FloorMod):
            x, y = inputs
            return x - _unsigned_quotient(x, y) * y if isinstance(node, ops.FloorMod) else _unsigned_quotient(x, y)
        if isinstance(node, ops.Abs):
            return inputs[0]
    result = node.on(inputs)
    stays_in_range = isinstance(node, ops.FloorMod | ops.ShiftRight | ops.And | ops.Or | ops.Xor | _Picking)
    return result if stays_in_range or node.dtype == BOOL else _wrapped(result, node.dtype)


def _unsigned_quotient(x: Value, y: Value) -> Value:
    """Halve the dividend so that a signed division works. Twice that quotient is at most 1 too small."""
    least = dtypes.limits(x.dtype)[0]
    quotient = b.where(y < 0, 0, apply(ops.ShiftRightUnsigned, x, 1) / b.maximum(y, 1) * 2)
    return quotient + b.cast(x - quotient * y + least >= y + least, x.dtype)
