"""Elementwise ops. Their operands are scalars or have the same rank, and broadcast."""

import math
from typing import Any, ClassVar, TypeAlias

import numpy as np

from jax2tflite.emitter.ir import dims, dtypes
from jax2tflite.emitter.ir.dtypes import BOOL, C64, C128, F32, DType
from jax2tflite.emitter.ir.evaluation import computable
from jax2tflite.emitter.ir.value import Array, KeepsNan, Type, Value

_ALWAYS, _ON_CPUS, _IN_XNNPACK = KeepsNan.ALWAYS, KeepsNan.ON_CPUS, KeepsNan.IN_XNNPACK


class Elementwise(Value):
    is_commutative: ClassVar[bool] = False

    def infer(self) -> Type:
        shape = dims.broadcast(*(x.shape for x in self.inputs))
        self.require(all(x.rank in (0, len(shape)) for x in self.inputs), "operands of one rank")
        return shape, self.result_type()

    def result_type(self) -> DType:
        self.require(self.inputs[0].dtype == self.inputs[-1].dtype, "operands of one type")
        return self.inputs[0].dtype

    def evaluate(self, *arrays: Array) -> Any:
        return type(self).numpy(*map(computable, arrays), **self.attributes)


class Unary(Elementwise):
    x: Value


class Binary(Elementwise):
    x: Value
    y: Value


class Arithmetic(Binary, keeps_nan=_ALWAYS):
    """A binary op whose kernel can fuse an activation. The fused op is `Activated`."""


class Comparison(Binary):
    def result_type(self) -> DType:
        super().result_type()
        return BOOL


class Part(Unary, keeps_nan=_ALWAYS):
    def result_type(self) -> DType:
        return dtypes.part(self.x.dtype)


def _divide(x: Array, y: Array) -> Array:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _shift_in_zeros(x: Array, by: Array) -> Array:
    return x.view(f"u{x.itemsize}") >> by.astype(f"u{x.itemsize}")


# fmt: off
class Abs(Unary, numpy=np.abs, keeps_nan=_ALWAYS): ...
class Neg(Unary, numpy=np.negative, keeps_nan=_ALWAYS): ...
class Sign(Unary, numpy=np.sign, keeps_nan=_IN_XNNPACK): ...
class Floor(Unary, numpy=np.floor, keeps_nan=_ON_CPUS): ...
class Ceil(Unary, numpy=np.ceil, keeps_nan=_ON_CPUS): ...
class Round(Unary, numpy=np.rint, keeps_nan=_ON_CPUS): ...
class Square(Unary, numpy=np.square, keeps_nan=_ALWAYS): ...
class Sqrt(Unary, numpy=np.sqrt, keeps_nan=_ON_CPUS): ...
class Rsqrt(Unary, numpy=lambda x: 1 / np.sqrt(x), keeps_nan=_ON_CPUS): ...
class Exp(Unary, numpy=np.exp): ...
class Log(Unary, numpy=np.log): ...
class Sin(Unary, numpy=np.sin, keeps_nan=_ON_CPUS): ...
class Cos(Unary, numpy=np.cos, keeps_nan=_ON_CPUS): ...
class Tanh(Unary, numpy=np.tanh, keeps_nan=_ON_CPUS): ...
class Logistic(Unary, numpy=lambda x: 1 / (1 + np.exp(-x)), keeps_nan=_ON_CPUS): ...
class Relu(Unary, numpy=lambda x: np.maximum(x, 0), keeps_nan=_ON_CPUS): ...
class Relu6(Unary, numpy=lambda x: np.clip(x, 0, 6), keeps_nan=_ON_CPUS): ...
class Elu(Unary, numpy=lambda x: np.where(x < 0, np.expm1(x), x), keeps_nan=_ON_CPUS): ...
class HardSwish(Unary, numpy=lambda x: x * (np.clip(x + 3, 0, 6) / 6), keeps_nan=_ON_CPUS): ...
class Not(Unary, numpy=np.invert): ...
class Real(Part, numpy=np.real): ...
class Imag(Part, numpy=np.imag): ...

