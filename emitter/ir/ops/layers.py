"""Products, and ops on images. Images are [batch, height, width, channels], and filters [out, height, width, in]."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.evaluation import computable
from jax2tflite.emitter.ir.ops.elementwise import Activation
from jax2tflite.emitter.ir.ops.leaves import Sized
from jax2tflite.emitter.ir.value import Array, KeepsNan, Type, Value
from jax2tflite.emitter.ir.windows import Slide


class MatrixProduct(Value, keeps_nan=KeepsNan.ALWAYS):
    """Both operands have the same rank, and their batch axes broadcast."""

    x: Value
    y: Value
    summed_axis: ClassVar[int]
    """The contracting axis of `y`."""

    def infer(self) -> Type:
        x, y = self.inputs
        fits = x.rank == y.rank >= 2 and dims.may_equal([x.shape[-1]], [y.shape[self.summed_axis]])
        self.require(fits and x.dtype == y.dtype, "matrices that can be multiplied")
        columns = y.shape[-1 if self.summed_axis == -2 else -2]
        return (*dims.broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], columns), x.dtype

    def evaluate(self, x: Array, y: Array) -> Array:
        return computable(x) @ computable(np.swapaxes(y, self.summed_axis, -2))


class Matmul(MatrixProduct, summed_axis=-2):
    """x @ y"""


class MatmulTransposed(MatrixProduct, summed_axis=-1):
    """x @ y.T"""


class Layer(Value, keeps_nan=KeepsNan.ALWAYS):
    """activation(a linear function of x + bias). The activation has its own `keeps_nan`."""

    x: Value
    weights: Value
    bias: Value
    activation: Activation | None = None
    output_axis: ClassVar[int] = 0
    """The axis of the weights that counts the result's channels."""

    @property
    def channels(self) -> Dim:
        return self.weights.shape[self.output_axis]

    @property
    def fan_in(self) -> Dim:
        """The most products that are summed for one element of the result."""
        return dims.product(dims.replaced(self.weights.shape, self.output_axis))


class Dense(Layer):
    """x @ weights.T, for constant weights."""

    def infer(self) -> Type:
        self.require(dims.may_equal(self.weights.shape, self.bias.shape + self.x.shape[-1:]), "[out, in] weights")
        return (*self.x.shape[:-1], self.channels), self.x.dtype


class Windowed(Value, kw_only=True):
    strides: Shape = (1, 1)
    dilations: Shape = (1, 1)
    padding: str = "VALID"

    @cached_property
    def window(self) -> Shape:
        return self.inputs[1].shape[1:3]

    def slide(self, axis: int) -> Slide:
        """How the window moves along an axis of the image, with the padding that the kernel adds."""
        if axis not in (1, 2):
            return Slide()
        move = Slide(self.window[axis - 1], self.strides[axis - 1], dilation=self.dilations[axis - 1])
        return move.same(self.inputs[0].shape[axis]) if self.padding == "SAME" else move

    def infer(self) -> Type:
        x = self.inputs[0]
        self.require(x.rank == 4 and self.padding in ("SAME", "VALID"), "an image, and SAME or VALID")
        if self.padding == "SAME":
            sizes = [dims.ceil_div(size, stride) for size, stride in zip(x.shape[1:3], self.strides)]
        else:
            sizes = [self.slide(axis).count(x.shape[axis]) for axis in (1, 2)]
        return (x.shape[0], *sizes, self.channels if isinstance(self, Layer) else x.shape[3]), x.dtype


class Convolution(Windowed, Layer): ...


class Conv(Convolution):
    """A convolution, which is grouped if the filter has fewer input channels than the image."""


class DepthwiseConv(Convolution, output_axis=3):
    """The filter is [1, height, width, out]."""


class TransposedConv(Layer, Sized, kw_only=True):
    image: Shape
    """The result's height and width."""
    strides: Shape
    padding: str

    def infer(self) -> Type:
        return (self.x.shape[0], *self.image, self.channels), self.x.dtype


class Pool(Windowed):
    """A pool is never dilated. With SAME padding, it counts only the elements inside the image."""

    x: Value
    window: Shape


class ResizeImage(Sized, keeps_nan=KeepsNan.ALWAYS):
    """A resize with half-pixel centres."""

    x: Value
    image: Shape

    def infer(self) -> Type:
        return (self.x.shape[0], *self.image, self.x.shape[3]), self.x.dtype


# fmt: off
class ResizeBilinear(ResizeImage): ...
class ResizeNearest(ResizeImage): ...
class MaxPool(Pool): ...
class AveragePool(Pool): ...
# fmt: on


class Resize(Value):
    """A `ResizeImage` of any rank and layout, used until the passes have determined which axes change."""

    x: Value
    shape: Shape
    method: type[ResizeImage]


class DepthToSpace(Value, keeps_nan=KeepsNan.ALWAYS):
    x: Value
    block: int

    def infer(self) -> Type:
        batch, height, width, channels = self.x.shape
        return (batch, height * self.block, width * self.block, channels // self.block**2), self.x.dtype
