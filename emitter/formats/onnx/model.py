"""Writes a program as an .onnx file."""

from collections.abc import Mapping
from pathlib import Path

from onnx import helper, numpy_helper

from jax2tflite.emitter.formats.onnx.graph import Graph, declared
from jax2tflite.emitter.formats.onnx.operators import translate
from jax2tflite.emitter.ir import Program, workspace
from jax2tflite.emitter.ir.pages import release
from jax2tflite.emitter.ir.schedule import schedule
from jax2tflite.schemas import VERSION, LimitExceeded
from jax2tflite.schemas.signature import Signature

_OPSET, _IR_VERSION = 18, 8
"""The first opset with bitwise ops and scatters that take a maximum, and the file format that came with it."""
_LARGEST_MESSAGE = 2**31 - 1


def write(program: Program, signature: Signature, metadata: Mapping[str, bytes], path: Path) -> None:
    built, inputs, outputs = Graph(program, translate), list(program.inputs.values()), list(program.outputs.values())
    with workspace(simplifying=False):
        for result, port in zip(built.run(schedule(inputs, outputs)), signature.outputs, strict=True):
            built.add("Identity", result, outputs=[port.name])
    takes, gives = (
        [declared(port.name, x.dtype, port.shape) for port, x in zip(*side, strict=True)]
        for side in ((signature.inputs, inputs), (signature.outputs, outputs))
    )
    model = helper.make_model(
        helper.make_graph(built.nodes, signature.name, takes, gives),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jax2tflite",
        producer_version=VERSION,
    )
    helper.set_model_props(model, {name: text.decode() for name, text in metadata.items()})
    size = model.ByteSize() + sum(array.nbytes + len(name) + 64 for name, array in built.constants.items())
    if size > _LARGEST_MESSAGE:
        raise LimitExceeded(
            f"An .onnx file holds at most 2 GiB, and this one needs {size} bytes. Leave the weights as the function's "
            "arguments, so that they are inputs."
        )
    while built.constants:
        name, array = built.constants.popitem()
        model.graph.initializer.append(numpy_helper.from_array(array, name))
        release(array)
    path.write_bytes(model.SerializeToString(deterministic=True))
