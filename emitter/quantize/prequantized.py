"""Gives types and scales to the tensors that a model's own quantization stands for, once the passes have found them."""

import numpy as np

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import SMALL
from jax2tflite.emitter.ir.grids import exact_scales, is_from_integers
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.editing import Editor
from jax2tflite.emitter.quantize.graph import Graph, weights_of
from jax2tflite.emitter.quantize.plan import FEWEST_WEIGHTS, Choice, Method
from jax2tflite.emitter.quantize.rounding import Rounder, shared_axes
from jax2tflite.emitter.quantize.scales import Scale
from jax2tflite.emitter.tflite import ModelFile, Operator, elements, operators, size_of, type_of
from jax2tflite.schemas import Options

_CAST = "Some integer weights have no single scale for each channel, so they are cast on every call, which is slow."
_DYNAMIC = (
    "The program rounds the inputs of some layers to int8. LiteRT's int8 kernels now do that, on a slightly different "
    "grid, so the model is checked by signal-to-noise ratio. numerics=strict keeps JAX's rounding, and is slower."
)


def with_integer_weights(model: ModelFile, options: Options, is_dynamic: bool) -> tuple[ModelFile, list[str]]:
    """For a float model: stores weights that were integers with scales as int8 again, to be dequantized as it loads.

    With `is_dynamic` the program rounded its layers' inputs, so dense layers multiply in int8 instead.
    Also returns notes on the weights that cannot be stored that way.
    """
    other = options.instead("quantize", "int8_weights", "int8")
    remedy = f" {other} stores them in a form that the kernels read." if other else ""
    notes = [_CAST + remedy] if any(map(_casts_weights, operators(model))) else []
    notes += [_DYNAMIC] if is_dynamic else []
    if not is_dynamic and not any(is_from_integers(x) and x.dtype == np.float32 for x in model.buffers.contents):
        return model, notes
    graph, target = Graph(model), targets.named(options.target)
    rounder, plan = Rounder(graph, {}, True, lambda _: None), dict.fromkeys(graph.ops, Choice(Method.FLOAT))
    for place, op in graph.layers.items():
        rounds = is_dynamic and op.name == "FULLY_CONNECTED" and size_of(weights_of(op)) >= FEWEST_WEIGHTS
        if not rounds and not is_from_integers(model.buffers.contents[weights_of(op).buffer]):
            continue
        if not (target.widens_weights and target.mixes_types):
            why = f"{target.title} does not widen integer weights, so they are stored as floats."
            return model, [f"{why} quantize=int8 keeps them as they were."]
        scales = exact_scales(data := elements(model, weights_of(op)), shared_axes(op))
        if scales is not None and (data / scales).max() < 127.5:
            plan[place] = Choice(Method.TABLE if op.name == "GATHER" else Method.DYNAMIC if rounds else Method.STORED)
    return build(model, plan, rounder, options, {}), notes


def _casts_weights(op: Operator) -> bool:
    if op.name != "CAST" or not (integers := op.inputs[0]).buffer:
        return False
    return type_of(integers) in ("int8", "uint8") and size_of(integers) > SMALL


def convert_fake_quantization(model: ModelFile) -> None:
    """Each `FakeQuantize` becomes QUANTIZE and DEQUANTIZE.

    A concatenation's operands take the scale of its result, so it gets a DEQUANTIZE of its own for each.
    """
    if not any(op.name == "FAKE_QUANT" for op in operators(model)):
        return
    graph = Graph(model)
    for place, op in graph.ops.items():
        if op.name != "FAKE_QUANT":
            continue
        edit, options, readers = Editor(op), op.options, graph.readers[place]
        scale = Scale.covering(options.min if options.numBits == 8 else 0, options.max, f"int{options.numBits}")
        integers = edit.tensor(op.outputs[0], "trained", **scale.fields)
        edit.before("QUANTIZE", op.raw.inputs, integers)
        for reader in [x for x in readers if x.name == "CONCATENATION"][: len(readers) - 1]:
            edit.before("DEQUANTIZE", [integers], own := edit.tensor(op.outputs[0], "concatenated"))
            reader.raw.inputs = [own if i == place[1] else i for i in reader.raw.inputs]
        edit.before("DEQUANTIZE", [integers], place[1])
        edit.graph.operators.remove(op.raw)
