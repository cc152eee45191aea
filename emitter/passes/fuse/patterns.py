"""Fuses the decompositions of softmax, log-softmax, mean and square into their kernels."""

from jax2tflite.emitter.ir import F32, Analysis, Value, b, dims, ops, rule
from jax2tflite.emitter.ir.facts import shifted_axes
from jax2tflite.emitter.ir.ops import AlongRows, Div, Exp, Log, Mul, Reshape, Sub, Sum

_SAFE_EXPONENT = 40
"""Within this, `exp` neither overflows nor vanishes, even in a long sum or a quotient."""


def _along(op: type[AlongRows], exponent: Value, axis: int, facts: Analysis) -> Value | None:
    """The kernel subtracts the maximum. So the program must do so too, or have exponents too small to need it."""
    if shifted_axes(exponent) == (axis,):
        exponent = exponent.inputs[0]
    elif facts(exponent).magnitude > _SAFE_EXPONENT:
        return None
    return b.move_axis(op(b.move_axis(exponent, axis, -1)), -1, axis)


@rule
def softmax(node: Div, *, facts: Analysis) -> Value | None:
    match node:
        case Div(Exp(exponent), Sum(same, [axis])) if same is node.x:
            return _along(ops.Softmax, exponent, axis, facts)


@rule
def log_softmax(node: Sub, *, facts: Analysis) -> Value | None:
    match node:
        case Sub(exponent, Log(Sum(Exp(same), [axis]))) if same is exponent:
            return _along(ops.LogSoftmax, exponent, axis, facts)


@rule
def mean(node: Div) -> Value | None:
    match node:
        case Div(Sum(x, axes) | Reshape(Sum(x, axes)), count) if node.dtype == F32:
            is_count = count is b.full((), dims.product(x.shape[axis] for axis in axes), F32)
            return b.reshape(ops.Mean(x, axes), node.shape) if is_count else None


@rule
def square(node: Mul) -> Value | None:
    return ops.Square(node.x) if node.x is node.y and node.dtype == F32 else None
