"""Lets integer ops read an input that is integers in JAX too, such as a camera's bytes or 16-bit audio."""

from jax2tflite.emitter.passes.quantize.patterns import SMALL_INTEGERS
from jax2tflite.emitter.quantize.editing import Editor
from jax2tflite.emitter.quantize.graph import Graph
from jax2tflite.emitter.quantize.scales import Scale
from jax2tflite.emitter.tflite import ModelFile, type_of


def read_integer_inputs(model: ModelFile) -> None:
    """Its cast to float becomes a DEQUANTIZE. The input gets the scale 1, so it takes the same numbers as in JAX."""
    graph = Graph(model)
    for place in graph.inputs:
        dtype, readers = type_of(graph.tensor(place)), graph.readers[place]
        casts = [op for op in readers if op.name == "CAST" and type_of(op.outputs[0]) == "float32"]
        if dtype not in SMALL_INTEGERS or len(readers) != 1 or not casts or place in graph.outputs:
            continue
        edit, signed = Editor(cast := casts[0]), place[1]
        vars(graph.tensor(place)).update(Scale(1.0, 0, dtype).fields)
        if dtype == "uint8":
            signed = edit.tensor(cast.outputs[0], "int8", **Scale(1.0, -128, "int8").fields)
            edit.before("QUANTIZE", [place[1]], signed)
        edit.before("DEQUANTIZE", [signed], cast.raw.outputs[0])
        edit.graph.operators.remove(cast.raw)
