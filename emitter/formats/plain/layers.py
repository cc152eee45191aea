"""Convolutions and dense layers in the forms and layouts that TensorFlow's CPU kernels, tf2onnx and TF.js all take."""

import math

from jax2tflite.emitter.backends.tensorflow.ops import sliding
from jax2tflite.emitter.formats.plain.passes import raw
from jax2tflite.emitter.ir import Shape, Value, b, dims, rule
from jax2tflite.emitter.ir.ops import Conv, Convolution, Dense, DepthwiseConv, Layer, Matmul, TransposedConv
from jax2tflite.emitter.passes.legalize.decompositions import split_groups


def _padded(node: Convolution) -> Value:
    """The image with the padding that the kernel would have added."""
    moves = [node.slide(axis) for axis in range(4)]
    return b.pad(node.x, [move.low for move in moves], [move.high for move in moves])


def _convolved(node: Convolution, x: Value, strides: Shape = (1, 1), dilations: Shape = (1, 1)) -> Value:
    return node.replace(x=x, strides=strides, dilations=dilations, padding="VALID")


@rule
def _simple_window(node: Convolution) -> Value | None:
    """TF.js does not both stride and dilate. TF's depthwise kernel takes only equal strides, and ignores dilation."""
    strides, dilated, depthwise = node.strides, node.dilations != (1, 1), isinstance(node, DepthwiseConv)
    if dilated and depthwise:
        done, result = 1, _interleaved(node, _padded(node))
    elif dilated and strides != (1, 1):
        done, result = 1, _convolved(node, _padded(node), dilations=node.dilations)
    elif depthwise and strides[0] != strides[1]:
        done = math.gcd(*strides)
        result = _convolved(node, _padded(node), strides=(done, done))
    else:
        return None
    steps = (1, *(stride // done for stride in strides), 1)
    return b.slice_(result, (0,) * 4, ((size - 1) * step + 1 for size, step in zip(node.shape, steps)), steps)


def _interleaved(node: Convolution, x: Value) -> Value:
    """A dilated window sees one of several interleaved images, so those join the batch. The result may run over."""
    (batch, height, width, channels), (down, across) = x.shape, node.dilations
    rows, columns = dims.ceil_div(height, down), dims.ceil_div(width, across)
    x = b.pad(x, (0,) * 4, (0, rows * down - height, columns * across - width, 0))
    x = b.reshape(x, (batch, rows, down, columns, across, channels))
    y = _convolved(node, b.regroup(x, [0, 2, 4], [1], [3], [5]))
    return b.regroup(b.reshape(y, (batch, down, across, *y.shape[1:])), [0], [3, 1], [4, 2], [5])


@rule
def _ungrouped(node: Conv) -> Value | None:
    """TF.js has no groups, and TensorFlow fuses a grouped convolution with its bias into an op that then fails."""
    return split_groups(node) if node.x.shape[3] != node.weights.shape[3] else None


def _finished(node: Layer, x: Value) -> Value:
    """With BiasAdd and an activation, which TensorFlow fuses into the op before them."""
    if node.bias.known is None or node.bias.data.any():
        x = raw("BiasAdd", x, value=x, bias=node.bias)
    return node.activation(x) if node.activation else x


@rule
def _conv(node: Conv) -> Value:
    filters = b.transpose(node.weights, (1, 2, 3, 0))
    return _finished(node, raw("Conv2D", node, input=node.x, filter=filters, **sliding(node)))


@rule
def _depthwise(node: DepthwiseConv) -> Value:
    filters = b.reshape(node.weights, (*node.window, node.x.shape[3], node.channels // node.x.shape[3]))
    return _finished(node, raw("DepthwiseConv2dNative", node, input=node.x, filter=filters, **sliding(node)))


@rule
def _transposed(node: TransposedConv) -> Value:
    operands = {"input_sizes": b.vector(node.shape), "filter": b.transpose(node.weights, (1, 2, 0, 3))}
    return _finished(node, raw("Conv2DBackpropInput", node, **operands, out_backprop=node.x, **sliding(node)))


@rule
def _dense(node: Dense) -> Value:
    rows, columns = b.reshape(node.x, (dims.product(node.shape[:-1]), node.fan_in)), b.swap_last(node.weights)
    return b.reshape(_finished(node, raw("MatMul", Matmul(rows, columns), a=rows, b=columns)), node.shape)


LAYERS = {
    "simplify windows": [_simple_window],
    "split groups": [_ungrouped],
    "lay out filters for tensorflow": [_conv, _depthwise, _transposed, _dense],  # once, and not on every run
}
