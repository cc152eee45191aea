"""Decomposes the ops that ONNX lacks, or that ONNX Runtime computes differently from JAX, and refuses the rest."""

import math

import numpy as np

from jax2tflite.emitter.ir import Analysis, Program, Rules, Value, b, dtypes, ops, rule
from jax2tflite.emitter.ir.dtypes import F32, I32, I64
from jax2tflite.emitter.lowering.reduction import scan
from jax2tflite.emitter.passes import Pass, Stage, run
from jax2tflite.emitter.passes.legalize import float_bits
from jax2tflite.emitter.passes.tune.substitutions import by_gathers
from jax2tflite.schemas import Obstacle, Options, Source, Unsupported

_STAGE = Stage("onnx")
_NO_COMPLEX = "ONNX Runtime has no complex tensors. Pass the real and imaginary parts apart."
_NO_BITS = "ONNX has no bitcast of {}. Keep to float32."


def adapt(program: Program) -> Program:
    _refuse(program)
    rules = Rules(_float_bits, _atan2, _logistic, _negative_zero, _wrapping_reduction, _nearest, once=True)
    return run([Pass("decompose ops for onnx", _STAGE, rules)], [program], Options())[0]


def _refuse(program: Program) -> None:
    inputs = (name for name, x in program.inputs.items() if dtypes.is_complex(x.dtype))
    obstacles = [Obstacle(op=f"the input {name}", reason=_NO_COMPLEX) for name in inputs]
    obstacles += [_obstacle(x, _NO_COMPLEX) for x in program.outputs.values() if dtypes.is_complex(x.dtype)]
    for node in (x for x in program.values if isinstance(x, ops.Bitcast) and not obstacles):
        if odd := [x for x in (node.dtype, node.x.dtype) if dtypes.is_float(x) and x != F32]:
            obstacles.append(_obstacle(node, _NO_BITS.format(odd[0])))
    if obstacles:
        raise Unsupported(obstacles)


def _obstacle(node: Value, reason: str) -> Obstacle:
    origin = node.origin
    return Obstacle(op=origin.op if origin else node.name, reason=reason, source=origin.source if origin else Source())


@rule
def _float_bits(node: ops.Bitcast) -> Value | None:
    """BitCast came only with opset 26. Between integers, the writer uses casts and shifts."""
    if node.x.dtype == F32:
        return b.bitcast(float_bits.to_bits(node.x), node.dtype)
    return float_bits.from_bits(b.bitcast(node.x, I32)) if node.dtype == F32 else None


class Atan(ops.Unary, numpy=np.arctan): ...


@rule
def _atan2(node: ops.Atan2) -> Value:
    y, x = node.inputs
    steepness = b.where(b.equal(abs(x), abs(y)), b.cast(b.not_equal(x, 0), F32), abs(y / x))  # 0/0 and inf/inf
    angle = b.where((x < 0) | (1 / x < 0), math.pi - Atan(steepness), Atan(steepness))
    return angle * b.where((y < 0) | (1 / y < 0), -1, 1)


@rule
def _logistic(node: ops.Logistic, *, original: Value, facts: Analysis, program: Program) -> Value | None:
    """ONNX Runtime's Sigmoid of -20 is 0, which a logarithm or a division would show."""
    return 1 / (1 + b.exp(-node.x)) if program.is_strict or facts.shows_small_errors(original) else None


@rule
def _negative_zero(node: ops.Select, *, original: Value, facts: Analysis) -> Value | None:
    """ONNX Runtime's Where turns -0 into 0, except in its last operand under a condition of the whole shape."""
    if not facts.shows_sign_of_zero(original):
        return None
    inverse = b.where(node.condition, 1 / node.yes, 1 / node.no)
    return b.where((inverse > -np.inf) | b.is_nan(inverse), node, -0.0)


@rule
def _nearest(node: ops.ResizeNearest) -> Value:
    """Resize may round a pixel's position the other way."""
    return by_gathers(node)


@rule
def _wrapping_reduction(node: ops.Sum | ops.Product) -> Value | None:
    """ONNX does not say how a reduction of integers overflows, and ReduceProd saturates. A scan wraps around."""
    if node.dtype not in (I32, I64):
        return None
    rest, combine = b.other_axes(node.rank, node.axes), ops.Add if isinstance(node, ops.Sum) else ops.Mul
    rows = b.pad_axis(b.regroup(node.x, node.axes, rest), 0, 1, 0, ops.identity(combine, node.dtype))
    (running,) = scan(lambda p, q: [combine(p, q)], [rows], 0)
    return b.reshape(b.slice_axis(running, 0, rows.shape[0] - 1, rows.shape[0]), node.shape)
