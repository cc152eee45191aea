"""Convolutions and dense layers in the forms and layouts that TensorFlow's CPU kernels, tf2onnx and TF.js all take."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from jax2tflite.emitter.formats.raw import Rules, raw
from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Shape
from jax2tflite.emitter.ir.graph import Value, apply, make
from jax2tflite.emitter.ir.rewrite import rebuild


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A convolution that is still to be given its image."""

    node: Value

    def __call__(self, x: Value, strides: Shape = (1, 1), dilations: Shape = (1, 1)) -> Value:
        return rebuild(self.node, (x, *self.node.inputs[1:]), strides=strides, dilations=dilations, padding="VALID")

    def padded(self, x: Value) -> Value:
        """The image with the padding that the kernel would have added."""
        attrs = self.node.attrs
        if attrs["padding"] == "VALID":
            return x
        axes = zip(x.shape[1:3], self.node.shape[1:3], self.node.inputs[1].shape[1:3], attrs["strides"], self.dilations)
        totals = [dims.maximum((n - 1) * stride + (k - 1) * gap + 1 - size, 0) for size, n, k, stride, gap in axes]
        return b.pad(x, [0, *(total // 2 for total in totals), 0], [0, *(total - total // 2 for total in totals), 0])

    @property
    def dilations(self) -> Shape:
        return self.node.attrs.get("dilations", (1, 1))


def _simple_window(node: Value, x: Value, *_: Value, strides: Shape, **__: Any) -> Value | None:
    """TF.js does not both stride and dilate. TF's depthwise kernel takes only equal strides, and ignores dilation."""
    kernel, depthwise = _Kernel(node), node.op == "depthwise_conv"
    dilated = kernel.dilations != (1, 1)
    if dilated and depthwise:
        done, result = 1, _interleaved(kernel, kernel.padded(x))
    elif dilated and strides != (1, 1):
        done, result = 1, kernel(kernel.padded(x), dilations=kernel.dilations)
    elif depthwise and strides[0] != strides[1]:
        done = math.gcd(*strides)
        result = kernel(kernel.padded(x), strides=(done, done))
    else:
        return None
    steps = (1, *(stride // done for stride in strides), 1)
    return b.slice_(result, (0,) * 4, ((size - 1) * step + 1 for size, step in zip(node.shape, steps)), steps)


def _interleaved(kernel: _Kernel, x: Value) -> Value:
    """A dilated window sees one of several interleaved images, so those join the batch. The result may run over."""
    (batch, height, width, channels), (down, across) = x.shape, kernel.dilations
    rows, columns = dims.ceil_div(height, down), dims.ceil_div(width, across)
    x = b.pad(x, (0,) * 4, (0, rows * down - height, columns * across - width, 0))
    y = kernel(b.regroup(b.reshape(x, (batch, rows, down, columns, across, channels)), [0, 2, 4], [1], [3], [5]))
    return b.regroup(b.reshape(y, (batch, down, across, *y.shape[1:])), [0], [3, 1], [4, 2], [5])


def _ungrouped(node: Value, x: Value, filters: Value, bias: Value, **_: Any) -> Value | None:
    """TF.js has no groups, and TensorFlow fuses a grouped convolution with its bias into an op that then fails."""
    groups = x.shape[3] // filters.shape[3]

    def part(each: Value, axis: int, group: int) -> Value:
        size = each.shape[axis] // groups
        return b.slice_axis(each, axis, group * size, (group + 1) * size)

    if groups == 1:
        return None
    return b.concatenate(
        [rebuild(node, (part(x, 3, i), part(filters, 0, i), part(bias, 0, i))) for i in range(groups)], 3
    )


def _finished(x: Value, bias: Value, activation: str | None) -> Value:
    """As BiasAdd and an activation, which TensorFlow fuses into the op before them."""
    if bias.known is None or bias.known.any():
        x = raw("BiasAdd", x, value=x, bias=bias)
    return apply(activation, x) if activation else x


def _sliding(strides: Shape, padding: str, dilations: Shape = (1, 1), **_: Any) -> dict[str, Any]:
    return {"strides": (1, *strides, 1), "padding": padding, "dilations": (1, *dilations, 1)}


def _conv(node: Value, x: Value, filters: Value, bias: Value, activation: str | None = None, **attrs: Any) -> Value:
    result = raw("Conv2D", node, input=x, filter=b.transpose(filters, (1, 2, 3, 0)), **_sliding(**attrs))
    return _finished(result, bias, activation)


def _depthwise(
    node: Value, x: Value, filters: Value, bias: Value, activation: str | None = None, **attrs: Any
) -> Value:
    filters = b.reshape(filters, (*filters.shape[1:3], x.shape[3], filters.shape[3] // x.shape[3]))
    return _finished(raw("DepthwiseConv2dNative", node, input=x, filter=filters, **_sliding(**attrs)), bias, activation)


def _transposed(
    node: Value, x: Value, filters: Value, bias: Value, activation: str | None = None, **attrs: Any
) -> Value:
    operands = {"input_sizes": b.vector(node.shape), "filter": b.transpose(filters, (1, 2, 0, 3)), "out_backprop": x}
    return _finished(raw("Conv2DBackpropInput", node, **operands, **_sliding(**attrs)), bias, activation)


def _dense(node: Value, x: Value, weights: Value, bias: Value, activation: str | None = None) -> Value:
    rows, columns = b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])), b.transpose(weights, (1, 0))
    product = raw("MatMul", make("matmul", rows, columns), a=rows, b=columns)
    return b.reshape(_finished(product, bias, activation), node.shape)


_WINDOWS: Rules = {"conv": _simple_window, "depthwise_conv": _simple_window}
_GROUPS: Rules = {"conv": _ungrouped}
_LAYOUTS: Rules = {"conv": _conv, "depthwise_conv": _depthwise, "transposed_conv": _transposed, "dense": _dense}
"""Filters are put in TensorFlow's order here, once, and not on every run."""

LAYERS = (_WINDOWS, _GROUPS, _LAYOUTS)
