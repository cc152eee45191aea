"""Orders the operands of ADD and MUL for Vela, which schedules a model anew, starting from each op's last operand."""

from jax2tflite.emitter.tflite.model_file import ModelFile
from jax2tflite.emitter.tflite.tensors import is_quantized, shape_of
from jax2tflite.emitter.tflite.uses import operators


def deepest_operand_last(model: ModelFile) -> None:
    """Otherwise an unrolled recurrence gets the inputs of all its steps computed first, and holds them in SRAM."""
    depths: dict[tuple[int, int], int] = {}
    for op in operators(model):
        found = [depths.get((op.subgraph, i), 0) for i in op.raw.inputs]
        depths.update(((op.subgraph, i), 1 + max(found, default=0)) for i in op.raw.outputs)
        commutes = op.name in ("ADD", "MUL") and shape_of(op.inputs[0]) == shape_of(op.inputs[1])
        if commutes and is_quantized(op.outputs[0]) and found[0] > found[1] > 0:
            op.raw.inputs = op.raw.inputs[::-1]
