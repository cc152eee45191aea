"""Python, with LiteRT or TensorFlow."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import PurePosixPath

from jax2tflite.reports.snippets.common import listed, plus, real, remark
from jax2tflite.schemas.signature import ModelTensor, Signature


def litert(signature: Signature, file: str) -> Iterator[str]:
    yield from ("import numpy as np", "from ai_edge_litert.interpreter import Interpreter", "")
    yield f"run = Interpreter({_quoted(file)}).get_signature_runner({_quoted(signature.name)})"
    yield from _inputs(signature)
    yield "outputs = run(**inputs)"
    yield from _outputs(signature)


def saved_model(signature: Signature, file: str) -> Iterator[str]:
    folder = _quoted(f"{PurePosixPath(file).stem}_saved_model")
    yield from ("import shutil", "", "import numpy as np", "import tensorflow as tf", "")
    yield f'shutil.unpack_archive({_quoted(file)}, {folder}, "zip")'
    yield f"model = tf.saved_model.load({folder})"
    yield from _inputs(signature)
    yield f"outputs = model.signatures[{_quoted(signature.name)}](**inputs)"
    yield from _outputs(signature)


def graph_def(signature: Signature, file: str) -> Iterator[str]:
    yield from ("from pathlib import Path", "", "import numpy as np", "import tensorflow as tf", "")
    yield from _inputs(signature)
    yield "with tf.Graph().as_default(), tf.compat.v1.Session() as session:"
    yield f'    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path({_quoted(file)}).read_bytes()), name="")'
    yield f'    wanted = {{name: f"{{name}}:0" for name in [{listed(_quoted(x.name) for x in signature.outputs)}]}}'
    yield '    outputs = session.run(wanted, {f"{name}:0": x for name, x in inputs.items()})'
    yield from _outputs(signature)


def _inputs(signature: Signature) -> Iterator[str]:
    yield "inputs = {"
    yield from (f"    {_quoted(x.name)}: {_zeros(x)},  # {remark(x)}" for x in signature.inputs)
    yield "}"


def _zeros(tensor: ModelTensor) -> str:
    if tensor.scale is None:
        return f'np.zeros({tensor.example_shape}, "{tensor.dtype}")'
    limit = 2 ** (int(tensor.dtype.removeprefix("int")) - 1)
    rounded = f"np.round(np.zeros({tensor.example_shape}) / {tensor.scale:.9g} {plus(tensor.zero_point or 0)})"
    return f'{rounded}.clip({-limit}, {limit - 1}).astype("{tensor.dtype}")'


def _outputs(signature: Signature) -> Iterator[str]:
    for tensor in signature.outputs:
        array = f"outputs[{_quoted(tensor.name)}]"
        value = array if tensor.scale is None else real(tensor, f'{array}.astype("float32")')
        yield f"print({value})  # {remark(tensor)}"


def _quoted(text: str) -> str:
    """JSON's escapes are Python's too, except for the surrogate pairs that `ensure_ascii` writes."""
    return json.dumps(text, ensure_ascii=False)
