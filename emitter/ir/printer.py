"""Programs as text, for reading while debugging."""

from __future__ import annotations

from jax2tflite.emitter.ir.rewrite import Program


def text(program: Program) -> str:
    names = {x: name for name, x in program.inputs.items()}
    lines: list[str] = []
    for node in program.values():
        if node.is_constant:
            names[node] = f"{node.scalar:g}" if node.scalar is not None else f"const{list(node.shape)}"
        elif node not in names:
            names[node] = f"%{len(lines)}"
            arguments = [*(names[x] for x in node.inputs), *(f"{key}={value}" for key, value in node.attrs.items())]
            lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {node.op}({', '.join(arguments)})")
    return "\n".join([*lines, *(f"{name} = {names[x]}" for name, x in program.outputs.items())])
