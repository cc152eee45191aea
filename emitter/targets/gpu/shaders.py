"""Keeps each of the GPU accelerator's shaders within the textures that a driver can bind.

It fuses a chain of elementwise ops into the shader of the op before them, and binds a texture for each extra operand.
Past the driver's limit the shader does not compile, and the model gives zeros with no error.
"""

from collections.abc import Set

from jax2tflite.emitter.ir import Program, Rules, Value, ops, rule
from jax2tflite.emitter.targets.gpu.copies import alone

MOST_MERGED_OPERANDS = 12
"""WebGPU promises a shader 16 textures, and this leaves four to the op that starts the run."""

_Merged = ops.Elementwise | ops.Reshape


def split_long_shaders(program: Program) -> Program:
    stored = {x for node in program.values if not isinstance(node, _Merged) for x in node.inputs}
    ends: set[Value] = set()
    merged: dict[Value, int] = {}
    for node in program.values:
        if isinstance(node, _Merged):
            further = _further_operands(node)
            runs = [x for x in node.inputs if x in merged and x not in stored]
            ends.update(x for x in runs if merged[x] + further > MOST_MERGED_OPERANDS)
            merged[node] = further + max((merged[x] for x in runs if x not in ends), default=0)
    return Rules(_ended, once=True)(program, ends=ends)


def _further_operands(node: Value) -> int:
    """A scalar constant needs no texture."""
    if isinstance(node, ops.Reshape):
        return 0
    textures = [x for x in node.inputs if not (x.is_constant and x.size == 1)]
    return len(textures[1:])


@rule
def _ended(node: Value, *, original: Value, ends: Set[Value]) -> Value | None:
    return alone(node) if original in ends else None
