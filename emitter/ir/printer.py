"""Prints a program as text, for debugging."""

from jax2tflite.emitter.ir import Program


def text(program: Program) -> str:
    names = {x: name for name, x in program.inputs.items()}
    lines = [f"{name}: {x.dtype}{list(x.shape)}" for name, x in program.inputs.items()]
    for node in program.values:
        if node.is_constant:
            names[node] = str(node.scalar) if node.scalar is not None else f"const{list(node.shape)}"
        elif node not in names:
            names[node] = f"%{len(lines)}"
            attributes = (f"{key}={getattr(x, '__name__', x)}" for key, x in node.attributes.items() if x is not None)
            call = f"{node.name}({', '.join([*(names[x] for x in node.inputs), *attributes])})"
            where = f"  # {node.origin.source}" if node.origin else ""
            lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {call}{where}")
    return "\n".join([*lines, *(f"{name} = {names[x]}" for name, x in program.outputs.items())])
