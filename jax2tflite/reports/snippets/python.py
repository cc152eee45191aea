"""Python, with LiteRT, TensorFlow or ONNX Runtime."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import PurePosixPath

from jax2tflite.reports.snippets.common import (
    EACH_STEP,
    STARTS_AGAIN,
    STEPS,
    WHY_FLOAT32,
    Model,
    listed,
    plus,
    real,
    remark,
)
from jax2tflite.schemas.signature import RESET, ModelTensor, Signature

_IMPORT = "from ai_edge_litert.interpreter import Interpreter"


def litert(signature: Signature, model: Model) -> Iterator[str]:
    if model.on_gpu:
        yield from _on_gpu(signature, model)
        return
    if model.suits_old_runtime:
        yield f"# pip install ai-edge-litert, or tflite-runtime {model.oldest_runtime} or later"
        yield from ("import numpy as np", "", "try:", f"    {_IMPORT}", "except ImportError:")
        yield from ("    from tflite_runtime.interpreter import Interpreter", "")
    else:
        yield from ("# pip install ai-edge-litert", "import numpy as np", _IMPORT, "")
    if model.keeps_state:
        yield from _with_state(signature, model)
        return
    yield f"run = Interpreter({_quoted(model.file)}).get_signature_runner({_quoted(signature.name)})"
    yield from _inputs(signature)
    yield "outputs = run(**inputs)"
    yield from _outputs(signature)


def _with_state(signature: Signature, model: Model) -> Iterator[str]:
    yield f"interpreter = Interpreter({_quoted(model.file)})"
    yield f"run = interpreter.get_signature_runner({_quoted(signature.name)})"
    yield from _inputs(signature)
    yield from (f"for step in range({STEPS}):  # {EACH_STEP}", "    outputs = run(**inputs)")
    yield from (f"    {line}" for line in _outputs(signature))
    yield f"interpreter.get_signature_runner({_quoted(RESET)})()  # {STARTS_AGAIN}"


def _on_gpu(signature: Signature, model: Model) -> Iterator[str]:
    """`CompiledModel`'s Python binding knows few types, so every tensor passes as bytes."""
    name = _quoted(signature.name)
    yield from ("# pip install ai-edge-litert", "import numpy as np")
    yield from ("from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options", "")
    yield f"options = Options(HardwareAccelerator.GPU{' | HardwareAccelerator.CPU' if model.cpu_fallback else ''})"
    yield f"options.gpu_options.enforce_f32 = True  # {WHY_FLOAT32}"
    yield f"model = CompiledModel.from_file({_quoted(model.file)}, options=options)"
    yield from _inputs(signature)
    for x in (x for x in signature.inputs if x.is_symbolic):
        yield f"model.resize_input_tensor_by_name({name}, {_quoted(x.name)}, {x.example_shape})"
    yield f"given = {{name: model.create_input_buffer_by_name({name}, name) for name in inputs}}"
    yield from ("for name, buffer in given.items():", "    buffer.write(inputs[name].ravel().view(np.int8))")
    yield "outputs = {"
    yield from (f'    {_quoted(x.name)}: np.empty({x.example_shape}, "{x.dtype}"),' for x in signature.outputs)
    yield "}"
    yield f"taken = {{name: model.create_output_buffer_by_name({name}, name) for name in outputs}}"
    yield f"model.run_by_name({name}, given, taken)"
    yield "for name, x in outputs.items():"
    yield "    x[...] = taken[name].read(x.nbytes, np.int8).view(x.dtype).reshape(x.shape)"
    yield from _outputs(signature)


def saved_model(signature: Signature, model: Model) -> Iterator[str]:
    folder = _quoted(f"{PurePosixPath(model.file).stem}_saved_model")
    yield from ("import shutil", "", "import numpy as np", "import tensorflow as tf", "")
    yield f'shutil.unpack_archive({_quoted(model.file)}, {folder}, "zip")'
    yield f"model = tf.saved_model.load({folder})"
    yield from _inputs(signature)
    yield f"outputs = model.signatures[{_quoted(signature.name)}](**inputs)"
    yield from _outputs(signature)


def graph_def(signature: Signature, model: Model) -> Iterator[str]:
    yield from ("from pathlib import Path", "", "import numpy as np", "import tensorflow as tf", "")
    yield from _inputs(signature)
    yield "with tf.Graph().as_default(), tf.compat.v1.Session() as session:"
    yield f"    graph = tf.compat.v1.GraphDef.FromString(Path({_quoted(model.file)}).read_bytes())"
    yield '    tf.import_graph_def(graph, name="")'
    yield f'    wanted = {{name: f"{{name}}:0" for name in [{listed(_quoted(x.name) for x in signature.outputs)}]}}'
    yield '    outputs = session.run(wanted, {f"{name}:0": x for name, x in inputs.items()})'
    yield from _outputs(signature)


def onnx(signature: Signature, model: Model) -> Iterator[str]:
    yield from ("# pip install onnxruntime", "import numpy as np", "import onnxruntime", "")
    yield f"session = onnxruntime.InferenceSession({_quoted(model.file)})"
    yield from _inputs(signature)
    yield f"names = [{listed(_quoted(x.name) for x in signature.outputs)}]"
    yield "outputs = dict(zip(names, session.run(names, inputs)))"
    yield from _outputs(signature)


def _inputs(signature: Signature) -> Iterator[str]:
    yield "inputs = {"
    yield from (f"    {_quoted(x.name)}: {_zeros(x)},  # {remark(x)}" for x in signature.inputs)
    yield "}"


def _zeros(tensor: ModelTensor) -> str:
    if tensor.scale is None:
        return f'np.zeros({tensor.example_shape}, "{tensor.dtype}")'
    levels = 2 ** int(tensor.dtype.partition("int")[2])
    least = 0 if tensor.dtype.startswith("u") else -levels // 2
    rounded = f"np.round(np.zeros({tensor.example_shape}) / {tensor.scale:.9g} {plus(tensor.zero_point or 0)})"
    return f'{rounded}.clip({least}, {least + levels - 1}).astype("{tensor.dtype}")'


def _outputs(signature: Signature) -> Iterator[str]:
    for tensor in signature.outputs:
        array = f"outputs[{_quoted(tensor.name)}]"
        value = array if tensor.scale is None else real(tensor, f'{array}.astype("float32")')
        yield f"print({value})  # {remark(tensor)}"


def _quoted(text: str) -> str:
    """JSON's escapes are Python's too, except for the surrogate pairs that `ensure_ascii` writes."""
    return json.dumps(text, ensure_ascii=False)
