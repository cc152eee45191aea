"""Stores weights in a smaller type, for operators whose data stays in float."""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.passes.quantize.patterns import INT4_BLOCK
from jax2tflite.emitter.quantize.editing import Editor, scaled_by
from jax2tflite.emitter.quantize.graph import bias_of, bias_position, is_plain_layer, weights_of
from jax2tflite.emitter.quantize.rounding import Rounded, shared_axes
from jax2tflite.emitter.tflite import Operator, elements, new_operator, shape_of

_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()}


def corrected_bias(op: Operator, rounded: Rounded) -> Array | None:
    """The layer's bias plus the bias correction, if it has either."""
    bias = elements(op.model, tensor) if (tensor := bias_of(op)) else None
    if rounded.shift is None or bias is None:
        return rounded.shift if bias is None else bias
    return np.asarray(bias + rounded.shift, np.float32)


def _correct_bias(op: Operator, rounded: Rounded) -> None:
    if rounded.shift is not None and is_plain_layer(op) and (bias := corrected_bias(op, rounded)) is not None:
        edit = Editor(op)
        edit.read(bias_position(op), edit.constant(op.inputs[1], "bias", bias))


def _int8(op: Operator, rounded: Rounded, integers: Array) -> int:
    axis = next(axis for axis in range(rounded.integers.ndim) if axis not in shared_axes(op))
    return Editor(op).constant(weights_of(op), "int8", integers, scaled_by(rounded.scales, 0, axis))


def widen_on_load(op: Operator, rounded: Rounded | None, widened: dict[Hashable, int]) -> None:
    """From int8, or else from float16. `widened` remembers each DEQUANTIZE, for later readers to share."""
    edit, weights = Editor(op), weights_of(op)
    position = op.inputs.index(weights)
    if (key := (op.subgraph, weights.buffer, shape_of(weights), id(rounded))) not in widened:
        widened[key] = edit.tensor(weights, "widened")
        if rounded:
            stored = _int8(op, rounded, rounded.integers)
        else:
            stored = edit.constant(weights, "float16", elements(op.model, weights).astype(np.float16))
        edit.before("DEQUANTIZE", [stored], widened[key])
    if rounded:
        _correct_bias(op, rounded)
    edit.read(position, widened[key])


def quantize_table(op: Operator, rounded: Rounded) -> None:
    """Before: gather(table, i)   After: dequantize(gather(integers, i)) * gather(scales, i)"""
    edit, table, result, (shared,) = Editor(op), op.inputs[0], op.outputs[0], shared_axes(op)
    index, final = op.raw.inputs[1], op.raw.outputs[0]
    op.raw.inputs[0] = edit.constant(table, "int8", rounded.integers, scaled_by())
    op.raw.outputs[0] = rows = edit.tensor(result, "int8", type=schema.TensorType.INT8, quantization=scaled_by())
    widened = edit.tensor(result, "unscaled")
    if rounded.integers.ndim == 1:
        factors = edit.constant(table, "scale", rounded.scales.reshape(()))
    else:
        factors = edit.tensor(result, "scales", **_with_one(result, -1 if shared else 0))
        edit.before("GATHER", [edit.constant(table, "scales", rounded.scales), index], factors, copy.copy(op.options))
    edit.after("MUL", [widened, factors], final, schema.MulOptionsT())
    edit.after("DEQUANTIZE", [rows], widened)


def _with_one(tensor: Any, axis: int) -> dict[str, Any]:
    """The tensor's shapes, with size 1 along an axis."""
    shapes = {name: list(shape) for name in ("shape", "shapeSignature") if (shape := getattr(tensor, name)) is not None}
    for shape in shapes.values():
        shape[axis] = 1
    return shapes


def to_dynamic(op: Operator, rounded: Rounded, scales_each_row: bool) -> None:
    _correct_bias(op, rounded)
    op.raw.inputs[1] = _int8(op, rounded, rounded.symmetric)
    if op.name == "FULLY_CONNECTED":
        op.options.asymmetricQuantizeInputs = True
        if not scales_each_row:
            _scale_afterwards(op, rounded.scales.ravel())


def _scale_afterwards(op: Operator, scales: Array) -> None:
    """Before runtime 2.17, FULLY_CONNECTED on floats takes only one scale for all its weights.

    Before: act(x @ (integers * scales).T + bias)   After: act((x @ integers.T + bias / scales) * scales)
    """
    edit, result, final = Editor(op), op.outputs[0], op.raw.outputs[0]
    op.inputs[1].quantization = scaled_by()
    if len(op.inputs) > 2:
        op.raw.inputs[2] = edit.constant(result, "bias", elements(op.model, op.inputs[2]) / scales)
    op.raw.outputs[0] = edit.tensor(result, "unscaled")
    factors = edit.constant(result, "scales", scales.reshape((1,) * (len(shape_of(result)) - 1) + (-1,)))
    activation, op.options.fusedActivationFunction = op.options.fusedActivationFunction, 0
    edit.after("MUL", [op.raw.outputs[0], factors], final, schema.MulOptionsT(activation))


def to_dynamic_int4(op: Operator, rounded: Rounded) -> None:
    """The builtin kernel ignores a fused activation, so that comes after."""
    _correct_bias(op, rounded)
    if op.name == "CONV_2D":
        options = schema.FullyConnectedOptionsT(op.options.fusedActivationFunction, keepNumDims=True)
        vars(op.raw).update(vars(new_operator(op.model, "FULLY_CONNECTED", op.raw.inputs, op.raw.outputs, options)))
    edit, weights, (rows, pairs) = Editor(op), op.inputs[1], rounded.integers.shape
    if rounded.scales.ndim == 1:
        op.options.asymmetricQuantizeInputs, quantization = True, scaled_by(rounded.scales)
    else:
        scales = edit.constant(weights, "scales", rounded.scales.astype(np.float16))
        quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=INT4_BLOCK),
        )
    buffer = op.model.buffers.index(rounded.integers)
    fields = {"type": schema.TensorType.INT4, "shape": [rows, 2 * pairs], "quantization": quantization}
    edit.read(1, edit.tensor(weights, "int4", buffer=buffer, **fields))
    activation, op.options.fusedActivationFunction = op.options.fusedActivationFunction, 0
    if activation:
        final, op.raw.outputs[0] = op.raw.outputs[0], edit.tensor(op.outputs[0], "linear")
        edit.after(_ACTIVATIONS[activation], [op.raw.outputs[0]], final)
