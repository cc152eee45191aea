"""Kotlin, with LiteRT's Interpreter."""

from __future__ import annotations

from collections.abc import Iterator

from jax2tflite.reports.snippets.common import lacking, quoted, real, remark, stored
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


def litert(signature: Signature, file: str) -> Iterator[str]:
    if refusal := lacking(signature.tensors, _TYPES, "LiteRT for Kotlin"):
        yield from refusal
        return
    if not signature.inputs:
        yield "// LiteRT for Kotlin runs no signature without inputs. Give the JAX function an argument."
        return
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
    yield f"    Interpreter(File(folder, {_quoted(file)})).use {{"
    yield from (f"        it.runSignature(inputs, outputs, {_quoted(signature.name)})", "    }")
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
    number = f"outputs.getValue({_quoted(tensor.name)}).get{name if size > 1 else ''}(0)"
    if tensor.dtype == "uint8":
        return f"{number}.toUByte()"
    return number if tensor.scale is None else real(tensor, number, "f")


def _quoted(text: str) -> str:
    """Kotlin has no \\f, and `$` begins a template."""
    return '"' + "".join({"$": "\\$", "\f": "\\u000c"}.get(letter) or quoted(letter)[1:-1] for letter in text) + '"'
