"""JavaScript, with LiteRT.js or TF.js."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import quote

from jax2tflite.reports.snippets.common import lacking, quoted, remark
from jax2tflite.schemas.signature import Signature

_ARRAYS = {"float32": "Float32Array", "int32": "Int32Array", "uint8": "Uint8Array"}


def litert(signature: Signature, file: str) -> Iterator[str]:
    if refusal := lacking(signature.tensors, _ARRAYS, "LiteRT.js"):
        yield from refusal
        return
    if any(x.is_symbolic for x in signature.inputs):
        yield "// LiteRT.js takes no symbolic shape. For this code, convert again with the sizes below pinned by dims."
        yield from ("// Or convert with format=tfjs, which takes any size.", "")
    yield from ('import { Tensor, loadAndCompile, loadLiteRt } from "@litertjs/core";', "")
    yield 'await loadLiteRt("node_modules/@litertjs/core/wasm/");'
    yield f'const model = await loadAndCompile({quoted(quote(file))}, {{ accelerator: "wasm" }});'
    yield "const inputs = {"
    for x in signature.inputs:
        zeros = f"new {_ARRAYS[x.dtype]}({x.example_size})"
        yield f"  {quoted(x.name)}: new Tensor({zeros}, {x.example_shape}), // {remark(x)}"
    yield from ("};", f"const outputs = await model.run({quoted(signature.name)}, inputs);")
    yield from _outputs(signature)
    yield "for (const tensor of [...Object.values(inputs), ...Object.values(outputs)]) tensor.delete();"


def tfjs(signature: Signature, file: str) -> Iterator[str]:
    folder = PurePosixPath(file).stem
    yield from ('import * as tf from "@tensorflow/tfjs";', "")
    yield f"// Unpack {quoted(file)} into the folder {quoted(folder)}, beside the page."
    yield f"const model = await tf.loadGraphModel({quoted(f'{quote(folder)}/model.json')});"
    yield "const inputs = {"
    yield from (
        f'  {quoted(x.name)}: tf.zeros({x.example_shape}, "{x.dtype}"), // {remark(x)}' for x in signature.inputs
    )
    yield from ("};", "const outputs = await model.predictAsync(inputs);")
    yield from _outputs(signature)
    yield "tf.dispose([inputs, outputs]);"


def _outputs(signature: Signature) -> Iterator[str]:
    return (f"console.log(await outputs[{quoted(x.name)}].data()); // {remark(x)}" for x in signature.outputs)
