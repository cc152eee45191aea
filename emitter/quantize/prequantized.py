"""Gives types and scales to the tensors that a model's own quantization stands for, once the passes have found them."""

import numpy as np

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import SMALL
from jax2tflite.emitter.ir.grids import exact_scales, is_from_integers
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.editing import Editor
from jax2tflite.emitter.quantize.graph import Graph, weights_of
from jax2tflite.emitter.quantize.plan import Choice, Method
from jax2tflite.emitter.quantize.rounding import Rounder, shared_axes
from jax2tflite.emitter.quantize.scales import Scale
from jax2tflite.emitter.tflite import ModelFile, Operator, elements, operators, size_of, type_of
from jax2tflite.schemas import Options

_CAST = "Some integer weights have no single scale for each channel, so they are cast on every call, which is slow."


def with_integer_weights(model: ModelFile, options: Options) -> tuple[ModelFile, list[str]]:
    """For a float model: stores weights that were integers with scales as int8 again, to be dequantized as it loads.

    Also returns notes on the weights that cannot be stored that way.
    """
    other = options.instead("quantize", "int8_weights", "int8")
    remedy = f" {other} stores them in a form that the kernels read." if other else ""
    notes = [_CAST + remedy] if any(map(_casts_weights, operators(model))) else []
    if not any(is_from_integers(x) and x.dtype == np.float32 for x in model.buffers.contents):
        return model, notes
    graph, target = Graph(model), targets.named(options.target)
    rounder, plan = Rounder(graph, {}, lambda _: None), dict.fromkeys(graph.ops, Choice(Method.FLOAT))
    for place, op in graph.layers.items():
        if not is_from_integers(model.buffers.contents[weights_of(op).buffer]):
            continue
        if not (target.widens_weights and target.mixes_types):
            why = f"{target.title} does not widen integer weights, so they are stored as floats."
            return model, [f"{why} quantize=int8 keeps them as they were."]
        scales = exact_scales(data := elements(model, weights_of(op)), shared_axes(op))
        if scales is not None and (data / scales).max() < 127.5:
            plan[place] = Choice(Method.TABLE if op.name == "GATHER" else Method.STORED)
    return build(model, plan, rounder, options, {}), notes


def _casts_weights(op: Operator) -> bool:
    if op.name != "CAST" or not (integers := op.inputs[0]).buffer:
        return False
    return type_of(integers) in ("int8", "uint8") and size_of(integers) > SMALL


def convert_fake_quantization(model: ModelFile) -> None:
    """Each `FakeQuantize` becomes QUANTIZE to int8 and DEQUANTIZE. The TFLite converter has made that pair in uint8."""
    for op in operators(model):
        if op.name == "FAKE_QUANT":
            edit, scale = Editor(op), Scale.covering(op.options.min, op.options.max, "int8")
            integers = edit.tensor(op.outputs[0], "trained", **scale.fields)
            edit.before("QUANTIZE", op.raw.inputs, integers)
            edit.before("DEQUANTIZE", [integers], op.raw.outputs[0])
            edit.graph.operators.remove(op.raw)
        elif op.name == "QUANTIZE":
            scale = Scale.of(op.outputs[0])
            vars(op.outputs[0]).update(Scale(scale.scale, scale.zero_point - 128, "int8").fields)
