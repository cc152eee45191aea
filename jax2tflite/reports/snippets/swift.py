"""Swift, with the TensorFlowLiteSwift pod."""

from __future__ import annotations

from collections.abc import Iterator

from jax2tflite.reports.snippets.common import EACH_STEP, STARTS_AGAIN, STEPS, Model, lacking, real, remark, stored
from jax2tflite.schemas.signature import RESET, ModelTensor, Signature

_POD = "2.17.0"
_TYPES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Float16",
    "int64": "Int64",
    "int32": "Int32",
    "int16": "Int16",
    "uint8": "UInt8",
    "bool": "Bool",
}


def litert(signature: Signature, model: Model) -> Iterator[str]:
    if refusal := lacking(signature.tensors, _TYPES, "TensorFlowLiteSwift"):
        yield from refusal
        return
    if not model.runs_on(_POD):
        yield f"// The model needs runtime {model.oldest_runtime}, and the TensorFlowLiteSwift pod is at {_POD}."
        yield "// Convert it with a wider type for its weights, or call LiteRT's C API."
        return
    yield f"// In the Podfile: pod 'TensorFlowLiteSwift{'/Metal' if model.on_gpu else ''}', '~> {_POD}'"
    if model.on_gpu:
        yield "// Metal's delegate takes fewer ops than the checked accelerator, and leaves the rest to the CPU."
    yield from ("import Foundation", "import TensorFlowLite", "")
    yield "func callModel() throws {"
    yield f"    let path = Bundle.main.path(forResource: {_quoted(model.file)}, ofType: nil)!"
    yield f"    let interpreter = try Interpreter(modelPath: path{', delegates: [MetalDelegate()]' * model.on_gpu})"
    yield f"    let runner = try interpreter.signatureRunner(with: {_quoted(signature.name)})"
    for x in (x for x in signature.inputs if x.is_symbolic):
        yield f"    try runner.resizeInput(named: {_quoted(x.name)}, toShape: {x.example_shape})"
    if model.keeps_state:
        yield f"    for _ in 1...{STEPS} {{ // {EACH_STEP}"
        yield from (f"    {line}" for line in _call(signature))
        yield "    }"
        yield f"    try interpreter.signatureRunner(with: {_quoted(RESET)}).invoke(with: [:]) // {STARTS_AGAIN}"
    else:
        yield from _call(signature)
    yield "}"


def _call(signature: Signature) -> Iterator[str]:
    yield "    try runner.invoke(with: ["
    yield from [f"        {_quoted(x.name)}: {_zeros(x)}, // {remark(x)}{stored(x)}" for x in signature.inputs] or [":"]
    yield "    ])"
    for position, x in enumerate(signature.outputs):
        yield f"    let output{position} = try runner.output(named: {_quoted(x.name)}).data // {remark(x)}"
        yield f"        .withUnsafeBytes {{ Array($0.bindMemory(to: {_TYPES[x.dtype]}.self)) }}"
        scaled = "" if x.scale is None else f".map {{ {real(x, 'Float($0)')} }}"
        yield f"    print(output{position}{scaled})"


def _zeros(tensor: ModelTensor) -> str:
    zero = "false" if tensor.dtype == "bool" else tensor.zero_point or 0
    array = f"[{_TYPES[tensor.dtype]}](repeating: {zero}, count: {tensor.example_size})"
    return f"{array}.withUnsafeBytes {{ Data($0) }}"


def _quoted(text: str) -> str:
    plain = (letter if letter.isprintable() and letter not in '"\\' else f"\\u{{{ord(letter):x}}}" for letter in text)
    return f'"{"".join(plain)}"'
