"""Kotlin, with LiteRT's Interpreter, or its CompiledModel for a GPU."""

from __future__ import annotations

from collections.abc import Iterator

from jax2tflite.reports.snippets.common import (
    EACH_STEP,
    STEPS,
    WHY_FLOAT32,
    Model,
    lacking,
    listed,
    quoted,
    real,
    remark,
    stored,
)
from jax2tflite.schemas.signature import ModelTensor, Signature

# Kotlin's name for each type, and its size in bytes.
_TYPES = {
    "float32": ("Float", 4),
    "int64": ("Long", 8),
    "int32": ("Int", 4),
    "int16": ("Short", 2),
    "int8": ("Byte", 1),
    "uint8": ("Byte", 1),
    "bool": ("Boolean", 1),
}
# The end of the names of `TensorBuffer`'s methods for each type.
_BUFFER_METHODS = {"float32": "Float", "int32": "Int", "int8": "Int8", "uint8": "Int8", "bool": "Boolean"}


def litert(signature: Signature, model: Model) -> Iterator[str]:
    if refusal := lacking(signature.tensors, _BUFFER_METHODS if model.on_gpu else _TYPES, "LiteRT for Kotlin"):
        yield from refusal
        return
    if not signature.inputs:
        yield "// LiteRT for Kotlin runs no signature without inputs. Give the JAX function an argument."
        return
    for package in ("litert", "litert-gpu") if model.on_gpu else ("litert",):
        yield f'// In build.gradle.kts: implementation("com.google.ai.edge.litert:{package}:2.3.0")'
    yield from (_on_gpu if model.on_gpu else _on_cpu)(signature, model)


def _on_gpu(signature: Signature, model: Model) -> Iterator[str]:
    if any(x.is_symbolic for x in signature.inputs):
        yield "// CompiledModel for Kotlin cannot resize a tensor. Convert again with the sizes below pinned by dims."
    name = _quoted(signature.name)
    yield from (f"import com.google.ai.edge.litert.{each}" for each in ("Accelerator", "CompiledModel"))
    yield from ("import java.io.File", "", "fun callModel(folder: File) {")
    yield f"    val options = CompiledModel.Options(Accelerator.GPU{', Accelerator.CPU' if model.cpu_fallback else ''})"
    yield f"    // {WHY_FLOAT32}"
    yield "    options.gpuOptions = CompiledModel.GpuOptions(precision = CompiledModel.GpuOptions.Precision.FP32)"
    yield f"    CompiledModel.create(File(folder, {_quoted(model.file)}).path, options).use {{ model ->"
    for side, tensors in (("Input", signature.inputs), ("Output", signature.outputs)):
        names = listed(_quoted(x.name) for x in tensors)
        yield f"        val {side.lower()}s = listOf({names}).associateWith {{ model.create{side}Buffer(it, {name}) }}"
    for x in signature.inputs:
        write = f"write{_BUFFER_METHODS[x.dtype]}({_TYPES[x.dtype][0]}Array({x.example_size}))"
        yield f"        inputs.getValue({_quoted(x.name)}).{write} // {remark(x)}{stored(x)}"
    yield f"        model.run(inputs, outputs, {name})"
    for x in signature.outputs:
        first = _shown(x, f"outputs.getValue({_quoted(x.name)}).read{_BUFFER_METHODS[x.dtype]}()[0]")
        yield f"        println({first}) // {remark(x)}"
    yield from ("        (inputs.values + outputs.values).forEach { it.close() }", "    }", "}")


def _on_cpu(signature: Signature, model: Model) -> Iterator[str]:
    yield from ("import java.io.File", "import java.nio.ByteBuffer", "import java.nio.ByteOrder")
    yield from ("import org.tensorflow.lite.Interpreter", "")
    yield from (
        "fun buffer(bytes: Int): ByteBuffer = ByteBuffer.allocateDirect(bytes).order(ByteOrder.nativeOrder())",
        "",
    )
    yield "fun callModel(folder: File) {"
    yield "    val inputs = mapOf<String, Any>("
    yield from (f"        {_quoted(x.name)} to {_input(x)}, // {remark(x)}{stored(x)}" for x in signature.inputs)
    yield from ("    )", "    val outputs = mapOf(")
    yield from (f"        {_quoted(x.name)} to {_buffer(x)}, // {remark(x)}" for x in signature.outputs)
    yield "    )"
    call = f"it.runSignature(inputs, outputs, {_quoted(signature.name)})"
    if model.keeps_state:
        yield "    // To reset the state, make a new Interpreter: this API runs no signature without inputs."
    yield f"    Interpreter(File(folder, {_quoted(model.file)})).use {{"
    if model.keeps_state:
        yield f"        for (step in 1..{STEPS}) {{ // {EACH_STEP}"
        yield "            for (x in inputs.values + outputs.values) (x as? ByteBuffer)?.rewind()"
    yield from (f"            {call}", "        }") if model.keeps_state else [f"        {call}"]
    yield "    }"
    yield from (f"    println({_first(x)})" for x in signature.outputs if x.example_size)
    yield "}"


def _input(tensor: ModelTensor) -> str:
    """Only nested arrays carry a shape, to which the interpreter resizes its input."""
    if not tensor.is_symbolic:
        return _buffer(tensor)
    *outer, last = tensor.example_shape
    rows = f"{_TYPES[tensor.dtype][0]}Array({last})"
    return "".join(f"Array({size}) {{ " for size in outer) + rows + " }" * len(outer)


def _buffer(tensor: ModelTensor) -> str:
    return f"buffer({' * '.join(map(str, [*tensor.example_shape, _TYPES[tensor.dtype][1]]))})"


def _first(tensor: ModelTensor) -> str:
    name, size = _TYPES[tensor.dtype]
    return _shown(tensor, f"outputs.getValue({_quoted(tensor.name)}).get{name if size > 1 else ''}(0)")


def _shown(tensor: ModelTensor, number: str) -> str:
    if tensor.dtype == "uint8":
        return f"{number}.toUByte()"
    return number if tensor.scale is None else real(tensor, number, "f")


def _quoted(text: str) -> str:
    """Kotlin has no \\f, and `$` begins a template."""
    return '"' + "".join({"$": "\\$", "\f": "\\u000c"}.get(letter) or quoted(letter)[1:-1] for letter in text) + '"'
