"""A model as a header for C and C++, for devices that have no file system."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from jax2tflite.emitter.formats import Format
from jax2tflite.emitter.formats.tflite import TfLite
from jax2tflite.emitter.tflite import ModelFile, is_quantized, shape_of, type_of
from jax2tflite.emitter.tflite.buffers import size_in_bytes
from jax2tflite.files.file_types import is_tflite
from jax2tflite.schemas import LimitExceeded, Microcontroller, Report

LARGEST_MODEL = 64 << 20
"""The header's text is six times as long as the model, and compilers need gigabytes for that."""

_PER_LINE = 16
_ARRAY = re.compile(rb"_TFLITE_BYTES\] = \{([^}]*)")
_ALIGNED = """\
#if defined(__cplusplus)
alignas(16)
#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L
_Alignas(16)
#else
__attribute__((aligned(16)))
#endif"""
_KEEPS_STATE = """\
// The model keeps state. Call Invoke() for each step, and Reset() to start again. Its interpreter needs variables:
//   auto* allocator = tflite::MicroAllocator::Create(arena, sizeof(arena));
//   auto* variables = tflite::MicroResourceVariables::Create(allocator, {macro}_RESOURCE_VARIABLES);
//   tflite::MicroInterpreter interpreter(model, resolver, allocator, variables);"""


class CHeader(TfLite):
    verify = Format.verify

    def save(self, report: Report, path: Path) -> Path:
        if (size := sum(map(size_in_bytes, self.model.buffers.contents))) > LARGEST_MODEL:
            raise LimitExceeded(
                f"The weights have {size} bytes, and format=c_header takes up to {LARGEST_MODEL}. "
                "Quantize it, or take the .tflite and embed it with the assembler's `.incbin`."
            )
        content = super().save(report, self.scratch / "model.tflite").read_bytes()
        lines = _lines(content, self.model, self.options.c_name or "model", report.micro)
        with path.open("w", encoding="ascii", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
        return path

    def unwrapped(self, earlier: Path) -> Path:
        with earlier.open("rb") as file:
            found = _ARRAY.search(file.read(7 * LARGEST_MODEL)) if not is_tflite(earlier) else None
        if not found:
            return earlier
        digits = b"".join(re.findall(rb"0x([0-9a-f]{2})", found[1]))
        (path := self.scratch / "baseline.tflite").write_bytes(bytes.fromhex(digits.decode()))
        return path


def _lines(content: bytes, model: ModelFile, name: str, micro: Microcontroller | None) -> Iterator[str]:
    macro = name.upper()
    yield "// A TFLite model, made by jax2tflite. Each source file that uses the array gets a copy of it."
    yield from _ports(model)
    yield from (f"#ifndef {macro}_TFLITE_H_", f"#define {macro}_TFLITE_H_", "")
    if micro:
        if micro.arena_bytes:
            yield f"#define {macro}_ARENA_BYTES {micro.arena_bytes}"
        if micro.resource_variables:
            yield from _KEEPS_STATE.format(macro=macro).splitlines()
            yield f"#define {macro}_RESOURCE_VARIABLES {micro.resource_variables}"
        yield f"#define {macro}_OP_COUNT {len(micro.registrations)}"
        calls = "".join(f"  (resolver).{method}(); \\\n" for method in micro.registrations)
        yield f"#define {macro}_REGISTER_OPS(resolver) do {{ \\\n{calls}}} while (0)"
    yield from (f"#define {macro}_TFLITE_BYTES {len(content)}", "", _ALIGNED)
    yield f"static const unsigned char {name}_tflite[{macro}_TFLITE_BYTES] = {{"
    for start in range(0, len(content), _PER_LINE):
        yield "  0x" + content[start : start + _PER_LINE].hex(",").replace(",", ", 0x") + ","
    yield from ("};", "", "#endif")


def _ports(model: ModelFile) -> Iterator[str]:
    """A name is quoted, so that nothing in it can end the comment."""
    for signature in model.signatures:
        tensors = model.subgraphs[signature.subgraphIndex].tensors
        yield f"// Signature {json.dumps(signature.signatureKey)}:"
        for side, ports in (("input", signature.inputs), ("output", signature.outputs)):
            for position, port in enumerate(ports):
                x = tensors[port.tensorIndex]
                line = f"//   {side} {position}, {json.dumps(port.name)}: {type_of(x)}{list(shape_of(x))}"
                if is_quantized(x):
                    line += f", real = {x.quantization.scale[0]:.9g} * (stored{-x.quantization.zeroPoint[0]:+d})"
                yield line


FORMAT = CHeader