class Add(Arithmetic, numpy=np.add, is_commutative=True): ...
class Sub(Arithmetic, numpy=np.subtract): ...
class Mul(Arithmetic, numpy=np.multiply, is_commutative=True): ...
# On integers these three require that the divisor is not 0, nor -1 with the least integer. `Div` truncates.
class Div(Arithmetic, numpy=_divide): ...
class FloorDiv(Binary, numpy=np.floor_divide, keeps_nan=_ALWAYS): ...
class FloorMod(Binary, numpy=np.mod, keeps_nan=_ALWAYS): ...
class Pow(Binary, numpy=np.power, keeps_nan=_ALWAYS): ...
class Atan2(Binary, numpy=np.arctan2, keeps_nan=_ALWAYS): ...
class Maximum(Binary, numpy=np.maximum, is_commutative=True): ...
class Minimum(Binary, numpy=np.minimum, is_commutative=True): ...
class And(Binary, numpy=np.bitwise_and, is_commutative=True): ...
class Or(Binary, numpy=np.bitwise_or, is_commutative=True): ...
class Xor(Binary, numpy=np.bitwise_xor, is_commutative=True): ...
# Shifts require an amount below the type's width. `ShiftRight` fills with the sign if the type has one.
class ShiftLeft(Binary, numpy=np.left_shift): ...
class ShiftRight(Binary, numpy=np.right_shift): ...
class ShiftRightUnsigned(Binary, numpy=_shift_in_zeros): ...
class Equal(Comparison, numpy=np.equal, is_commutative=True): ...
class NotEqual(Comparison, numpy=np.not_equal, is_commutative=True): ...
class Less(Comparison, numpy=np.less): ...
class LessEqual(Comparison, numpy=np.less_equal): ...
# fmt: on

Activation: TypeAlias = type[Relu | Relu6]
"""The activations that a kernel can fuse."""
Monoid: TypeAlias = Add | Mul | Maximum | Minimum | And | Or | Xor


def identity(op: type[Value], dtype: DType) -> Any:
    """The identity element of a `Monoid`."""
    least, greatest = dtypes.limits(dtype) if op in (Maximum, Minimum) else (None, None)
    all_ones = np.array(-1).astype(dtype).item() if op is And else None
    return {Add: 0, Or: 0, Xor: 0, Mul: 1, And: all_ones, Maximum: least, Minimum: greatest}[op]


class Activated(Binary, keeps_nan=_ON_CPUS):
    """activation(arithmetic(x, y)) in one kernel. As a separate op, it cannot be matched as bare arithmetic."""

    arithmetic: type[Arithmetic]
    activation: Activation

    def evaluate(self, *arrays: Array) -> Any:
        return self.activation.numpy(self.arithmetic.numpy(*arrays))


class LeakyRelu(Unary, numpy=lambda x, alpha: np.where(x < 0, x * alpha, x), keeps_nan=_ON_CPUS):
    alpha: float


class Gelu(Unary, keeps_nan=_ON_CPUS):
    approximate: bool

    def evaluate(self, *arrays: Array) -> Any:
        x = arrays[0].astype(np.float64)
        if self.approximate:
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


class FakeQuantize(Unary):
    """Clips to [low, high], and rounds to the nearest of 2^bits evenly spaced levels. Requires that 0 is one."""

    low: float
    high: float
    bits: int = 8

    def evaluate(self, *arrays: Array) -> Any:
        scale = (self.high - self.low) / (2**self.bits - 1)
        return np.clip(np.rint(arrays[0] / scale) * scale, self.low, self.high)


class Select(Elementwise, numpy=np.where, keeps_nan=_ALWAYS):
    condition: Value
    yes: Value
    no: Value

    def result_type(self) -> DType:
        self.require(self.condition.dtype == BOOL and self.yes.dtype == self.no.dtype, "a mask, and one type of choice")
        return self.yes.dtype


class Complex(Binary):
    def result_type(self) -> DType:
        return C64 if super().result_type() == F32 else C128

    def evaluate(self, *arrays: Array) -> Any:
        return np.stack(np.broadcast_arrays(*arrays), -1).view(self.dtype)[..., 0]


class Cast(Unary, keeps_nan=_ALWAYS):
    """A cast from float to integer truncates and saturates, and turns NaN into 0."""

    dtype: DType

    def result_type(self) -> DType:
        return self.dtype

    def evaluate(self, *arrays: Array) -> Any:
        x, dtype = computable(arrays[0]), self.dtype
        if x.dtype.kind == "c" and dtype.kind not in "cb":
            x = x.real
        if x.dtype.kind != "f" or not dtypes.is_integer(dtype):
            return x.astype(dtype, copy=False)
        low, high = dtypes.limits(dtype)
        x = np.nan_to_num(x.astype(np.float64))
        wide = np.dtype(np.uint64 if low == 0 else np.int64)
        return np.where(x >= high, wide.type(high), np.maximum(x, low).astype(wide)).astype(dtype)


class Bitcast(Value, keeps_nan=_ALWAYS):
    """A bitcast to a narrower type adds a last axis, and one to a wider type removes it."""

    x: Value
    dtype: DType

    def infer(self) -> Type:
        before, after = dtypes.bits(self.x.dtype), dtypes.bits(self.dtype)
        if before < after:
            self.require(self.x.shape[-1:] == (after // before,), "a last axis that fills one word")
            return self.x.shape[:-1], self.dtype
        return (*self.x.shape, before // after) if before > after else self.x.shape, self.dtype

    def evaluate(self, x: Array) -> Array:
        if x.itemsize == self.dtype.itemsize:
            return x.view(self.dtype)
        x = x.copy()
        return x[..., None].view(self.dtype) if x.itemsize > self.dtype.itemsize else x.view(self.dtype)[..., 0]
