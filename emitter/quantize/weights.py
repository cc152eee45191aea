"""What litert-quantizer has no recipe for: tables, float16 for any weights, and scales that old runtimes can read."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from litert_quantizer import qtyping
from litert_quantizer.algorithms.uniform_quantize import uniform_quantize_tensor as uniform

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.editing import Editor, elements, unit_scale
from jax2tflite.emitter.quantize.plan import weights_of
from jax2tflite.emitter.tflite import Operator, shape_of

_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()}


def store_as_half(op: Operator, widened: dict[tuple[int, int], int]) -> None:
    """`widened` remembers the result of each DEQUANTIZE, so that later readers share it."""
    edit, weights = Editor(op), weights_of(op)
    position = op.inputs.index(weights)
    if (key := (op.subgraph, op.raw.inputs[position])) not in widened:
        widened[key] = edit.tensor(weights, "widened")
        half = edit.constant(weights, "float16", elements(op.model, weights).astype(np.float16))
        edit.before("DEQUANTIZE", [half], widened[key])
    op.raw.inputs[position] = widened[key]


def quantize_table(op: Operator) -> None:
    """Before: gather(table, i)   After: dequantize(gather(integers, i)) * gather(scales, i)

    A row is rounded as FULLY_CONNECTED's weights are, so a table that is also a layer's weights is stored once.
    """
    edit, table, result, axis = Editor(op), op.inputs[0], op.outputs[0], op.options.axis
    data, index, final = elements(op.model, table), op.raw.inputs[1], op.raw.outputs[0]
    shared = data.ndim - 1 if axis < data.ndim - 1 else 0
    integers, scales = _rounded(data, shared)

    op.raw.inputs[0] = edit.constant(table, "int8", integers)
    op.raw.outputs[0] = rows = edit.tensor(result, "int8", type=schema.TensorType.INT8)
    op.inputs[0].quantization, op.outputs[0].quantization = unit_scale(), unit_scale()
    widened = edit.tensor(result, "unscaled")
    if data.ndim == 1:
        factors = edit.constant(table, "scale", scales.reshape(()))
    else:
        factors = edit.tensor(result, "scales", **_with_one(result, -1 if shared else 0))
        edit.before("GATHER", [edit.constant(table, "scales", scales), index], factors, copy.copy(op.options))
    edit.after("MUL", [widened, factors], final, schema.MulOptionsT())
    edit.after("DEQUANTIZE", [rows], widened)


def _rounded(data: Array, axis: int) -> tuple[Array, Array]:
    """int8, with one scale along `axis`."""
    low, high = data.min(axis, keepdims=True), data.max(axis, keepdims=True)
    zeros, scales = uniform.tensor_zp_scale_from_min_max(low, high, 8, True, qtyping.QuantGranularity.CHANNELWISE)
    return np.rint(data / scales).astype(zeros.dtype), scales.astype(np.float32)


def _with_one(tensor: Any, axis: int) -> dict[str, Any]:
    """The tensor's shapes, with size 1 along an axis."""
    shapes = {name: list(shape) for name in ("shape", "shapeSignature") if (shape := getattr(tensor, name)) is not None}
    for shape in shapes.values():
        shape[axis] = 1
    return shapes


def scale_afterwards(op: Operator, scales: Array) -> None:
    """Before runtime 2.17, and on the GPU, FULLY_CONNECTED on floats takes only one scale for all its weights.

    Before: act(x @ (integers * scales).T + bias)   After: act((x @ integers.T + bias / scales) * scales)
    """
    edit, result, final = Editor(op), op.outputs[0], op.raw.outputs[0]
    op.inputs[1].quantization = unit_scale()
    if len(op.inputs) > 2:
        op.raw.inputs[2] = edit.constant(result, "bias", elements(op.model, op.inputs[2]) / scales)
    op.raw.outputs[0] = edit.tensor(result, "unscaled")
    factors = edit.constant(result, "scales", scales.reshape((1,) * (len(shape_of(result)) - 1) + (-1,)))
    activation, op.options.fusedActivationFunction = op.options.fusedActivationFunction, 0
    edit.after("MUL", [op.raw.outputs[0], factors], final, schema.MulOptionsT(activation))


def activate_afterwards(op: Operator) -> None:
    """The builtin kernel for blocks of int4 ignores its fused activation."""
    activation, op.options.fusedActivationFunction = op.options.fusedActivationFunction, 0
    if activation:
        edit, final = Editor(op), op.raw.outputs[0]
        op.raw.outputs[0] = edit.tensor(op.outputs[0], "linear")
        edit.after(_ACTIVATIONS[activation], [op.raw.outputs[0]], final)
