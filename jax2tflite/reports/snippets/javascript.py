"""JavaScript, with LiteRT.js or TF.js."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import quote

from jax2tflite.reports.snippets.common import Model, lacking, quoted, remark
from jax2tflite.schemas.signature import Signature

_ARRAYS = {"float32": "Float32Array", "int32": "Int32Array", "uint8": "Uint8Array"}
_WEBGPU_IF_PRESENT = '(await navigator.gpu?.requestAdapter()) ? "webgpu" : "wasm"'


def litert(signature: Signature, model: Model) -> Iterator[str]:
    if refusal := lacking(signature.tensors, _ARRAYS, "LiteRT.js"):
        yield from refusal
        return
    if model.keeps_state:
        yield "// This model keeps state, and was not checked in LiteRT.js. Convert with target=web and external state."
        return
    if any(x.is_symbolic for x in signature.inputs):
        yield "// LiteRT.js takes no symbolic shape. For this code, convert again with the sizes below pinned by dims."
        yield from ("// Or convert with format=tfjs, which takes any size.", "")
    yield "// npm install @litertjs/core"
    yield from ('import { Tensor, loadAndCompile, loadLiteRt, supportsFeature } from "@litertjs/core";', "")
    yield 'await loadLiteRt("node_modules/@litertjs/core/wasm/", { jspi: await supportsFeature("jspi") });'
    yield f"const accelerator = {_WEBGPU_IF_PRESENT if model.on_gpu else quoted('wasm')};"
    yield f"const model = await loadAndCompile({quoted(quote(model.file))}, {{ accelerator }});"
    yield "const inputs = {"
    for x in signature.inputs:
        zeros = f"new {_ARRAYS[x.dtype]}({x.example_size})"
        yield f"  {quoted(x.name)}: new Tensor({zeros}, {x.example_shape}), // {remark(x)}"
    yield from ("};", f"const outputs = await model.run({quoted(signature.name)}, inputs);")
    yield from _outputs(signature)
    yield "for (const tensor of [...Object.values(inputs), ...Object.values(outputs)]) tensor.delete();"


def tfjs(signature: Signature, model: Model) -> Iterator[str]:
    folder = PurePosixPath(model.file).stem
    yield from ("// npm install @tensorflow/tfjs", 'import * as tf from "@tensorflow/tfjs";', "")
    yield f"// Unpack {quoted(model.file)} into the folder {quoted(folder)}, beside the page."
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
